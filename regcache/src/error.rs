//! Why a range cannot be watched.

use std::io;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the range is empty, or wraps round")]
    BadRange,
    #[error("nothing is mapped at {address:#x}")]
    NotMapped { address: u64 },
    #[error("the memory at {address:#x} is shared or file-backed, and can change unreported")]
    Unreported { address: u64 },
    #[error("another userfaultfd has the memory at {address:#x}")]
    Taken { address: u64 },
    #[error("userfaultfd is forbidden or missing; a seccomp profile must allow it")]
    Unavailable(#[source] io::Error),
    #[error("this kernel's userfaultfd cannot {0}; Linux 5.11 and later can")]
    Unsupported(&'static str),
    #[error("the program has closed the userfaultfd")]
    Closed,
    #[error("libfabric 1.13 or later was not found")]
    NoLibfabric,
    #[error("{call} failed")]
    System { call: &'static str, source: io::Error },
}

impl Error {
    /// What the C interface reports.
    pub fn errno(&self) -> i32 {
        match self {
            Self::BadRange => libc::EINVAL,
            Self::NotMapped { .. } => libc::EFAULT,
            Self::Unreported { .. } => libc::ENOTSUP,
            Self::Taken { .. } => libc::EBUSY,
            Self::Unsupported(_) => libc::ENOSYS,
            Self::Closed => libc::EBADF,
            Self::NoLibfabric => libc::ENOENT,
            Self::Unavailable(source) | Self::System { source, .. } => {
                source.raw_os_error().unwrap_or(libc::EIO)
            }
        }
    }

    /// For `map_err`.
    pub(crate) fn of<E: Into<io::Error>>(call: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { call, source: cause.into() }
    }
}
