//! A gate's programs, and the links that keep them attached.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{pins, sys};

#[derive(Default)]
pub struct Hooks {
    /// Each with the name of its hook, in the order of attaching.
    pub(super) programs: Vec<(&'static str, OwnedFd)>,
    /// A hook is detached when its link closes, unless that is pinned.
    links: Vec<(&'static str, OwnedFd)>,
    pins: Option<PathBuf>,
}

impl Hooks {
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
        self.pins = Some(folder);
        self.pin()
    }

    fn pin(&self) -> Result<()> {
        self.pins.as_ref().map_or(Ok(()), |folder| pins::replace_links(folder, &self.links))
    }

    pub(super) fn skipped_runs(&self) -> u64 {
        self.programs.iter().flat_map(|(_, program)| sys::skipped_runs(program.as_fd())).sum()
    }
}
