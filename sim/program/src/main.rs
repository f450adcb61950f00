//! `memwarden-sim`: runs a command on a simulated NVIDIA GPU, and serves as its driver meanwhile.

mod abi;
mod child;
mod folder;
mod front;
mod model;
mod namespace;
mod options;
mod sys;

use std::{
    env,
    io::{self, Write},
    panic,
    process::{self, Command},
    sync::Arc,
};

use anyhow::{Context, Result};
use clap::Parser;
use memwarden_sim_wire::{GpuUse, Link, SOCKET_NAME};
use serde_json::json;

use crate::{
    abi::Module,
    folder::Folder,
    namespace::Nodes,
    options::{Options, Transport},
};

/// The exit statuses of `env`.
const OWN_FAILURE: i32 = 125;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

fn main() {
    // A serving thread that died alone would leave its caller waiting for ever.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        process::exit(OWN_FAILURE);
    }));
    let options = Options::try_parse().unwrap_or_else(|error| {
        drop(error.print());
        process::exit(if error.use_stderr() { OWN_FAILURE } else { 0 })
    });
    let result = if options.query { query().map(|()| 0) } else { simulate(&options) };
    process::exit(result.unwrap_or_else(|error| {
        eprintln!("memwarden-sim: {error:#}");
        OWN_FAILURE
    }));
}

fn query() -> Result<()> {
    let link = Link::find()
        .context("--query works inside a simulation, and LD_LIBRARY_PATH leads to none")?;
    let snapshot = link.snapshot().context("cannot reach the simulated driver")?;
    let by_process = |figures: &[(u32, u64)]| -> Vec<_> {
        figures.iter().map(|(pid, bytes)| json!({"pid": pid, "used_bytes": bytes})).collect()
    };
    let describe = |(index, gpu): (usize, &GpuUse)| {
        json!({
            "index": index,
            "uuid": gpu.uuid,
            "total_bytes": gpu.total_bytes,
            "used_bytes": gpu.used_bytes,
            "peak_bytes": gpu.peak_bytes,
            "processes": by_process(&gpu.processes),
        })
    };
    let gpus: Vec<_> = snapshot.gpus.iter().enumerate().map(describe).collect();
    let pinned = json!({
        "used_bytes": snapshot.pinned.iter().map(|(_, bytes)| *bytes).fold(0, u64::saturating_add),
        "processes": by_process(&snapshot.pinned),
    });
    writeln!(io::stdout(), "{}", json!({"gpus": gpus, "pinned": pinned}))
        .context("cannot write the answer")
}

/// Sets up the device nodes, if any, and gives the name of the transport in use.
fn connect(module: &Arc<Module>, transport: Transport) -> Result<&'static str> {
    match transport {
        Transport::Socket => Ok("socket"),
        Transport::Fuse => {
            namespace::enter(module, Nodes::Fuse).map(|()| "fuse").context("--transport fuse")
        }
        Transport::Cuse => {
            namespace::enter(module, Nodes::Cuse).map(|()| "cuse").context("--transport cuse")
        }
        Transport::Auto => match namespace::enter(module, Nodes::Fuse) {
            Ok(()) => Ok("fuse"),
            Err(cause) => {
                eprintln!(
                    "memwarden-sim: no device nodes, so the libraries use a socket: {cause:#}"
                );
                Ok("socket")
            }
        },
    }
}

fn simulate(options: &Options) -> Result<i32> {
    let module = Arc::new(Module::new(options.settings()?));
    let signals = child::Signals::block();
    let transport = connect(&module, options.transport)?;
    let has_nodes = transport != "socket";
    let folder = Folder::create(has_nodes, module.settings.has_limits)?;
    let socket = folder.libraries().join(SOCKET_NAME);
    front::socket::serve(module, &socket, has_nodes)
        .with_context(|| format!("cannot listen at {}", socket.display()))?;

    let given = |name| env::var_os(name).filter(|value| !value.is_empty());
    let mut search = folder.libraries().into_os_string();
    if let Some(rest) = given("LD_LIBRARY_PATH") {
        search.extend([":".into(), rest]);
    }
    let (program, arguments) = options.command.split_first().context("no command is given")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("LD_LIBRARY_PATH", search)
        .env("MEMWARDEN_SIM_TRANSPORT", transport)
        .env(memwarden_sim_wire::NVML_FAULT_VARIABLE, folder.nvml_fault())
        .env(
            "MEMWARDEN_RUN_DIR",
            given("MEMWARDEN_RUN_DIR").unwrap_or_else(|| folder.run().into()),
        );
    match signals.spawn(&mut command) {
        Ok(child) => {
            sys::allow_many_descriptors();
            signals.wait(child).context("cannot wait for the command")
        }
        Err(error) => {
            eprintln!("memwarden-sim: cannot run {}: {error}", program.display());
            Ok(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN })
        }
    }
}
