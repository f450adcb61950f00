//! Debian's kernels in QEMU, where the simulator is a true character device.
//!
//! A guest boots when its first case comes, and runs one case at a time, since there is only one
//! major 195. It sees this machine's files and cannot change them.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use libtest_mimic::Failed;
use memwarden_tests::output;
use rustix::event::{PollFd, PollFlags, poll};
use tempfile::TempDir;

use super::{GUEST_VARIABLE, TIME_LIMIT};
use crate::machine::{self, Need};

const QEMU: &str = "qemu-system-x86_64";

pub static GUESTS: [Guest; 4] = [
    Guest::new("6.1", "linux-6.1", false),
    Guest::new("6.12", "linux-6.12", false),
    Guest::new("6.1", "linux-6.1", true),
    Guest::new("6.12", "linux-6.12", true),
];

pub struct Guest {
    pub kernel: &'static str,
    fixture: &'static str,
    has_bpf_lsm: bool,
    running: Mutex<Option<Machine>>,
}

impl Guest {
    const fn new(kernel: &'static str, fixture: &'static str, has_bpf_lsm: bool) -> Self {
        Self { kernel, fixture, has_bpf_lsm, running: Mutex::new(None) }
    }

    /// Whether it is where that gate is tested.
    pub fn has(&self, gate: &str) -> bool {
        if self.has_bpf_lsm { gate == "lsm" } else { matches!(gate, "fmod-ret" | "trace") }
    }

    pub const fn needs(&self) -> [Need; 3] {
        [Need::Program(QEMU), Need::Program("busybox"), Need::Fixture(self.fixture)]
    }

    /// With `is_alone`, the case has a boot of its own.
    pub fn run(&self, case: &str, gate: &str, is_alone: bool) -> Result<(), Failed> {
        let (mut own, mut shared) = (None, (!is_alone).then(|| self.running.lock().unwrap()));
        let running = shared.as_deref_mut().unwrap_or(&mut own);
        // One that hangs or panics is not put back.
        let mut machine = running.take().map_or_else(|| Machine::boot(self), Ok)?;
        let is_passed_on = |name: &str| {
            matches!(name, "PATH" | "HOME" | "CI") || name.starts_with("MEMWARDEN_TEST_")
        };
        let words = std::env::vars()
            .filter(|(name, _)| is_passed_on(name))
            .map(|(name, value)| format!("{name}={value}"))
            .chain([
                format!("{GUEST_VARIABLE}={}", self.kernel),
                "MEMWARDEN_TEST_TRANSPORT=cuse".into(),
                std::env::current_exe()?.display().to_string(),
            ]);
        let quoted: Vec<_> =
            words.map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
        let (code, log) =
            machine.shell(&format!("env {} --apart {case} {gate}", quoted.join(" ")))?;
        *running = Some(machine);
        super::show(&log);
        if code == "0" { Ok(()) } else { Err(log.into()) }
    }

    pub fn shut_down(&self) {
        self.running.lock().unwrap().take();
    }
}

struct Machine {
    qemu: Child,
    folder: TempDir,
}

impl Machine {
    fn boot(guest: &Guest) -> Result<Self, Failed> {
        let (folder, kernel) = (tempfile::tempdir()?, machine::fixture(guest.fixture));
        let init = folder.path().join("init");
        fs::write(&init, include_str!("init.sh"))?;
        fs::set_permissions(init, fs::Permissions::from_mode(0o755))?;
        let pack = r#"cp -r "$0/modules" "$(command -v busybox)" . &&
            find init busybox modules | busybox cpio -o -H newc >initramfs"#;
        output(Command::new("sh").args(["-c", pack]).arg(&kernel).current_dir(&folder));

        let lsms = if guest.has_bpf_lsm { "yama,bpf" } else { "yama" };
        let mut qemu = Command::new(QEMU);
        // With a thread for each CPU, QEMU can keep running a breakpoint that the kernel has put in
        // its own code for a moment, as it does to attach a program. That CPU then hangs.
        let options = "-accel tcg,thread=single -cpu Nehalem -smp 2 -m 3072 -nodefaults \
            -display none -no-reboot -serial file:console -serial stdio -initrd initramfs \
            -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
        qemu.args(options.split_whitespace()).arg("-kernel").arg(kernel.join("vmlinuz"));
        qemu.arg("-append").arg(format!(
            "console=ttyS0 quiet oops=panic panic=-1 mitigations=off no_timer_check \
             cryptomgr.notests syscall.x32=y lsm={lsms}"
        ));
        qemu.current_dir(&folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        qemu.stderr(fs::File::create(folder.path().join("qemu"))?);
        let mut machine = Self { qemu: qemu.spawn()?, folder };
        machine.read_until("ready\n")?;
        Ok(machine)
    }

    /// The exit code and the output of a command line.
    fn shell(&mut self, line: &str) -> Result<(String, String), Failed> {
        const END: &str = ": the guest's command has ended\n";
        let input = self.qemu.stdin.as_mut().unwrap();
        writeln!(input, "{line} </dev/null; printf \"\\n$?{}\"", END.replace('\n', r"\n"))?;
        let text = self.read_until(END)?;
        let (log, code) = text.rsplit_once('\n').unwrap();
        Ok((code.into(), log.into()))
    }

    fn read_until(&mut self, end: &str) -> Result<String, Failed> {
        let (port, mut bytes) = (self.qemu.stdout.as_mut().unwrap(), Vec::new());
        let patience = (TIME_LIMIT + memwarden_tests::PATIENCE).try_into()?;
        while !bytes.ends_with(end.as_bytes()) {
            let mut chunk = [0; 4096];
            let is_ready = poll(&mut [PollFd::new(port, PollFlags::IN)], Some(&patience))? == 1;
            let length = if is_ready { port.read(&mut chunk)? } else { 0 };
            if length == 0 {
                let logs = ["qemu", "console"].map(|name| fs::read(self.folder.path().join(name)));
                bytes.extend(logs.into_iter().flatten().flatten());
                let logs = String::from_utf8_lossy(&bytes);
                return Err(format!("the guest hangs or has died:\n{logs}").into());
            }
            bytes.extend(&chunk[..length]);
        }
        Ok(String::from_utf8_lossy(&bytes[..bytes.len() - end.len()]).into())
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
