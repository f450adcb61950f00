//! Keeps events on disk: a line of JSON each, in two files of bounded size.
//!
//! A thread of its own writes them, so that a slow disk delays no grant.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Take, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use tokio::sync::{broadcast, oneshot};

use crate::views::event::Event;

/// The older file, then the one that grows.
const FILES: [&str; 2] = ["events.1.jsonl", "events.jsonl"];
const FILE_BYTES: u64 = 8 << 20;
/// How many events may wait for the disk, or for one follower.
const BACKLOG: usize = 1024;

enum Order {
    Append(Arc<Event>),
    Open(oneshot::Sender<io::Result<History>>),
}

pub struct Journal {
    orders: mpsc::SyncSender<Order>,
    live: broadcast::Sender<Arc<Event>>,
    trouble: Arc<Mutex<Option<String>>>,
}

impl Journal {
    pub fn start(folder: PathBuf) -> io::Result<Self> {
        let (orders, queue) = mpsc::sync_channel(BACKLOG);
        let trouble = Arc::<Mutex<Option<String>>>::default();
        let noted = trouble.clone();
        let work = move |order| match order {
            Order::Append(event) => {
                let failure = append(&folder, &event, FILE_BYTES).err();
                *noted.lock().unwrap_or_else(PoisonError::into_inner) = failure
                    .map(|cause| format!("cannot keep events in {}: {cause}", folder.display()));
            }
            Order::Open(reply) => _ = reply.send(History::open(&folder)),
        };
        std::thread::Builder::new()
            .name("journal".into())
            .spawn(move || queue.into_iter().for_each(work))?;
        Ok(Self { orders, live: broadcast::Sender::new(BACKLOG), trouble })
    }

    /// False if the disk is so far behind that the event is lost.
    pub fn record(&self, event: Event) -> bool {
        let event = Arc::new(event);
        let _ = self.live.send(event.clone());
        self.orders.try_send(Order::Append(event)).is_ok()
    }

    /// The events so far, and all that come after them.
    pub fn read(
        &self,
    ) -> (oneshot::Receiver<io::Result<History>>, broadcast::Receiver<Arc<Event>>) {
        let (reply, history) = oneshot::channel();
        let _ = self.orders.try_send(Order::Open(reply));
        (history, self.live.subscribe())
    }

    /// Why the last event could not be written.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn append(folder: &Path, event: &Event, most_bytes: u64) -> io::Result<()> {
    let [older, newer] = FILES.map(|name| folder.join(name));
    fs::create_dir_all(folder)?;
    if fs::metadata(&newer).is_ok_and(|found| found.len() >= most_bytes) {
        fs::rename(&newer, older)?;
    }
    let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(newer)?;
    // A line that a full disk or a crash cut short must not take this one with it.
    let mut last = [b'\n'];
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    let start = if last == [b'\n'] { "" } else { "\n" };
    file.write_all(format!("{start}{}\n", serde_json::to_string(event)?).as_bytes())
}

/// The files as they stood at one moment.
pub struct History(Vec<Take<File>>);

impl History {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut files = Vec::new();
        for name in FILES {
            match File::open(folder.join(name)) {
                Ok(file) => {
                    let length = file.metadata()?.len();
                    files.push(file.take(length));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Self(files))
    }

    /// Oldest first. A line that was cut short is left out.
    pub fn events(self) -> impl Iterator<Item = Event> {
        let lines = |file| BufReader::new(file).split(b'\n').map_while(Result::ok);
        self.0.into_iter().flat_map(lines).filter_map(|line| serde_json::from_slice(&line).ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release writes it. It must go on opening.
    const VERSION_1: &str = r#"{"version":1,"time":"2026-12-25T10:00:00Z","kind":"refused","tenant":"a/b/c","pod":{"namespace":"a","name":"b","container":"c","uid":"u"},"pid":7,"gpu":0,"message":"m","omitted":2,"holders":[{"tenant":"a/b/c","pid":7,"command":"python","used_bytes":5,"largest_bytes":[4]}]}"#;

    fn numbers(folder: &Path) -> Vec<u64> {
        History::open(folder).unwrap().events().map(|event| event.omitted).collect()
    }

    fn numbered(omitted: u64) -> Event {
        Event { omitted, ..serde_json::from_str(VERSION_1).unwrap() }
    }

    #[test]
    fn version_1_opens_whole() {
        assert_eq!(serde_json::to_string(&numbered(2)).unwrap(), VERSION_1);
    }

    #[test]
    fn the_oldest_events_make_room() {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..8 {
            append(folder.path(), &numbered(number), 3 * VERSION_1.len() as u64).unwrap();
        }
        assert_eq!(numbers(folder.path()), [3, 4, 5, 6, 7]);
    }

    #[test]
    fn a_torn_line_loses_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let torn = format!("{VERSION_1}\n{}", &VERSION_1[..40]);
        fs::write(folder.path().join(FILES[1]), torn).unwrap();
        append(folder.path(), &numbered(9), FILE_BYTES).unwrap();
        assert_eq!(numbers(folder.path()), [2, 9]);
    }
}
