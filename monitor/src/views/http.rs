//! `/metrics` and `/healthz`.
//!
//! They run on a thread of their own and ask the monitor over its socket like any other client. So
//! a slow scraper delays no grant, and a healthy answer proves that the monitor answers.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;

use super::document::Document;
use super::metrics;
use crate::api::{Connection, Request};

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Serves until the program ends, with what the monitor at `socket` shows this process.
pub fn spawn(
    listener: TcpListener,
    socket: &Path,
    _options: tokio::sync::watch::Receiver<metrics::Options>,
) -> Result<()> {
    let route = |render: fn(&Document) -> Result<String>| {
        let socket = socket.to_owned();
        get(async move || {
            let work = move || render(&Connection::open(&socket)?.document(&Request::Status)?);
            let (status, body) =
                match tokio::task::spawn_blocking(work).await.unwrap_or_else(|e| Err(e.into())) {
                    Ok(body) => (StatusCode::OK, body),
                    Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause:#}\n")),
                };
            (status, [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body)
        })
    };
    let router = Router::new()
        .route("/metrics", route(|document| Ok(metrics::render(document)?)))
        .route("/healthz", route(|_| Ok("ok\n".into())));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let serve = async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await };
    std::thread::Builder::new().name("http".into()).spawn(move || {
        if let Err(cause) = runtime.block_on(serve) {
            crate::say(format_args!("the HTTP listener has failed: {cause}"));
        }
    })?;
    Ok(())
}
