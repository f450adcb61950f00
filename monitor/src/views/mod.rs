//! How the monitor's one document is shown: as JSON, a table, or metrics.

pub mod document;
pub mod event;
pub mod http;
pub mod metrics;
pub mod table;
pub mod text;
pub mod top;
