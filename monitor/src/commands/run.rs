//! `memwarden run`: enrols a command as a tenant, with the node's monitor or a private one.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use memwarden_protocol::RUN_DIR_VARIABLE;
use rustix::process::Signal;
use tempfile::TempDir;

use super::child::{Child, OwnCgroup, Signals};
use super::host_limit::HostLimit;
use crate::api::{Answer, Connection, Denied, Enrolment, Request};
use crate::cli::RunOptions;
use crate::gate::Choice;
use crate::limits::Environment;
use crate::node::{Monitor, Options};
use crate::run_dir::RunDir;
use crate::tenants::Extent;
use crate::tenants::process::{Handle, Identity};
use crate::views::document::Document;
use crate::views::http;
use crate::{library, say};

/// As with `env`.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// How long `run` waits for a monitor that is being restarted.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn run(options: &RunOptions) -> Result<u8> {
    let environment = Environment::of_this_process();
    environment.limits()?;
    let listener = options.listen.map(http::bind).transpose()?;
    let preload = (!options.no_preload).then(library::install).transpose()?;
    let signals = Signals::block();

    let (run_dir, private) = find_monitor(options.gate)?;
    let socket = run_dir.client_socket();
    let cgroup = OwnCgroup::make().map_err(|cause| format!("{cause:#}"));
    let extent = if let Ok(own) = &cgroup {
        Extent::Cgroup(own.cgroup.clone())
    } else {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        Extent::Tree(Identity::of(std::process::id()).context("cannot read /proc")?)
    };
    let program = Path::new(&options.command[0]);
    let enrolment = Enrolment {
        name: options.name.clone().unwrap_or_else(|| default_name(program)),
        name_is_chosen: options.name.is_some(),
        limits: options.gpu_memory.clone(),
        pinned_limit: options.pinned_memory,
        watches_pinned: options.watch_pinned,
        environment,
        grace: options.grace,
        policy: options.on_breach,
        gate: options.gate.0,
        cgroup: cgroup.as_ref().map(|own| own.leaf.clone()).map_err(Clone::clone),
    };
    Connection::open(&socket)?.order(&Request::Enrol(enrolment))?.iter().for_each(say);
    let own = cgroup.as_ref().map(|own| &own.cgroup).map_err(String::as_str);
    let host_limit = options.host_memory.map(|bytes| HostLimit::set(bytes, own));
    let mut host_limit = host_limit.transpose().context("--host-memory")?;
    let report = options.report.as_deref().map(Report::open).transpose()?;
    let notices = follow(socket.clone());
    if let Some(listener) = listener {
        http::spawn(
            listener,
            &socket,
            tokio::sync::watch::channel(crate::views::metrics::Options::default()).1,
        )?;
    }

    let mut variables = vec![(RUN_DIR_VARIABLE, run_dir.path().into())];
    if let Some(preload) = preload {
        variables.extend([("LD_PRELOAD", preload_list(preload)), ("ASAN_OPTIONS", asan_options())]);
    }
    let in_v1 = host_limit.as_ref().and_then(HostLimit::folder_to_join);
    let cgroups: Vec<_> =
        own.ok().map(|own| own.folder.as_path()).into_iter().chain(in_v1).collect();
    let code = match Child::spawn(&options.command, &variables, &cgroups, &signals) {
        Ok(child) => {
            super::allow_many_descriptors();
            child.wait(&signals, || kill_if_frozen(&socket, &extent))
        }
        Err(error) => {
            say(format_args!("cannot run {}: {error}", program.display()));
            if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }
        }
    };

    host_limit.as_mut().map(HostLimit::stop_reporting);
    let document = end(&socket, if report.is_some() { PATIENCE } else { Duration::ZERO });
    if document.is_ok() {
        let _ = notices.recv_timeout(Duration::from_secs(1));
    }
    if private.is_some() {
        cgroup.iter().for_each(OwnCgroup::release_processes);
        host_limit.iter().for_each(HostLimit::release_processes);
    }
    match report.map(|report| report.write(document.map(with_true_peak))) {
        Some(Err(cause)) => {
            say(format_args!("{cause:#}"));
            Ok(if code == 0 { OWN_FAILURE } else { code })
        }
        _ => Ok(code),
    }
}

/// A sampled peak of host memory is at least the largest process's, which the kernel has kept.
fn with_true_peak(mut report: Document) -> Document {
    // SAFETY: zeros are a valid record, and the pointer is to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let sampled = report.tenants.first_mut().filter(|own| own.host_limit_bytes.is_none());
    if let Some(peak) = sampled.and_then(|own| own.host_peak_bytes.as_mut()) {
        *peak = (usage.ru_maxrss.unsigned_abs() << 10).max(*peak);
    }
    report
}

fn default_name(program: &Path) -> String {
    let name: String =
        program.file_name().unwrap_or_default().to_string_lossy().chars().take(60).collect();
    if name.is_empty() { "job".into() } else { name }
}

/// Ours comes last, because a sanitizer's runtime insists on being first.
fn preload_list(ours: PathBuf) -> OsString {
    let mut list = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.to_string_lossy().contains("libmemwarden") {
        list.extend([OsString::from(if list.is_empty() { "" } else { ":" }), ours.into()]);
    }
    list
}

/// A program that is linked with `libasan.so` aborts behind any preload, for fear of one that
/// replaces `malloc`. The user's own options come later, and win.
fn asan_options() -> OsString {
    let mut options = OsString::from("verify_asan_link_order=0");
    options.extend(std::env::var_os("ASAN_OPTIONS").into_iter().flat_map(|own| [":".into(), own]));
    options
}

/// The folder of the monitor that serves there, or else of a new private one, which it then owns.
fn find_monitor(gate: Choice) -> Result<(RunDir, Option<TempDir>)> {
    let shared = RunDir::from_environment();
    match Connection::open(&shared.client_socket()) {
        Ok(_) => return Ok((shared, None)),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            say(format_args!(
                "the monitor in {} is closed to this user; starting a private one",
                shared.path().display()
            ));
        }
        Err(_) => {}
    }
    // A socket's path has at most 107 bytes.
    let base = Some(std::env::temp_dir())
        .filter(|base| base.as_os_str().len() < 70)
        .unwrap_or_else(|| "/tmp".into());
    let folder = tempfile::Builder::new().prefix("memwarden-run-").tempdir_in(&base);
    let folder = folder.with_context(|| {
        format!("cannot make a folder in {}; TMPDIR names another", base.display())
    })?;
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    let run_dir = RunDir::new(folder.path());
    drop(run_dir.claim()?);
    let (ready, started) = mpsc::channel();
    let options = Options { run_dir: run_dir.clone(), gate, lasting: None };
    let thread = std::thread::Builder::new().name("monitor".into()).spawn(move || {
        Monitor::run(options, async |_| {
            ready.send(())?;
            std::future::pending::<Result<()>>().await
        })
    })?;
    if started.recv().is_err() {
        thread.join().unwrap_or(Ok(()))?;
        bail!("the private monitor has failed");
    }
    Ok((run_dir, Some(folder)))
}

/// Prints the tenant's notices, across restarts of the monitor. The result closes after the last.
fn follow(socket: PathBuf) -> mpsc::Receiver<()> {
    let (open, closed) = mpsc::channel();
    let stream = move || -> Result<()> {
        let mut connection = Connection::open(&socket)?;
        connection.order(&Request::Follow)?;
        let _ = open.send(());
        while let Answer::Notice(line) = connection.wait()? {
            say(line);
        }
        Ok(())
    };
    let (finished, done) = mpsc::channel();
    std::thread::spawn(move || {
        while stream().is_err_and(|cause| !cause.is::<Denied>()) {
            std::thread::sleep(Duration::from_millis(100));
        }
        drop(finished);
    });
    // A command that ends at once must not end the tenant before its notices are asked for.
    let _ = closed.recv_timeout(PATIENCE);
    done
}

/// A frozen command cannot act on a signal, and whoever sent one wants it to end.
fn kill_if_frozen(socket: &Path, extent: &Extent) {
    let status = Connection::open(socket)
        .ok()
        .and_then(|mut monitor| monitor.document(&Request::Status).ok());
    if status.is_some_and(|status| status.tenants.first().is_some_and(|tenant| tenant.frozen)) {
        say("the tenant is frozen and cannot handle a signal, so it is killed");
        for handle in extent.pids().into_iter().filter_map(Handle::open) {
            let _ = handle.signal(Signal::KILL);
        }
    }
}

fn end(socket: &Path, patience: Duration) -> Result<Document> {
    let deadline = Instant::now() + patience;
    loop {
        let connection = Connection::open(socket).context("the monitor is not running");
        match connection.and_then(|mut monitor| monitor.document(&Request::End)) {
            Err(cause) if !cause.is::<Denied>() && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(50));
            }
            outcome => return outcome,
        }
    }
}

/// Opened before the command runs, so that a bad path costs no work, and emptied only after.
struct Report<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> Report<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path);
        Ok(Self {
            path,
            file: file.with_context(|| format!("cannot write the report to {}", path.display()))?,
        })
    }

    fn write(mut self, document: Result<Document>) -> Result<()> {
        let write = || -> Result<()> {
            let json = document?.to_json()?;
            // The command's own output may be in the file behind /dev/stdout.
            let is_stream = ["/dev/stdout", "/dev/stderr", "/dev/fd"]
                .iter()
                .any(|name| self.path.starts_with(name));
            if self.file.metadata()?.is_file() && !is_stream {
                self.file.set_len(0)?;
            }
            Ok(self.file.write_all(json.as_bytes())?)
        };
        write().with_context(|| format!("cannot write the report to {}", self.path.display()))
    }
}
