//! `memwarden`: holds each tenant of a shared GPU node to its memory limit, from outside.
//!
//! [`sources`] feed the [`ledger`], which decides. The [`node`] joins the two, serves the sockets
//! and enforces. [`views`] present one document, and [`commands`] are what users type.

mod api;
mod cli;
mod commands;
mod config;
mod containers;
mod gate;
mod journal;
mod ledger;
mod library;
mod limits;
mod node;
mod rules;
mod run_dir;
mod sources;
mod tenants;
mod views;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::cli::{Cli, Command};
use crate::commands::run::OWN_FAILURE;

fn main() -> ExitCode {
    let is_run = std::env::args_os().nth(1).is_some_and(|command| command == "run");
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if is_run && error.use_stderr() => {
            let _ = error.print();
            return ExitCode::from(OWN_FAILURE);
        }
        Err(error) => error.exit(),
    };
    let outcome = match cli.command {
        Command::Run(options) => commands::run::run(&options),
        Command::Serve(options) => commands::serve::serve(&options).map(|()| 0),
        Command::Status { json } => commands::ask::status(json).map(|()| 0),
        Command::Limit { name, gpu_memory } => commands::ask::limit(name, gpu_memory).map(|()| 0),
        Command::Doctor { json } => commands::doctor::doctor(json),
        Command::Events(options) => commands::events::events(&options).map(|()| 0),
        Command::Mode { mode } => commands::ask::mode(mode).map(|()| 0),
        Command::Top => commands::top::top().map(|()| 0),
        Command::Profile(options) => memwarden_profile::run(&options),
        Command::Hook(options) => containers::hook(&options).map(|()| 0),
        Command::Manual { folder } => commands::manual::write(&folder).map(|()| 0),
        Command::Uninstall => commands::uninstall::uninstall().map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        if is_run { OWN_FAILURE } else { 1 }
    }))
}

/// Writes a line to standard error in one piece, and carries on if nobody reads it.
fn say(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("memwarden: {text}\n").as_bytes());
}
