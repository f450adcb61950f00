//! What users type.

pub mod ask;
mod child;
pub mod doctor;
pub mod events;
mod host_limit;
pub mod manual;
pub mod run;
pub mod serve;
pub mod top;
pub mod uninstall;

use std::io::{ErrorKind, Write};

use rustix::process::{self, Resource, Rlimit};

/// Writes to standard output. A reader that has had enough, such as `head`, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// A monitor holds two descriptors for each process.
fn allow_many_descriptors() {
    let Rlimit { maximum, .. } = process::getrlimit(Resource::Nofile);
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
