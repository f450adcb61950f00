//! A call that the program has made, and the ways in which a hook can end it.

use core::num::NonZeroU32;

use crate::driver::{self, Status};
use crate::hooks::Row;

/// Every hooked function takes at most six integers or pointers, so all come in registers. Taking
/// them as such lets one piece of code forward any call, which keeps the library small.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    pub registers: [u64; 6],
    pub row: Row,
}

impl Call {
    /// Calls the driver's own function.
    pub fn run(&self) -> Outcome {
        let status = driver::forward(self.row as usize, &self.registers);
        NonZeroU32::new(status).map_or(Ok(()), |status| Err(Stop(status)))
    }
}

pub type Outcome = Result<(), Stop>;

/// Why a hook ends early: an error for the program, or [`Stop::PASS`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stop(NonZeroU32);

impl Stop {
    /// There is nothing to charge, or the driver will reject the call. It is yet to be run.
    pub const PASS: Self = Self(NonZeroU32::MAX);
    /// `CUDA_ERROR_OUT_OF_MEMORY`.
    pub const REFUSED: Self = Self::error(2);

    pub const fn error(status: Status) -> Self {
        match NonZeroU32::new(status) {
            Some(status) => Self(status),
            None => Self::PASS,
        }
    }

    pub const fn status(self) -> Status {
        self.0.get()
    }
}

/// Passes the call on unless `worth_charging`.
pub const fn pass_unless(worth_charging: bool) -> Outcome {
    if worth_charging { Ok(()) } else { Err(Stop::PASS) }
}
