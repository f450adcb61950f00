//! The kernel driver's files, and the few harmless calls that the monitor makes on them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use memwarden_nvidia_abi::rm;
use memwarden_protocol::MAX_GPUS;
use memwarden_protocol::kernel::FileIdentity;
use memwarden_protocol::uuid::Uuid;
use zerocopy::IntoBytes;

pub const CONTROL: &str = "/dev/nvidiactl";
pub const UVM: &str = "/dev/nvidia-uvm";

/// How the eBPF program recognises a device file.
pub fn identity(path: &str) -> Result<FileIdentity> {
    let status = fs::metadata(path).with_context(|| format!("cannot find {path}"))?;
    let packed = |device| u64::from(libc::major(device)) << 20 | u64::from(libc::minor(device));
    Ok(if status.file_type().is_char_device() {
        FileIdentity { inode: 0, device: packed(status.rdev()) }
    } else {
        FileIdentity { inode: status.ino(), device: packed(status.dev()) }
    })
}

/// An open `/dev/nvidiactl`. Its client is freed when it closes.
pub struct Control(File);

impl Control {
    pub fn open() -> Result<Self> {
        let file = File::options().read(true).write(true).open(CONTROL);
        file.map(Self).with_context(|| format!("cannot open {CONTROL}"))
    }

    /// Each struct used here ends with its status.
    fn escape<const WORDS: usize>(
        &self,
        number: u32,
        params: &mut [u32; WORDS],
    ) -> io::Result<u32> {
        let request = rm::request(number, u32::try_from(size_of_val(params)).unwrap_or(0));
        // SAFETY: the request has the size of `params`, and callers keep what it points to alive.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), request.into(), params.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(params[WORDS - 1])
    }

    /// Frees a handle of no client, which does nothing.
    pub fn free_nothing(&self, handle: u32) -> io::Result<()> {
        self.escape(rm::NV_ESC_RM_FREE, &mut [0, 0, handle, 0]).map(drop)
    }

    fn control(&self, client: u32, command: u32, params: &mut [u32]) -> Result<()> {
        let [low, high]: [u32; 2] = zerocopy::transmute!(params.as_mut_ptr().expose_provenance());
        let mut outer =
            [client, client, command, 0, low, high, u32::try_from(size_of_val(params))?, 0];
        let status = self.escape(rm::NV_ESC_RM_CONTROL, &mut outer)?;
        ensure!(status == 0, "control {command:#x} gave status {status:#x}");
        Ok(())
    }

    /// Each attached GPU by its device instance, which need not follow NVML's order.
    pub fn instances(&self) -> Result<HashMap<u32, Uuid>> {
        const GET_ATTACHED_IDS: u32 = 0x201;
        const GET_ID_INFO_V2: u32 = 0x205;
        const GET_UUID_FROM_GPU_ID: u32 = 0x275;

        let mut root = [0, 0, 0, rm::NV01_ROOT_CLIENT, 0, 0, 0, 0];
        let status = self.escape(rm::NV_ESC_RM_ALLOC, &mut root)?;
        ensure!(status == 0, "making a client gave status {status:#x}");
        let (client, mut ids) = (root[2], [0; MAX_GPUS]);
        self.control(client, GET_ATTACHED_IDS, &mut ids)?;
        let describe = |id| {
            let (mut info, mut name) = ([0; 8], [0; 67]);
            (info[0], name[0]) = (id, id);
            self.control(client, GET_ID_INFO_V2, &mut info)?;
            self.control(client, GET_UUID_FROM_GPU_ID, &mut name)?;
            let text = name[2..].as_bytes().split(|c| *c == 0).next();
            Ok((info[2], text.and_then(Uuid::parse).context("the driver gave no UUID")?))
        };
        let found: Vec<Result<_>> =
            ids.into_iter().take_while(|id| *id != u32::MAX).map(describe).collect();
        // A GPU that has fallen off the bus must not hide the others.
        let has_any = found.iter().any(Result::is_ok);
        found.into_iter().filter(|gpu| gpu.is_ok() || !has_any).collect()
    }
}
