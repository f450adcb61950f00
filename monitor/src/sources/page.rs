//! The monitor's side of a process's shared page.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, ensure};
use memwarden_protocol::page::{self, Page, Slot};
use rustix::fs::SealFlags;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::ledger::{Pid, Report};

#[derive(Debug)]
pub struct SharedPage {
    mapping: NonNull<Page>,
    pub inode: u64,
}

// SAFETY: a page is all atomics.
unsafe impl Send for SharedPage {}

impl SharedPage {
    /// Maps a client's file, if touching it can never fault: it cannot shrink, and it is not made
    /// of huge pages, which can run out.
    pub fn map(file: OwnedFd) -> Result<Self> {
        let file = File::from(file);
        let seals = rustix::fs::fcntl_get_seals(&file).context("the page is not a memfd")?;
        ensure!(seals.contains(SealFlags::SHRINK), "the page is not sealed");
        ensure!(
            rustix::fs::fstatfs(&file)?.f_type != libc::HUGETLBFS_MAGIC,
            "the page is a huge page"
        );
        let status = file.metadata()?;
        ensure!(status.len() >= page::BYTES as u64, "the page is too small");
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let address = unsafe {
            mm::mmap(std::ptr::null_mut(), page::BYTES, protection, MapFlags::SHARED, &file, 0)
        }?;
        let page = Self {
            mapping: NonNull::new(address.cast()).context("mapped at null")?,
            inode: status.ino(),
        };
        ensure!(page.page().magic.load(SeqCst) == page::MAGIC, "the page has an unknown version");
        Ok(page)
    }

    /// Finds the page of a process that has not sent it: an idle one, after a restart.
    pub fn find(pid: Pid) -> Option<Self> {
        let (range, inode) = mapping_in(pid).ok()??;
        let descriptors =
            fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|entry| entry.path());
        // Only a privileged monitor may open the mapping itself.
        let paths = descriptors.chain([format!("/proc/{pid}/map_files/{range}").into()]);
        let mut pages = paths
            .filter(|path| fs::read_link(path).is_ok_and(|to| names_page(&to.to_string_lossy())));
        pages.find_map(|path| {
            let file = File::options().read(true).write(true).open(path).ok()?;
            Self::map(file.into()).ok().filter(|page| page.inode == inode)
        })
    }

    /// Whether the process has certainly dropped this page, as it does at `exec`.
    pub fn is_dropped_by(&self, pid: Pid) -> bool {
        mapping_in(pid).is_ok_and(|found| found.is_none_or(|(_, inode)| inode != self.inode))
    }

    fn page(&self) -> &Page {
        // SAFETY: the mapping is large enough and lives as long as `self`, and any bits are valid.
        unsafe { self.mapping.as_ref() }
    }

    pub fn burst(&self) -> &page::Burst {
        &self.page().burst
    }

    pub fn slots(&self) -> &[Slot] {
        let page = self.page();
        let count = usize::try_from(page.slot_count.load(SeqCst)).unwrap_or(usize::MAX);
        page.slots.get(..count).unwrap_or(&page.slots)
    }
}

impl Drop for SharedPage {
    fn drop(&mut self) {
        for slot in self.slots() {
            slot.answer_stands.store(0, SeqCst);
        }
        // SAFETY: no borrow of the page outlives `self`.
        let _ = unsafe { mm::munmap(self.mapping.as_ptr().cast(), page::BYTES) };
    }
}

/// Reads a slot, and takes its high-water mark. The lease is read before `handed`, so that memory
/// which passes from one to the other meanwhile is not missed.
pub fn report(slot: &Slot) -> Report {
    Report {
        balance: slot.lease.balance(),
        handed: slot.handed.load(SeqCst),
        held: slot.held.load(SeqCst),
        managed: slot.managed.load(SeqCst),
        pooled: slot.pooled.load(SeqCst),
        high: slot.high.swap(0, SeqCst),
        contexts: slot.contexts.load(SeqCst),
        making: slot.making.load(SeqCst),
    }
}

fn names_page(path: &str) -> bool {
    path.strip_prefix("/memfd:")
        .is_some_and(|name| name.as_bytes().starts_with(page::NAME.to_bytes()))
}

/// The address range and the inode of a process's page. A process whose main thread has exited
/// shows no mappings at all, which says nothing.
fn mapping_in(pid: Pid) -> Result<Option<(String, u64)>> {
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    ensure!(!maps.is_empty(), "no mappings are shown");
    Ok(String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let [range, _, _, _, inode, path] =
            *line.split_whitespace().collect::<Vec<_>>().first_chunk()?;
        names_page(path).then(|| Some((range.to_owned(), inode.parse().ok()?)))?
    }))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rustix::fs::MemfdFlags;

    use super::*;

    fn offer(magic: u64, bytes: usize, seals: SealFlags) -> Result<usize, String> {
        let mut file =
            File::from(rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
        file.write_all(&[magic.to_le_bytes(), [0xff; 8]].concat()).unwrap();
        file.set_len(bytes as u64).unwrap();
        rustix::fs::fcntl_add_seals(&file, seals).unwrap();
        SharedPage::map(file.into())
            .map(|page| page.slots().len())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn only_a_page_that_cannot_fault_is_mapped() {
        assert_eq!(offer(page::MAGIC, page::BYTES, SealFlags::SHRINK), Ok(page::MAX_SLOTS));
        assert_eq!(
            offer(page::MAGIC, page::BYTES, SealFlags::GROW).unwrap_err(),
            "the page is not sealed"
        );
        assert_eq!(
            offer(page::MAGIC, 100, SealFlags::SHRINK).unwrap_err(),
            "the page is too small"
        );
        assert_eq!(
            offer(1, page::BYTES, SealFlags::SHRINK).unwrap_err(),
            "the page has an unknown version"
        );
    }
}
