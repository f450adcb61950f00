//! A gate's programs, and the links that keep them attached.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::pins::{self, LINK_PREFIX, PROGRAM_PREFIX};
use super::sys;

#[derive(Default)]
pub struct Hooks {
    /// Each with the name of its hook, in the order of attaching.
    pub(super) programs: Vec<(&'static str, OwnedFd)>,
    /// A hook is detached when its link closes, unless that is pinned.
    links: Vec<(&'static str, OwnedFd)>,
    /// The name and the map by which the next monitor can prove these very programs, and keep them.
    pub(super) proof: Option<(String, OwnedFd)>,
    pins: Option<PathBuf>,
}

impl Hooks {
    /// Those that an earlier monitor has left attached.
    pub(super) fn pinned_in(folder: &Path, hooks: &[&'static str]) -> Result<Self> {
        let open = |prefix: &str| -> Result<_> {
            let one = |hook| Ok((hook, sys::open_pinned(&folder.join(format!("{prefix}{hook}")))?));
            hooks.iter().copied().map(one).collect()
        };
        let (programs, links) = (open(PROGRAM_PREFIX)?, open(LINK_PREFIX)?);
        Ok(Self { programs, links, proof: None, pins: Some(folder.to_owned()) })
    }

    pub(super) fn are_attached(&self) -> bool {
        !self.links.is_empty()
    }

    /// Does nothing if they are attached.
    pub(super) fn attach(&mut self) -> Result<()> {
        if self.are_attached() {
            return Ok(());
        }
        let link = |(hook, program): &(&'static str, OwnedFd)| {
            Ok((*hook, sys::link(program.as_fd()).with_context(|| format!("cannot hook {hook}"))?))
        };
        self.links = self.programs.iter().map(link).collect::<Result<_>>()?;
        self.pin()
    }

    pub(super) fn detach(&mut self) -> Result<()> {
        self.links.clear();
        self.pin()
    }

    /// From now on the links in this folder are these.
    pub(super) fn pin_in(&mut self, folder: PathBuf) -> Result<()> {
        if self.pins.replace(folder).is_some() { Ok(()) } else { self.pin() }
    }

    fn pin(&self) -> Result<()> {
        let Some(folder) = &self.pins else { return Ok(()) };
        let programs = self.programs.iter().filter(|_| self.proof.is_some());
        let links = self.links.iter().map(|link| (LINK_PREFIX, link));
        let parts: Vec<_> = links
            .chain(programs.map(|program| (PROGRAM_PREFIX, program)))
            .map(|(prefix, (hook, part))| (format!("{prefix}{hook}"), part.as_fd()))
            .chain(self.proof.iter().map(|(name, map)| (name.clone(), map.as_fd())))
            .collect();
        pins::replace_gate(folder, &parts)
    }

    pub(super) fn skipped_runs(&self) -> u64 {
        self.programs.iter().flat_map(|(_, program)| sys::skipped_runs(program.as_fd())).sum()
    }
}
