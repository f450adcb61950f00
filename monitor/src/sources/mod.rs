//! Where the ledger's figures come from: the three witnesses, and the driver's own files.

pub mod device;
pub mod driver;
pub mod kernel;
pub mod numbering;
pub mod nvml;
pub mod page;
pub mod unmaps;
