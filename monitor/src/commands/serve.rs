//! `memwarden serve`. Ending it, by any signal, leaves the gate up and the state in place.

use std::cell::{OnceCell, RefCell};
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::cli::ServeOptions;
use crate::config::Config;
use crate::node::{Ending, Monitor, Options};
use crate::run_dir::RunDir;
use crate::views::{http, metrics};

const DEFAULT_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 9747);

/// What lasts while monitors come and go with the driver.
struct Service<'a> {
    flags: &'a ServeOptions,
    run_dir: RunDir,
    config: RefCell<Config>,
    listener: TcpListener,
    metrics: watch::Sender<metrics::Options>,
    containers: watch::Sender<memwarden_pods::Config>,
    has_started: OnceCell<()>,
}

pub fn serve(flags: &ServeOptions) -> Result<()> {
    let config = flags.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let log =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).with_ansi(false);
    if config.log_as_json() {
        log.json().flatten_event(true).log_internal_errors(false).init();
    } else {
        log.log_internal_errors(false).init();
    }
    super::allow_many_descriptors();
    let run_dir = RunDir::from_environment();
    let lock = run_dir.claim()?;
    run_dir.link_events(config.events_dir.as_deref())?;
    let service = Service {
        listener: http::bind(flags.listen.or(config.listen).unwrap_or(DEFAULT_ADDRESS.into()))?,
        metrics: watch::Sender::new(config.metrics.clone()),
        containers: watch::Sender::new(config.containers.clone()),
        config: RefCell::new(config),
        has_started: OnceCell::new(),
        flags,
        run_dir,
    };
    // The monitor's runtime ends with it, and a signal must not be lost between two.
    let signals = Signals::start()?;
    while Monitor::run(service.options(), async |monitor| service.attend(monitor, &signals).await)?
        == Ending::DriverChanged
    {
        tracing::info!("the driver has changed; finding the GPUs again");
    }
    // The next monitor must find the address free, so the folder is held until this process ends.
    std::mem::forget(lock);
    Ok(())
}

/// Each signal as it comes: true for SIGHUP, and false for one that ends the service.
struct Signals(tokio::sync::Mutex<tokio::sync::mpsc::UnboundedReceiver<bool>>);

impl Signals {
    fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let (sender, received) = tokio::sync::mpsc::unbounded_channel();
        for kind in [SignalKind::hangup(), SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut stream, sender) = (runtime.block_on(async { signal(kind) })?, sender.clone());
            runtime.spawn(async move {
                while stream.recv().await.is_some() {
                    let _ = sender.send(kind == SignalKind::hangup());
                }
            });
        }
        let listen = move || runtime.block_on(std::future::pending::<()>());
        std::thread::Builder::new().name("signals".into()).spawn(listen)?;
        Ok(Self(received.into()))
    }
}

impl Service<'_> {
    fn options(&self) -> Options {
        let config = self.config.borrow();
        Options {
            run_dir: self.run_dir.clone(),
            gate: self.flags.gate.or(config.gate).unwrap_or_default(),
            lasting: Some(config.clone()),
        }
    }

    async fn attend(&self, monitor: &Monitor, signals: &Signals) -> Result<Ending> {
        if self.has_started.set(()).is_ok() {
            let socket = self.run_dir.control_socket();
            http::spawn(self.listener.try_clone()?, &socket, self.metrics.subscribe())?;
            crate::containers::spawn(self.containers.subscribe(), &self.run_dir)?;
        }
        let (address, (gate, notes)) = (self.listener.local_addr()?, monitor.describe());
        for note in notes {
            tracing::warn!("{note}");
        }
        tracing::info!(%gate, listen = %address, folder = %self.run_dir.path().display(), "serving");
        let _ = sd_notify::notify(&[NotifyState::Ready]);

        // The beat comes from the monitor's own thread, so it proves that grants are answered.
        let watchdog = sd_notify::watchdog_enabled();
        let mut beats =
            tokio::time::interval(watchdog.map_or(Duration::from_hours(1), |most| most / 3));
        let mut signals = signals.0.lock().await;
        loop {
            tokio::select! {
                reloads = signals.recv() => match reloads {
                    Some(true) => self.reload(monitor).await,
                    _ => return Ok(Ending::Stopped),
                },
                ending = monitor.ended() => return Ok(ending),
                _ = beats.tick(), if watchdog.is_some() => {
                    let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                }
            }
        }
    }

    async fn reload(&self, monitor: &Monitor) {
        let reload = async || -> Result<Config> {
            let path = self.flags.config.as_deref().context("serve was given no --config")?;
            let fresh = Config::read(path)?;
            let outcome = monitor.configure(&fresh).await;
            outcome.with_context(|| format!("config file {}", path.display())).map(|()| fresh)
        };
        match reload().await {
            Ok(mut fresh) => {
                for key in fresh.keep_what_needs_a_restart(&self.config.borrow()) {
                    tracing::warn!("the new value of {key} takes effect at the next start");
                }
                self.metrics.send_replace(fresh.metrics.clone());
                self.containers.send_replace(fresh.containers.clone());
                self.config.replace(fresh);
                tracing::info!("reloaded the config");
            }
            Err(cause) => tracing::error!("keeping the running config: {cause:#}"),
        }
    }
}
