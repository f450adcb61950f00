//! `status`, `limit` and `mode`, which ask a running monitor.

use std::io::ErrorKind;

use anyhow::{Context, Result, bail};

use crate::api::{Connection, Request};
use crate::limits::Limit;
use crate::run_dir::RunDir;
use crate::views::document::Mode;
use crate::views::table;

/// The control socket for its owner, and for anyone else the one that shows their own tenant.
pub fn connect() -> Result<Connection> {
    let run_dir = RunDir::from_environment();
    let folder = run_dir.path().display();
    match Connection::open(&run_dir.control_socket())
        .or_else(|_| Connection::open(&run_dir.client_socket()))
    {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            bail!("no monitor is serving in {folder}; `memwarden serve` starts one")
        }
        other => other.with_context(|| format!("cannot reach the monitor in {folder}")),
    }
}

pub fn status(json: bool) -> Result<()> {
    let document = connect()?.document(&Request::Status)?;
    super::print(&if json { document.to_json()? } else { table::render(&document) })
}

pub fn limit(name: String, limits: Vec<Limit>) -> Result<()> {
    connect()?.order(&Request::Limit { name, limits }).map(drop)
}

pub fn mode(mode: Mode) -> Result<()> {
    connect()?.order(&Request::Mode { mode })?.iter().for_each(crate::say);
    Ok(())
}
