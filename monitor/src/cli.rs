//! The command line.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::commands::events::parse_time;
use crate::gate::Choice;
use crate::ledger::Policy;
use crate::limits::{self, Limit};
use crate::views::document::Mode;

/// Holds each tenant of a shared GPU node to its memory limit, and shows who holds what.
///
/// Sockets and state live in `$MEMWARDEN_RUN_DIR`, by default /run/memwarden.
#[derive(Parser)]
#[command(name = "memwarden", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command as a tenant, under the node's monitor or a private one
    Run(RunOptions),
    /// Be the node's monitor
    Serve(ServeOptions),
    /// Show each tenant's use and limits
    Status {
        #[arg(long)]
        json: bool,
    },
    /// Watch GPUs, tenants and processes, with their recent history
    Top,
    /// Show refusals and breaches, with who held what at that moment
    Events(EventsOptions),
    /// Only report what limits would do, or enforce them
    Mode { mode: Mode },
    /// Change a running tenant's limit
    Limit {
        name: String,
        /// The new limit, on one GPU or on each
        #[arg(long, value_name = "[GPU=]SIZE", required = true)]
        gpu_memory: Vec<Limit>,
    },
    /// Show which witnesses and gates work here, and what would turn the others on
    Doctor {
        #[arg(long)]
        json: bool,
    },
    /// Stop the monitor, unpin its gates, clear its limits, and set running preloads free
    Uninstall,
    /// Show which call stacks made a process's memory grow
    Profile(memwarden_profile::Options),
    /// Be an OCI hook, for podman, Docker and runc
    Hook(crate::containers::HookOptions),
    /// Write the man pages and the shell completions
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Args)]
pub struct RunOptions {
    /// A limit such as 4G, 512M or 25%, on each GPU or on the one with that NVML index or UUID
    /// [default: from HAMi's variables]
    #[arg(long, value_name = "[GPU=]SIZE")]
    pub gpu_memory: Vec<Limit>,
    /// A limit on page-locked host memory, which the preload holds
    #[arg(long, value_name = "SIZE", value_parser = limits::parse_host_limit)]
    pub pinned_memory: Option<u64>,
    /// A limit on all host memory, which the kernel holds
    #[arg(long, value_name = "SIZE", value_parser = limits::parse_host_limit)]
    pub host_memory: Option<u64>,
    /// The tenant's name [default: the command's]
    #[arg(long)]
    pub name: Option<String>,
    /// What happens when a process grows past the limit plus the grace without asking
    #[arg(long, value_enum, default_value_t)]
    pub on_breach: Policy,
    /// How far above the limit the gate stands
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = limits::parse_grace)]
    pub grace: u64,
    /// Insist on one gate: driver, lsm, fmod-ret, trace or poll
    #[arg(long, value_name = "auto|GATE", default_value = "auto")]
    pub gate: Choice,
    /// Leave the limit to the gate alone
    #[arg(long, conflicts_with_all = ["pinned_memory", "watch_pinned"])]
    pub no_preload: bool,
    /// Tell of buffers that are unmapped while they are still page-locked
    #[arg(long)]
    pub watch_pinned: bool,
    /// Write the tenant's status here, as JSON, when the command ends
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Serve /metrics and /healthz here while the command runs
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct ServeOptions {
    /// A TOML file, read again on SIGHUP; flags take precedence over it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Serve /metrics and /healthz here [default: 127.0.0.1:9747]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    /// Insist on one gate: driver, lsm, fmod-ret, trace or poll [default: auto]
    #[arg(long, value_name = "auto|GATE")]
    pub gate: Option<Choice>,
}

#[derive(Args)]
pub struct EventsOptions {
    /// Go on showing events as they happen
    #[arg(long, short, conflicts_with = "until")]
    pub follow: bool,
    /// One line of JSON for each event
    #[arg(long)]
    pub json: bool,
    /// Only this tenant's, or those of a NAMESPACE or a NAMESPACE/POD
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Only from this time on: 2h, 2026-03-01 or "2026-03-01 14:30"
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub since: Option<jiff::Timestamp>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub until: Option<jiff::Timestamp>,
}

/// `HOST:PORT`, or `:PORT` for every interface, as Prometheus's exporters take it.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    use std::net::ToSocketAddrs;
    let whole = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let found = whole
        .to_socket_addrs()
        .map_err(|error| format!("{error}; expected an address such as 127.0.0.1:9747"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("{text} names no address"))
}
