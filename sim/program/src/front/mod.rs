//! The ways into the driver: device nodes served through FUSE or CUSE, and a socket.

pub mod aside;
pub mod kernel;
mod process;
pub mod socket;
mod workers;
