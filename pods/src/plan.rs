//! What is to be done with a container, given its terms, the node's mode and the operator's config.

use anyhow::{Result, bail, ensure};

use crate::container::{Access, Container};
use crate::dialects::{self, Terms};
use crate::{Config, Node, Tenant};

/// Leaves room under the monitor's own bound for the number that a taken name gets.
const LONGEST_NAME: usize = 240;

#[derive(Debug)]
pub struct Plan {
    terms: Terms,
    is_enforced: bool,
    /// Why it is not enforced, unless that is just the node's mode.
    reason: Option<&'static str>,
}

/// Whether the monitor need hear of a container at all.
pub fn concerns(container: &Container) -> bool {
    match container.access() {
        Access::None => false,
        Access::Incidental => {
            let terms = Terms::of(container);
            terms.limits_anything() || terms.fault.is_some()
        }
        Access::Given => true,
    }
}

impl Plan {
    pub fn new(container: &Container, config: &Config, node: &Node) -> Self {
        let is_in = |list: &[String]| {
            container.pod.as_ref().is_some_and(|pod| list.contains(&pod.namespace))
        };
        if is_in(&config.exempt_namespaces) {
            let reason = Some("its namespace is exempt");
            return Self { terms: Terms::default(), is_enforced: false, reason };
        }
        let is_enforced = node.enforces || is_in(&config.enforced_namespaces);
        // Only a container that has no process yet can still lose HAMi's library.
        let keeps_hami = container.has_hami() && !(config.replace_hami && container.pid == 0);
        Self {
            terms: Terms::of(container),
            is_enforced: is_enforced && !keeps_hami,
            reason: keeps_hami.then_some("it has HAMi's library, so it is only observed"),
        }
    }

    /// Whether it is held to a limit. Only then does it get the preload, or fail for our sake.
    pub fn holds(&self) -> bool {
        self.is_enforced && self.terms.limits_anything()
    }

    /// Fails an enforced container that cannot be given the limit that it asks for.
    pub fn check(&self, node: &Node) -> Result<()> {
        match &self.terms.fault {
            Some(fault) if self.is_enforced => bail!("{fault}"),
            _ if self.is_enforced => self.check_cards(node),
            _ => Ok(()),
        }
    }

    fn check_cards(&self, node: &Node) -> Result<()> {
        ensure!(
            !node.cards.is_empty() || !self.terms.limits_gpus(),
            "the container has a GPU memory limit, and the monitor has found no GPU on this node"
        );
        Ok(())
    }

    /// `unpreloaded` says why it has no preload, if it has none.
    pub fn tenant(
        &self,
        container: &Container,
        node: &Node,
        unpreloaded: Option<&str>,
    ) -> Result<Tenant> {
        self.check_cards(node)?;
        let unpreloaded = unpreloaded
            .filter(|_| self.holds())
            .map(|cause| format!("it is not preloaded, so only the gate holds its limit: {cause}"));
        let fault = self
            .terms
            .fault
            .as_ref()
            .map(|fault| format!("enforcement would not let it start: {fault}"));
        Ok(Tenant {
            name: name(container),
            pod: container.pod.clone(),
            cgroup: container.cgroup()?,
            limits: self.terms.on(&node.cards),
            pinned_limit: self.terms.pinned_limit,
            is_enforced: self.is_enforced,
            wants_compute_limit: self.terms.wants_compute_limit,
            notes: [self.reason.map(Into::into), unpreloaded, fault]
                .into_iter()
                .flatten()
                .collect(),
        })
    }
}

pub fn name(container: &Container) -> String {
    let mut name = match (&container.pod, container.annotations.get(dialects::NAME)) {
        (Some(pod), _) => format!("{}/{}/{}", pod.namespace, pod.name, pod.container),
        (None, Some(name)) if !name.is_empty() => name.clone(),
        // As podman and Docker shorten it.
        (None, _) => container.id.chars().take(12).collect(),
    };
    name.truncate(name.floor_char_boundary(LONGEST_NAME));
    name
}

#[cfg(test)]
mod tests {
    use memwarden_protocol::uuid::Uuid;

    use super::*;
    use crate::Card;
    use crate::container::tests::{HAMI, container};

    const LIMITED: &str = "/dev/nvidia0 @memwarden.io/gpu-memory=1G";

    fn node(enforces: bool) -> Node {
        Node { enforces, cards: vec![Card { uuid: Uuid::default(), total_bytes: 8 << 30 }] }
    }

    #[test]
    fn only_the_operator_decides_who_is_held() {
        let (limited, team) = (container(LIMITED), vec!["team".to_owned()]);
        let enforced = Config { enforced_namespaces: team.clone(), ..Config::default() };
        let exempt = Config { exempt_namespaces: team, ..enforced.clone() };
        let holds =
            |config| [false, true].map(|mode| Plan::new(&limited, config, &node(mode)).holds());
        assert_eq!(
            [&Config::default(), &enforced, &exempt].map(holds),
            [[false, true], [true, true], [false, false]]
        );
    }

    #[test]
    fn hami_is_replaced_only_on_request_and_before_it_runs() {
        let holds = |(replace_hami, pid)| {
            let container = Container { pid, ..container(&format!("{LIMITED} {HAMI}")) };
            Plan::new(&container, &Config { replace_hami, ..Config::default() }, &node(true))
                .holds()
        };
        assert_eq!([(false, 0), (true, 0), (true, 7)].map(holds), [false, true, false]);
    }

    #[test]
    fn only_an_enforced_container_is_failed() {
        let fails = |words, node: &Node| {
            Plan::new(&container(words), &Config::default(), node).check(node).is_err()
        };
        let bare = |enforces| Node { enforces, cards: Vec::new() };
        assert!(fails("@gpu-memory=x", &node(true)) && !fails("@gpu-memory=x", &node(false)));
        assert!(fails(LIMITED, &bare(true)) && !fails(LIMITED, &bare(false)));
        assert!(!fails("/dev/nvidia0", &bare(true)));
    }

    #[test]
    fn a_privileged_container_counts_only_with_a_limit() {
        let found =
            ["@gpu-memory=1024", "/dev/kmsg /dev/nvidia0", "/dev/kmsg /dev/nvidia0 @gpu-memory=1"];
        assert_eq!(found.map(|words| concerns(&container(words))), [false, false, true]);
    }

    #[test]
    fn the_longest_pod_name_still_makes_a_tenants_name() {
        let mut long = container("");
        long.pod.as_mut().unwrap().name = "é".repeat(253);
        assert_eq!(name(&long).len(), LONGEST_NAME - 1);
    }
}
