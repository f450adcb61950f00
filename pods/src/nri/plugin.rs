//! Answers the runtime's calls, and adopts the containers that started while no plugin was there.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use prost::Message;

use super::adjust::{self, Lists};
use super::api::{self, Request, Response, Status};
use crate::container::Container;
use crate::plan::{self, Plan};
use crate::{Config, Monitor, inject};

/// The start that is reported afterwards covers one that raced with the registration.
const EVENTS: [i32; 4] =
    [api::CREATE_CONTAINER, api::START_CONTAINER, api::POST_START_CONTAINER, api::REMOVE_CONTAINER];

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// A running container that is not a tenant yet.
struct Stray {
    container: Container,
    /// When binding it last failed.
    tried: Option<Instant>,
}

/// What is known over one connection.
pub struct Plugin<'a, M> {
    monitor: &'a M,
    pub config: Config,
    /// The pieces so far of the list of what exists.
    listing: api::Synchronize,
    pub is_synchronized: bool,
    strays: VecDeque<Stray>,
    /// The ids of the containers that are tenants or strays.
    known: HashSet<String>,
}

impl<'a, M: Monitor> Plugin<'a, M> {
    pub fn new(monitor: &'a M, config: Config) -> Self {
        let (listing, strays, known) = Default::default();
        Self { monitor, config, listing, is_synchronized: false, strays, known }
    }

    /// An error here ends the connection. One in the response fails a container.
    pub fn answer(&mut self, request: &Request) -> Result<Response> {
        let payload = request.payload.as_slice();
        let subject = || api::Subject::decode(payload).map(|it| it.container.within(&it.pod));
        let outcome = match request.method.as_str() {
            "Configure" => {
                let events = EVENTS.iter().map(|event| 1 << (event - 1)).sum();
                Ok(api::Subscription { events }.encode_to_vec())
            }
            "Synchronize" => {
                Ok(self.synchronize(api::Synchronize::decode(payload)?).encode_to_vec())
            }
            "CreateContainer" => self.on(api::CREATE_CONTAINER, subject()?),
            "StartContainer" => self.on(api::START_CONTAINER, subject()?),
            "PostStartContainer" => self.on(api::POST_START_CONTAINER, subject()?),
            "RemoveContainer" => self.on(api::REMOVE_CONTAINER, subject()?),
            "StateChange" => {
                let change = api::StateChange::decode(payload)?;
                self.on(change.event, change.container.within(&change.pod))
            }
            "Shutdown" => Ok(Vec::new()),
            other => {
                Err(Status { code: api::UNIMPLEMENTED, message: format!("no method {other}") })
            }
        };
        Ok(match outcome {
            Ok(payload) => Response { status: None, payload },
            Err(status) => Response { status: Some(status), payload: Vec::new() },
        })
    }

    fn synchronize(&mut self, piece: api::Synchronize) -> api::Synchronized {
        self.listing.pods.extend(piece.pods);
        self.listing.containers.extend(piece.containers);
        if !piece.more {
            let api::Synchronize { pods, containers, .. } = std::mem::take(&mut self.listing);
            Lists::new(&self.config).retain(&containers.iter().map(|it| it.id.as_str()).collect());
            for container in containers {
                let pod = pods.iter().find(|pod| pod.id == container.pod_id);
                if let (Some(pod), api::STATE_RUNNING | api::STATE_PAUSED) = (pod, container.state)
                {
                    self.take_in(container.within(pod));
                }
            }
            self.is_synchronized = true;
        }
        api::Synchronized { more: piece.more }
    }

    fn on(&mut self, event: i32, container: Container) -> Result<Vec<u8>, Status> {
        let name = plan::name(&container);
        let mut created = api::Created::default();
        let outcome = match event {
            api::REMOVE_CONTAINER => {
                Lists::new(&self.config).remove(&container.id);
                self.known.remove(&container.id);
                Ok(())
            }
            _ if !plan::concerns(&container) => Ok(()),
            api::CREATE_CONTAINER => self.create(&container).map(|it| created.adjustment = it),
            api::START_CONTAINER => self.start(&container),
            _ => {
                self.take_in(container);
                Ok(())
            }
        };
        outcome.map(|()| created.encode_to_vec()).map_err(|cause| {
            tracing::warn!(container = ?name, cause = ?format!("{cause:#}"), "a container may not start");
            Status { code: api::FAILED_PRECONDITION, message: format!("memwarden: {cause:#}") }
        })
    }

    fn create(&self, container: &Container) -> Result<Option<api::Adjustment>> {
        // A monitor that does not answer is on its way out, and then NRI fails open in any case.
        let Ok(node) = self.monitor.node() else { return Ok(None) };
        let plan = Plan::new(container, &self.config, &node);
        plan.check(&node)?;
        if !plan.holds() || inject::obstacle(container).is_some() {
            return Ok(None);
        }
        adjust::adjustment(container, &self.monitor.supply()?, &Lists::new(&self.config)).map(Some)
    }

    /// The program does not run until this returns. One that should be held does not run unbound.
    /// Any other failure is left to the adoption that follows the start.
    fn start(&mut self, container: &Container) -> Result<()> {
        match self.bind(container, "it was created while the monitor was away or auditing") {
            Ok(()) => drop(self.known.insert(container.id.clone())),
            Err(cause) if container.has_preload() => return Err(cause),
            Err(_) => {}
        }
        Ok(())
    }

    /// `lateness` explains a missing preload.
    fn bind(&self, container: &Container, lateness: &str) -> Result<()> {
        let node = self.monitor.node()?;
        let unpreloaded =
            (!container.has_preload()).then(|| inject::obstacle(container).unwrap_or(lateness));
        let plan = Plan::new(container, &self.config, &node);
        let mut tenant = plan.tenant(container, &node, unpreloaded)?;
        if let Err(cause) = Lists::new(&self.config).complete(container) {
            tenant.notes.push(format!("its own /etc/ld.so.preload is hidden: {cause:#}"));
        }
        self.monitor.bind(tenant)
    }

    fn take_in(&mut self, container: Container) {
        // The monitor's own pod has the GPUs too, but an operator's commands run in it.
        if plan::concerns(&container)
            && !container.is_ours()
            && self.known.insert(container.id.clone())
        {
            self.strays.push_front(Stray { container, tried: None });
        }
    }

    /// Adopts one stray at most, so that the runtime never waits long. Returns whether it tried.
    pub fn adopt(&mut self) -> bool {
        let is_due = |stray: &mut Stray| stray.tried.is_none_or(|at| at.elapsed() >= RETRY_AFTER);
        let Some(Stray { container, tried }) = self.strays.pop_front_if(is_due) else {
            return false;
        };
        if let Err(cause) = self.bind(&container, "it started while the monitor was away") {
            if tried.is_none() {
                let (name, cause) = (plan::name(&container), format!("{cause:#}"));
                tracing::warn!(container = ?name, ?cause, "a container is not a tenant yet");
            }
            // The driver may yet come, but a process that has gone will not.
            if container.cgroup().is_ok() {
                self.strays.push_back(Stray { container, tried: Some(Instant::now()) });
            }
        }
        true
    }
}
