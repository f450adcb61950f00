//! A thread with a descriptor table of its own, for the times when the server uses its own nodes.
//!
//! A thread that waits for a FUSE answer cannot be killed until `/dev/fuse` is closed. If it shared
//! the table that holds `/dev/fuse`, a killed server would wait for itself for ever.

use std::{io, sync::mpsc, thread};

use crate::sys;

pub struct Aside(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Aside {
    /// Must come before `/dev/fuse` or `/dev/cuse` is opened.
    pub fn start() -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel();
        let aside = Self(sender);
        thread::spawn(move || jobs.into_iter().for_each(|job| job()));
        aside.run(|| sys::unshare(libc::CLONE_FILES))?;
        Ok(aside)
    }

    /// Runs `job` there and waits for it. No descriptor may go in or come out.
    pub fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, result) = mpsc::channel();
        let sent = self.0.send(Box::new(move || drop(sender.send(job()))));
        sent.ok().and_then(|()| result.recv().ok()).expect("the thread aside never ends")
    }
}
