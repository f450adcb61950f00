//! The four ways to show a report, and the files that they go to.

mod flame;
mod pprof;
mod top;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use self::top::top_list;
use crate::books::Measure;
use crate::report::{Moment, Report};

/// One unit throughout, so that a column can be read down.
fn mebibytes(bytes: u64) -> String {
    let tenths = (u128::from(bytes) * 10 + (1 << 19)) >> 20;
    match tenths {
        0 if bytes > 0 => "<0.1 MiB".into(),
        _ => format!("{}.{} MiB", tenths / 10, tenths % 10),
    }
}

/// The bytes of each path of names at one moment. Host and GPU memory are each a root.
fn paths(report: &Report, host: Measure, moment: Moment) -> BTreeMap<Vec<&str>, u64> {
    let mut paths = BTreeMap::<_, u64>::new();
    for (root, measure) in [("host", host), ("gpu", Measure::Gpu)] {
        for row in report.rows.iter().filter(|row| row.at(measure, moment) > 0) {
            let names = row.path.iter().map(|function| &function.name[..]);
            let bytes = paths.entry([root].into_iter().chain(names).collect()).or_default();
            *bytes = bytes.saturating_add(row.at(measure, moment));
        }
    }
    paths
}

fn folded(report: &Report, host: Measure, moment: Moment) -> String {
    paths(report, host, moment).into_iter().fold(String::new(), |mut text, (path, bytes)| {
        let _ = writeln!(text, "{} {bytes}", path.join(";"));
        text
    })
}

pub struct Output {
    path: PathBuf,
    /// Keeps the reader of a pipe waiting.
    _open: File,
}

impl Output {
    /// Fails before the run if the file cannot be written, and leaves what it holds until after.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.into(), _open: file })
    }

    pub fn write(self, report: &Report, host: Measure) -> Result<()> {
        let name = self.path.as_os_str().as_bytes().to_ascii_lowercase();
        if name.ends_with(b".svg") {
            return save(&self.path, "a flame graph", flame::draw(report, host).as_bytes());
        }
        if name.ends_with(b".pb.gz") {
            return save(&self.path, "a pprof profile", &pprof::encode(report)?);
        }
        save(&self.path, "the stacks at the end", folded(report, host, Moment::End).as_bytes())?;
        // The format holds one figure for each stack. A pipe or `/dev/stdout` has no file beside it.
        if !fs::symlink_metadata(&self.path).is_ok_and(|status| status.is_file()) {
            return Ok(());
        }
        let mut extension = OsString::from("peak");
        extension.extend(self.path.extension().into_iter().flat_map(|own| [".".as_ref(), own]));
        let at_peak = folded(report, host, Moment::Peak);
        save(&self.path.with_extension(extension), "the stacks at the peak", at_peak.as_bytes())
    }
}

fn save(path: &Path, what: &str, bytes: &[u8]) -> Result<()> {
    fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
    crate::say(&format!("wrote {what} to {}", path.display()));
    Ok(())
}
