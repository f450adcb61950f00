//! A pool of threads that grows whenever all are busy, so that no caller waits behind another.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread,
};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Workers {
    idle: Arc<Mutex<Vec<mpsc::Sender<Job>>>>,
}

impl Workers {
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let idle = self.idle.lock().expect("no one panics with the list locked").pop();
        let worker = idle.unwrap_or_else(|| self.start());
        worker.send(Box::new(job)).expect("workers never end");
    }

    fn start(&self) -> mpsc::Sender<Job> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let (idle, own) = (Arc::clone(&self.idle), sender.clone());
        thread::spawn(move || {
            for job in jobs {
                job();
                idle.lock().expect("no one panics with the list locked").push(own.clone());
            }
        });
        sender
    }
}
