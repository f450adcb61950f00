//! Makes tenants of cgroups that others have made: containers, and those that a rule matches.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memwarden_protocol::kernel::MAX_NESTING;

use super::Node;
use super::home::{Home, Origin, Papers};
use crate::api::Binding;
use crate::ledger::{Budget, Pid, Policy, Tenant, TenantId};
use crate::limits::DEFAULT_GRACE_BYTES;
use crate::rules::Rule;
use crate::tenants::Extent;
use crate::tenants::cgroup::{self, Cgroup};
use crate::tenants::memory::Controller;
use crate::views::document::Mode;

impl Node {
    pub(super) fn bind(&mut self, binding: Binding) -> Result<()> {
        let Binding { name, pod, cgroup, limits, pinned_limit, mode, wants_compute_limit, notes } =
            binding;
        ensure!(limits.len() == self.cards.len(), "the node's GPUs have changed; try again");
        let folder = cgroup::folder_at(&cgroup)?;
        ensure!(
            !cgroup::folder_of(std::process::id()).is_ok_and(|own| own.starts_with(&folder)),
            "the container has no cgroup of its own: {} holds the monitor too",
            folder.display()
        );
        self.apply_rules_down_to(folder.parent().unwrap_or(&folder));
        let cgroup = Cgroup::open(folder).context("cannot find the container's cgroup")?;
        if self.tenant_with_cgroup(cgroup.id).is_some() {
            return Ok(());
        }
        // A container that starts again gets its old name.
        self.retire_tenants();
        let name = self.free_name(&name, false)?;
        let budgets = Budget::each(limits, pinned_limit);
        let mut tenant = Tenant::new(name, None, Policy::Kill, DEFAULT_GRACE_BYTES, budgets);
        tenant.audited = mode == Mode::Audit;
        let papers = Papers {
            pod,
            notes,
            wants_compute_limit,
            only_observed: tenant.audited,
            ..Papers::new(Origin::Container, Extent::Cgroup(cgroup))
        };
        self.adopt(tenant, papers, true)?;
        self.save();
        Ok(())
    }

    /// Puts a tenant between those that enclose its cgroup and those that lie within it. With
    /// `spares`, what it holds already is no breach.
    fn adopt(&mut self, mut tenant: Tenant, mut papers: Papers, spares: bool) -> Result<()> {
        let cgroup = papers.extent.cgroup().context("it is no cgroup")?.clone();
        papers.memory = vec![Controller::beside(&cgroup.folder)];
        cgroup::check_depth(&cgroup.folder)?;
        tenant.parent = self.tenant_around(&cgroup.folder);
        let below = cgroup::walk(&cgroup.folder).into_iter().flat_map(Cgroup::open);
        let trees = self.trees().filter(|(_, root)| cgroup.holds(root.pid)).map(|(id, _)| id);
        let within: Vec<_> =
            below.filter_map(|inner| self.tenant_with_cgroup(inner.id)).chain(trees).collect();
        let around = tenant.parent.iter().chain(&within);
        let depth = around.map(|id| self.ledger.chain(*id).count()).max();
        ensure!(depth.unwrap_or(0) < MAX_NESTING, "tenants nest at most {MAX_NESTING} deep");

        let is_populated = cgroup.is_populated();
        let is_adopting = spares && is_populated;
        let id = self.add_tenant(tenant, Home { is_adopting, ..Home::new(papers) })?;
        if is_populated || !within.is_empty() {
            self.ledger.enclose(id, |inner| within.contains(&inner), |pid| cgroup.holds(pid));
        }
        if is_adopting && !self.recovering {
            self.find_pages(id);
            self.wants_reading = true;
        }
        self.copy_terms(id);
        Ok(())
    }

    /// Replaces the rules, and brings their tenants into line.
    pub(super) fn set_rules(&mut self, rules: Vec<Rule>) -> Result<()> {
        let cards = self.plain_cards();
        for rule in &rules {
            rule.limits(&cards).with_context(|| format!("the rule for {:?}", rule.cgroup.text))?;
        }
        let top = cgroup::top().filter(|_| !rules.is_empty());
        ensure!(rules.is_empty() || top.is_some(), "rules need a mounted cgroup2 file system");
        self.rules = rules;
        let homes = self.homes.iter().filter(|(_, home)| home.papers.origin == Origin::Rule);
        let matched: Vec<_> = homes
            .filter_map(|(id, home)| Some((*id, self.rule_for(&home.extent().cgroup()?.folder))))
            .collect();
        for (id, rule) in matched {
            match rule {
                Some(rule) => self.follow_rule(id, &rule)?,
                None => self.dismiss(id)?,
            }
        }
        let folders = top.zip(self.watch.as_mut()).map(|(top, watch)| watch.add(top));
        self.apply_rules(folders.unwrap_or_default(), true);
        self.save();
        Ok(())
    }

    /// The first that matches.
    fn rule_for(&self, folder: &Path) -> Option<Rule> {
        let path = folder.strip_prefix(cgroup::top()?).ok()?;
        self.rules.iter().find(|rule| rule.cgroup.matches(path)).cloned()
    }

    /// A limit that the operator has set by hand stays until the rule's own changes.
    fn follow_rule(&mut self, id: TenantId, rule: &Rule) -> Result<()> {
        let wanted = Budget::each(rule.limits(&self.plain_cards())?, rule.pinned_memory);
        let tenant = self.ledger.tenant_mut(id).context("the tenant has ended")?;
        (tenant.policy, tenant.grace) = (rule.on_breach, rule.grace);
        self.homes.entry(id).and_modify(|home| {
            (home.is_dismissed, home.papers.watches_pinned) = (false, rule.watch_pinned);
        });
        let mut changes = Vec::new();
        for (gpu, (budget, wanted)) in tenant.budgets.iter_mut().zip(wanted).enumerate() {
            if std::mem::replace(&mut budget.first_limit, wanted.limit) != wanted.limit {
                changes.push((gpu, wanted.limit));
            }
        }
        self.change_limits(id, &changes, true)
    }

    /// Takes up the cgroups that have just been made.
    pub(super) fn look_for_cgroups(&mut self) {
        let fresh = self.watch.as_mut().map(crate::tenants::watch::Watch::fresh);
        self.apply_rules(fresh.unwrap_or_default(), false);
    }

    /// A process may ask before its cgroup's making has been announced.
    pub(super) fn apply_rules_above(&mut self, pid: Pid) {
        if let Some(Ok(folder)) = (!self.rules.is_empty()).then(|| cgroup::folder_of(pid)) {
            self.apply_rules_down_to(&folder);
        }
    }

    fn apply_rules_down_to(&mut self, folder: &Path) {
        let mut folders: Vec<_> = folder.ancestors().map(Path::to_owned).collect();
        folders.reverse();
        self.apply_rules(folders, false);
    }

    fn apply_rules(&mut self, folders: Vec<PathBuf>, spares: bool) {
        for folder in folders {
            let Some(rule) = self.rule_for(&folder) else { continue };
            let Ok(cgroup) = Cgroup::open(folder) else { continue };
            if self.tenant_with_cgroup(cgroup.id).is_some() || self.unruly.contains_key(&cgroup) {
                continue;
            }
            if let Err(cause) = self.adopt_by_rule(cgroup.clone(), &rule, spares) {
                let note = format!("{} gets no budget: {cause:#}", cgroup.folder.display());
                tracing::error!("{}", crate::views::text::printable(&note));
                self.unruly.insert(cgroup, note);
            }
        }
    }

    fn adopt_by_rule(&mut self, cgroup: Cgroup, rule: &Rule, spares: bool) -> Result<()> {
        let leaf = cgroup.folder.file_name().unwrap_or_default().to_string_lossy();
        // A cgroup that was made again gets its old name.
        if self.ledger.named(&leaf).is_some() {
            self.retire_tenants();
        }
        let name = self.free_name(&leaf, false)?;
        let budgets = Budget::each(rule.limits(&self.plain_cards())?, rule.pinned_memory);
        let mut tenant = Tenant::new(name, None, rule.on_breach, rule.grace, budgets);
        tenant.audited = self.mode.now == Mode::Audit;
        let papers = Papers::new(Origin::Rule, Extent::Cgroup(cgroup));
        self.adopt(tenant, Papers { watches_pinned: rule.watch_pinned, ..papers }, spares)
    }

    /// What status says of the rules.
    pub(super) fn notes_on_rules(&self) -> impl Iterator<Item = String> {
        let cards = self.plain_cards();
        let missing = self.rules.iter().filter(move |rule| rule.names_a_missing_gpu(&cards));
        let unwatched = self.watch.as_ref().and_then(|watch| watch.trouble);
        missing
            .map(|rule| format!("the rule for {:?} names a GPU that is not here", rule.cgroup.text))
            .chain(self.unruly.values().cloned())
            .chain(unwatched.map(|cause| {
                format!("some new cgroups are found only once they use a GPU: inotify: {cause}")
            }))
    }
}
