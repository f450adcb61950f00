//! A private mount namespace whose `/dev` has the simulated nodes in place of any real ones.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink},
    },
    path::{Path, PathBuf},
    process,
    sync::Arc,
};

use anyhow::{Context, Result};
use memwarden_sim_wire::{Node, abi::saturate};

use crate::{
    abi::Module,
    front::{aside::Aside, kernel::Channel},
    sys,
};

const NVIDIA_MAJOR: u32 = 195;
const CONTROL_MINOR: u32 = 255;

/// How the nodes are served.
#[derive(Clone, Copy)]
pub enum Nodes {
    Fuse,
    Cuse,
}

fn open_channel(path: &str) -> Result<File> {
    File::options().read(true).write(true).open(path).with_context(|| format!("cannot open {path}"))
}

/// Moves this process, which must have one thread, into the namespace, and starts to serve the
/// nodes. After a failure `/dev` is as it was.
pub fn enter(module: &Arc<Module>, kind: Nodes) -> Result<()> {
    let probe = open_channel(match kind {
        Nodes::Fuse => "/dev/fuse",
        Nodes::Cuse => "/dev/cuse",
    })?;
    sys::borrow_descriptor(process::id(), probe.as_fd().as_raw_fd().cast_unsigned())
        .context("cannot use pidfd_getfd")?;
    drop(probe);
    sys::read_memory(process::id(), (&raw const kind).addr() as u64, 1)
        .context("cannot use process_vm_readv")?;
    sys::unshare(libc::CLONE_NEWNS).context("cannot make a mount namespace")?;
    sys::mount("none", Path::new("/"), "", libc::MS_REC | libc::MS_SLAVE, "")
        .context("cannot make the mounts private")?;
    let aside = Arc::new(Aside::start().context("cannot unshare the descriptor table")?);

    let gpus = (0..saturate(module.settings.cards.len())).map(|minor| Node::Gpu { minor });
    let nodes = [Node::Control {}, Node::Uvm {}].into_iter().chain(gpus).collect();
    let (dev, old) = (Path::new("/dev"), File::open("/dev").context("cannot open /dev")?);
    sys::mount("memwarden-sim", dev, "tmpfs", libc::MS_NOSUID, "mode=755")
        .context("cannot mount on /dev")?;
    let filled =
        copy_entries(Path::new(&format!("/proc/self/fd/{}", old.as_raw_fd()))).and_then(|()| {
            match kind {
                Nodes::Fuse => serve_files(module, &aside, nodes),
                Nodes::Cuse => serve_devices(module, &aside, nodes),
            }
        });
    if filled.is_err() {
        sys::detach(dev).context("cannot restore /dev")?;
    }
    filled
}

fn bind(source: &Path, target: &Path) -> io::Result<()> {
    sys::mount(source, target, "", libc::MS_BIND | libc::MS_REC, "")
}

fn make_device(path: &Path, mode: u32, number: u64) -> io::Result<()> {
    sys::mknod(path, mode, number)?;
    fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))
}

fn copy_entries(old: &Path) -> Result<()> {
    for entry in fs::read_dir(old).context("cannot list /dev")? {
        let name = entry?.file_name();
        if name.as_encoded_bytes().starts_with(b"nvidia") {
            continue;
        }
        match copy_entry(&old.join(&name), &Path::new("/dev").join(&name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => {
                result.with_context(|| format!("cannot carry over /dev/{}", name.display()))?;
            }
        }
    }
    Ok(())
}

fn copy_entry(source: &Path, target: &Path) -> io::Result<()> {
    let entry = source.symlink_metadata()?;
    let kind = entry.file_type();
    if kind.is_symlink() {
        return symlink(fs::read_link(source)?, target);
    }
    if kind.is_char_device() && libc::major(entry.rdev()) == NVIDIA_MAJOR {
        return Ok(());
    }
    if (kind.is_char_device() || kind.is_block_device())
        && make_device(target, entry.mode(), entry.rdev()).is_ok()
    {
        return chown(target, Some(entry.uid()), Some(entry.gid()));
    }
    if target == Path::new("/dev/ptmx") {
        // The kernel looks for `pts` beside this node, which a bind mount would hide from it.
        return symlink("pts/ptmx", target);
    }
    if kind.is_dir() {
        fs::create_dir(target)?;
    } else {
        File::create(target)?;
    }
    bind(source, target)
}

fn serve_files(module: &Arc<Module>, aside: &Arc<Aside>, nodes: Vec<Node>) -> Result<()> {
    let device = open_channel("/dev/fuse")?;
    let folder = PathBuf::from("/dev/nvidia-staging");
    fs::create_dir(&folder)?;
    let (fd, uid, gid) = (device.as_raw_fd(), sys::effective_uid(), sys::effective_gid());
    let options = format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid},allow_other");
    sys::mount("memwarden-sim", &folder, "fuse", libc::MS_NOSUID, &options)
        .context("cannot mount FUSE")?;
    let names: Vec<_> = nodes.iter().map(|node| node.name()).collect();
    Channel { device, nodes, module: Arc::clone(module), aside: Arc::clone(aside) }.serve();
    let placed = aside.run(move || {
        for name in names {
            let target = Path::new("/dev").join(&name);
            File::create(&target)?;
            bind(&folder.join(name), &target)?;
        }
        sys::detach(&folder)?;
        fs::remove_dir(folder)
    });
    placed.context("cannot put the nodes into /dev")
}

fn serve_devices(module: &Arc<Module>, aside: &Arc<Aside>, nodes: Vec<Node>) -> Result<()> {
    for node in nodes {
        let name = node.name();
        let (major, minor) = match node {
            Node::Control {} => (NVIDIA_MAJOR, CONTROL_MINOR),
            Node::Gpu { minor } => (NVIDIA_MAJOR, minor),
            Node::Uvm {} => (0, 0),
        };
        anyhow::ensure!(
            registered_major(&name)?.is_none(),
            "the device {name} exists already: a driver or another simulator is running"
        );
        let device = open_channel("/dev/cuse")?;
        let channel = Channel {
            device,
            nodes: vec![node],
            module: Arc::clone(module),
            aside: Arc::clone(aside),
        };
        channel.create_device(major, minor)?;
        let major = registered_major(&name)?
            .with_context(|| format!("the kernel refused the device {name}"))?;
        channel.serve();
        make_device(
            &Path::new("/dev").join(&name),
            libc::S_IFCHR | 0o666,
            libc::makedev(major, minor),
        )
        .with_context(|| format!("cannot make /dev/{name}"))?;
    }
    Ok(())
}

fn registered_major(name: &str) -> Result<Option<u32>> {
    let devices = fs::read_to_string("/proc/devices").context("cannot read /proc/devices")?;
    let mut entries = devices.lines().filter_map(|line| line.trim().split_once(' '));
    Ok(entries.find(|entry| entry.1 == name).and_then(|entry| entry.0.parse().ok()))
}
