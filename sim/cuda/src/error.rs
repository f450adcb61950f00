//! `CUresult`: the codes that this library returns, with their names and descriptions.

use std::ffi::c_char;

use memwarden_sim_wire::{Out, abi::status};

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($variant:ident = $code:literal, $name:literal, $text:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Error { $($variant = $code),* }

        /// Each code with its name and its description, as C strings.
        const TEXTS: &[(u32, [&str; 2])] = &[
            (0, ["CUDA_SUCCESS\0", "no error\0"]),
            $(($code, [concat!("CUDA_ERROR_", $name, "\0"), concat!($text, "\0")])),*
        ];
    };
}

errors! {
    InvalidValue = 1, "INVALID_VALUE", "invalid argument";
    OutOfMemory = 2, "OUT_OF_MEMORY", "out of memory";
    NotInitialized = 3, "NOT_INITIALIZED", "initialization error";
    NoDevice = 100, "NO_DEVICE", "no device is visible";
    InvalidDevice = 101, "INVALID_DEVICE", "invalid device ordinal";
    InvalidImage = 200, "INVALID_IMAGE", "the module's image is invalid";
    InvalidContext = 201, "INVALID_CONTEXT", "invalid device context";
    PeerAccessUnsupported = 217, "PEER_ACCESS_UNSUPPORTED", "these devices cannot be peers";
    FileNotFound = 301, "FILE_NOT_FOUND", "file not found";
    OperatingSystem = 304, "OPERATING_SYSTEM", "a system call failed";
    InvalidHandle = 400, "INVALID_HANDLE", "invalid resource handle";
    IllegalState = 401, "ILLEGAL_STATE", "not possible in the present state";
    NotFound = 500, "NOT_FOUND", "no symbol has that name";
    PeerAccessAlreadyEnabled = 704, "PEER_ACCESS_ALREADY_ENABLED", "peer access is on already";
    PeerAccessNotEnabled = 705, "PEER_ACCESS_NOT_ENABLED", "peer access is off";
    ContextIsDestroyed = 709, "CONTEXT_IS_DESTROYED", "the context is destroyed";
    HostMemoryAlreadyRegistered = 712, "HOST_MEMORY_ALREADY_REGISTERED", "the range is pinned already";
    HostMemoryNotRegistered = 713, "HOST_MEMORY_NOT_REGISTERED", "the range is not pinned";
    NotSupported = 801, "NOT_SUPPORTED", "operation not supported";
    CaptureUnsupported = 900, "STREAM_CAPTURE_UNSUPPORTED", "not allowed during stream capture";
    Unknown = 999, "UNKNOWN", "unknown error";
}

impl Error {
    pub fn unless(self, condition: bool) -> Result {
        if condition { Ok(()) } else { Err(self) }
    }

    /// What an RM status means to the caller.
    pub fn check_status(status: u32) -> Result {
        Err(match status {
            0 => return Ok(()),
            status::NO_MEMORY => Self::OutOfMemory,
            status::INVALID_ARGUMENT | status::INVALID_ADDRESS => Self::InvalidValue,
            status::INVALID_OBJECT_HANDLE | status::OBJECT_NOT_FOUND => Self::InvalidHandle,
            _ => Self::Unknown,
        })
    }
}

/// Gives a code's name (`which` is 0) or description (1), and null for an unknown code.
pub fn describe(code: u32, which: usize, out: &Out<*const c_char>) -> Result {
    let text = TEXTS.iter().find(|entry| entry.0 == code).map(|entry| entry.1[which]);
    let written = out.put(text.map_or(std::ptr::null(), |text| text.as_ptr().cast()));
    Error::InvalidValue.unless(written.is_some() && text.is_some())
}
