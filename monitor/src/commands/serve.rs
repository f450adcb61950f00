//! `memwarden serve`. Ending it, by any signal, leaves the gate up and the state in place.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::ServeOptions;
use crate::config::Config;
use crate::node::{Monitor, Options};
use crate::run_dir::RunDir;
use crate::views::http;

const DEFAULT_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 9747);

pub fn serve(options: &ServeOptions) -> Result<()> {
    let config = options.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    super::allow_many_descriptors();
    let run_dir = RunDir::from_environment();
    let lock = run_dir.claim()?;
    let listener =
        http::bind(options.listen.or(config.listen).unwrap_or(SocketAddr::from(DEFAULT_ADDRESS)))?;
    let gate = options.gate.or(config.gate).unwrap_or_default();
    Monitor::run(Options { run_dir: run_dir.clone(), gate, lasting: true }, async |monitor| {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (address, (gate, notes)) = (listener.local_addr()?, monitor.describe());
        let (_metrics, metrics) = tokio::sync::watch::channel(config.metrics.clone());
        let (_containers, containers) = tokio::sync::watch::channel(config.containers.clone());
        http::spawn(listener, &run_dir.control_socket(), metrics)?;
        crate::containers::spawn(containers, &run_dir)?;
        for note in notes {
            tracing::warn!("{note}");
        }
        tracing::info!(%gate, listen = %address, folder = %run_dir.path().display(), "serving");
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            () = monitor.stopped() => {}
        }
        Ok(())
    })?;
    // The next monitor must find the address free, so the folder is held until this process ends.
    std::mem::forget(lock);
    Ok(())
}
