//! Finds the bounds and the kind of this process's mappings.

use std::ops::Range;
use std::os::fd::OwnedFd;

use linux_raw_sys::general::{procmap_query, procmap_query_flags};
use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::Error;
use crate::uffd::ioctl;

/// Unlike `/proc/self`, it still works after the main thread has ended.
const PATH: &str = "/proc/thread-self/maps";
const PROCMAP_QUERY: u32 = 0xc068_6611;
/// The name of `MAP_HUGETLB` memory, whose file nobody else can reach.
const HUGE_PAGES: &[u8] = b"/anon_hugepage (deleted)";

#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    /// Only then must every change of its pages go through this very mapping.
    pub is_private_anonymous: bool,
}

impl Mapping {
    fn new(range: Range<u64>, is_shared: bool, inode: u64, name: &[u8]) -> Self {
        Self { range, is_private_anonymous: !is_shared && (inode == 0 || name == HUGE_PAGES) }
    }

    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        let is_shared = fields.next()?.ends_with('s');
        let inode = fields.nth(2)?.parse().ok()?;
        Some(Self::new(range, is_shared, inode, fields.next().unwrap_or("").trim().as_bytes()))
    }
}

pub struct Mappings {
    file: OwnedFd,
    /// The whole list, on a kernel before 6.11, which cannot be asked about one address.
    list: Option<Vec<Mapping>>,
}

impl Mappings {
    pub fn open() -> Result<Self, Error> {
        let file = rustix::fs::open(PATH, OFlags::CLOEXEC, Mode::empty());
        Ok(Self { file: file.map_err(Error::of("opening /proc/thread-self/maps"))?, list: None })
    }

    pub fn at(&mut self, address: u64) -> Result<Option<Mapping>, Error> {
        if self.list.is_none() {
            match self.query(address) {
                Ok(mapping) => return Ok(Some(mapping)),
                Err(Errno::NOENT) => return Ok(None),
                Err(_) => self.list = Some(self.read().map_err(Error::of("reading the maps"))?),
            }
        }
        Ok(self.list.iter().flatten().find(|mapping| mapping.range.contains(&address)).cloned())
    }

    fn query(&self, address: u64) -> Result<Mapping, Errno> {
        let mut name = [0_u8; 4096];
        // SAFETY: it is a struct of integers.
        let mut query: procmap_query = unsafe { std::mem::zeroed() };
        (query.size, query.query_addr) = (size_of::<procmap_query>() as u64, address);
        (query.vma_name_addr, query.vma_name_size) = (name.as_mut_ptr() as u64, 4096);
        // SAFETY: it is the request's struct, and `name` has the size that it states.
        unsafe { ioctl(&self.file, PROCMAP_QUERY, &mut query) }?;
        let is_shared = query.vma_flags & procmap_query_flags::PROCMAP_QUERY_VMA_SHARED as u64 != 0;
        let name = &name[..query.vma_name_size.saturating_sub(1) as usize];
        Ok(Mapping::new(query.vma_start..query.vma_end, is_shared, query.inode, name))
    }

    fn read(&self) -> Result<Vec<Mapping>, Errno> {
        let mut text = Vec::new();
        loop {
            text.reserve(4096);
            if rustix::io::read(&self.file, spare_capacity(&mut text))? == 0 {
                let text = String::from_utf8_lossy(&text);
                return Ok(text.lines().filter_map(Mapping::parse).collect());
            }
        }
    }
}
