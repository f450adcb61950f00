//! Shows which call stacks made a process's memory grow, with nothing loaded into it.
//!
//! The eBPF program's events come through [`probes`]. [`code`] turns the stack bytes in them into
//! call stacks, [`books`] keeps what each stack holds, and [`views`] present the [`report`].

mod books;
mod code;
mod probes;
mod report;
mod target;
mod views;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use memwarden_profile_ebpf::{FIRST_SPACE, SILENT_SPACE};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::books::{Books, Measure};
use crate::code::Code;
use crate::probes::Probes;
use crate::report::Report;
use crate::target::Target;
use crate::views::Output;

/// How often the events are read while there are few.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Options {
    /// Also write a flame graph (.svg), pprof (.pb.gz) or folded stacks (any other name)
    #[arg(long, short, value_name = "FILE")]
    output: Vec<PathBuf>,
    /// Draw and fold the host memory that is mapped, touched or not, instead of what is resident
    #[arg(long)]
    mapped: bool,
    /// Follow a running process, until it ends or the profiler is interrupted
    #[arg(long, group = "target", value_parser = clap::value_parser!(u32).range(1..1 << 31))]
    pid: Option<u32>,
    /// The command to run, with its arguments
    #[arg(last = true, group = "target")]
    command: Vec<OsString>,
}

/// Returns the exit code: the command's, as a shell gives it, or zero for a running process.
pub fn run(options: &Options) -> Result<u8> {
    let running = options.pid.map(Target::running).transpose()?;
    let (pid, space) =
        options.pid.map_or((std::process::id(), SILENT_SPACE), |pid| (pid, FIRST_SPACE));
    let mut probes = Probes::load(pid, space)?;
    let outputs =
        options.output.iter().map(|path| Output::open(path)).collect::<Result<Vec<_>>>()?;
    let (mut code, mut books) = (Code::follow(pid)?, Books::new(options.pid));
    probes.attach()?;

    let mut target = match running.map_or_else(|| Target::start(&options.command), Ok) {
        Ok(target) => target,
        Err(error) => {
            say(&format!("cannot run {}: {error}", options.command[0].display()));
            return Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    target::prepare_to_follow();
    if options.pid.is_some() {
        say(&format!("profiling pid {pid} until it ends, or until Ctrl-C"));
    }
    let exit_code = loop {
        let mut sources =
            [PollFd::new(&probes, PollFlags::IN), PollFd::new(&target, PollFlags::IN)];
        let _ = rustix::event::poll(&mut sources, Some(&TICK));
        let ending = target.ending()?;
        let started = code::now();
        if probes.drain(|event, stack| books.apply(event, stack, &mut code)) {
            code.advance(started);
        }
        if let Some(exit_code) = ending {
            break exit_code;
        }
    };

    let report = Report::new(&books, &code, probes.finish()?);
    let host = if options.mapped { Measure::Mapped } else { Measure::Resident };
    present(&report, outputs, host).map(|()| exit_code)
}

/// With files to write, standard output is left to the command. One failure loses no other output.
fn present(report: &Report, outputs: Vec<Output>, host: Measure) -> Result<()> {
    let list = views::top_list(report);
    let printed = if outputs.is_empty() {
        std::io::stdout().write_all(list.as_bytes())
    } else {
        std::io::stderr().write_all(list.as_bytes())
    };
    report.warnings.iter().for_each(|warning| say(warning));
    let written: Vec<_> = outputs.into_iter().map(|output| output.write(report, host)).collect();
    written.into_iter().collect::<Result<()>>()?;
    match printed {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot print the profile"),
    }
}

fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "memwarden: {text}");
}
