//! A tenant: `memwarden run` with a shell as its command, in which a test starts what it likes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::puppet::{Puppet, Stage};

pub struct Job {
    pub run: Child,
    replies: BufReader<ChildStdout>,
    stage: Stage,
    folder: TempDir,
}

impl Job {
    /// `options` are those of `memwarden run`.
    pub fn start(options: &str) -> Self {
        Self::start_from(crate::memwarden(&format!("run {options}")))
    }

    /// `run` is a command line that ends with the options of `memwarden run`.
    pub fn start_from(mut run: Command) -> Self {
        let folder = crate::puppet::open_folder();
        run.arg("--report").arg(folder.path().join("report.json")).args(["--", "sh"]);
        run.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(folder.path().join("stderr")).unwrap());
        let mut run = run.spawn().unwrap();
        let mut job = Self {
            replies: BufReader::new(run.stdout.take().unwrap()),
            run,
            stage: Stage::default(),
            folder,
        };
        job.shell("true");
        job
    }

    /// Runs a line inside the tenant, and returns its exit code and its output.
    pub fn shell(&mut self, line: &str) -> (i32, String) {
        const END: &str = "end of the line: ";
        // A shell that has gone shows in the missing reply, with its messages.
        let _ = writeln!(
            self.run.stdin.as_ref().unwrap(),
            "{{ {line}\n}} </dev/null; echo \"{END}$?\""
        );
        let mut text = String::new();
        while self.replies.read_line(&mut text).unwrap() > 0 {
            if let Some((output, code)) = text.split_once(END) {
                return (code.trim().parse().unwrap(), output.to_owned());
            }
        }
        panic!("the tenant's shell has ended:\n{text}{}", self.stderr());
    }

    /// Starts a puppet inside the tenant. `prefix` goes before its name on the command line.
    pub fn puppet_with(&mut self, prefix: &str) -> Puppet {
        self.shell(&format!(
            "{prefix} '{}' '{}' &",
            crate::program("puppet").display(),
            self.stage.address().display()
        ));
        self.stage.accept()
    }

    pub fn puppet(&mut self) -> Puppet {
        self.puppet_with("")
    }

    /// A puppet that goes round the preload.
    pub fn rogue(&mut self) -> Puppet {
        self.puppet_with("env -u LD_PRELOAD")
    }

    /// A preloaded puppet with a context on its first GPU.
    pub fn cuda(&mut self) -> Puppet {
        let mut puppet = self.puppet();
        assert_eq!(puppet.start_cuda(0), 0, "{}", self.stderr());
        puppet
    }

    /// Has a puppet `fork` or `exec`, and returns the new one.
    pub fn next_of(&self, puppet: &mut Puppet, order: &str) -> Puppet {
        puppet.tell(order);
        puppet.reply();
        self.stage.accept()
    }

    /// Waits for a puppet to end, and returns its status as a shell gives it.
    pub fn wait_for(&mut self, puppet: &Puppet) -> i32 {
        self.shell(&format!("wait {}", puppet.pid)).0
    }

    /// Runs `memwarden` inside the tenant. Its standard error is in the output.
    pub fn memwarden(&mut self, words: &str) -> (i32, String) {
        self.shell(&format!("'{}' {words} 2>&1", crate::program("memwarden").display()))
    }

    /// The tenant's entry in `status --json`.
    pub fn status(&mut self) -> Value {
        let (code, text) = self.memwarden("status --json");
        assert_eq!(code, 0, "{text}");
        serde_json::from_str::<Value>(&text).unwrap()["tenants"][0].take()
    }

    /// One figure of the tenant's on its first GPU.
    pub fn figure(&mut self, name: &str) -> u64 {
        let status = self.status();
        status["gpus"][0][name].as_u64().unwrap_or_else(|| panic!("no {name} in {status}"))
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.folder.path().join("stderr")).unwrap()
    }

    /// Ends the shell, and returns the report and all that went to standard error.
    pub fn finish(mut self) -> (Value, String) {
        let status = self.run.wait().unwrap();
        assert!(status.success(), "memwarden run ended with {status}:\n{}", self.stderr());
        let report = fs::read(self.folder.path().join("report.json")).unwrap();
        (serde_json::from_slice(&report).unwrap(), self.stderr())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.run.try_wait().unwrap().is_none() {
            crate::signal(self.run.id(), rustix::process::Signal::TERM);
            let _ = self.run.wait();
        }
        if std::thread::panicking() {
            eprintln!("standard error of memwarden run:\n{}", crate::tail(&self.stderr()));
        }
    }
}
