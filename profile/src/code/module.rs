//! A file of code that some followed process has mapped.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::unwind::{Rule, Tables};

pub struct Mapping {
    pub range: Range<u64>,
    pub offset: u64,
    /// Zero for code that no file holds.
    pub inode: u64,
    /// As its process sees it.
    pub path: PathBuf,
}

impl Mapping {
    pub fn executable_of(pid: u32) -> Result<Vec<Self>> {
        let path = format!("/proc/{pid}/maps");
        let lines = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
        Ok(lines.split(|byte| *byte == b'\n').filter_map(Self::if_executable).collect())
    }

    fn if_executable(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.splitn(6, |byte| *byte == b' ').collect();
        let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = text(0)?.split_once('-')?;
        text(1)?.contains('x').then_some(Self {
            range: hex(start)?..hex(end)?,
            offset: hex(text(2)?)?,
            inode: text(4)?.parse().ok()?,
            path: OsStr::from_bytes(fields.get(5)?.trim_ascii_start()).into(),
        })
    }
}

pub struct Module {
    pub name: String,
    /// Held open, so that it can be read after its process and its container have gone.
    file: Option<File>,
    /// Read when a stack first passes through this module.
    tables: OnceCell<Option<Tables>>,
    rules: HashMap<u64, Option<Rule>>,
}

/// A name for an open file.
fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The path is the followed process's to choose, so nothing is opened until it is known to be the
/// very file that was mapped. An overlay may put its own bits high in an inode's number.
fn open_if_same(path: &Path, inode: u64) -> Option<File> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    let status = place.metadata().ok()?;
    let is_same = status.is_file() && (status.ino() ^ inode).trailing_zeros() >= 32;
    is_same.then(|| File::open(path_of(&place)).ok())?
}

impl Module {
    pub fn new(path: &Path) -> Self {
        let name = path.file_name().unwrap_or(OsStr::new("anon")).to_string_lossy();
        let name = name.trim_end_matches(" (deleted)").trim_matches(['[', ']']).into();
        Self { name, file: None, tables: OnceCell::new(), rules: HashMap::new() }
    }

    /// By the mapping itself, through the process's root, or else in the profiler's own.
    pub fn find_file(&mut self, pid: u32, mapping: &Mapping) {
        if self.file.is_none() && mapping.inode != 0 {
            let Range { start, end } = mapping.range;
            let mut in_its_root = OsString::from(format!("/proc/{pid}/root"));
            in_its_root.push(&mapping.path);
            let mapped = format!("/proc/{pid}/map_files/{start:x}-{end:x}");
            let paths = [Path::new(&mapped), Path::new(&in_its_root), &mapping.path];
            self.file = paths.into_iter().find_map(|path| open_if_same(path, mapping.inode));
        }
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.file.as_ref().map(path_of)
    }

    /// How to find the caller of the instruction at a file offset, if the file says.
    pub fn rule(&mut self, offset: u64) -> Option<&Rule> {
        let file = self.file.as_ref()?;
        let tables = self.tables.get_or_init(|| Tables::read(file)).as_ref()?;
        self.rules.entry(offset).or_insert_with(|| tables.rule(offset)).as_ref()
    }
}
