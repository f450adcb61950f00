//! Reads and mounts inside a container's file system.
//!
//! An image is a stranger's work. Every path is resolved within its root, so that no link leads to
//! the host, and nothing but a plain file is ever opened.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};

/// No honest list of libraries is longer.
const LONGEST_FILE: u64 = 64 << 10;

const COPY: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

/// Does `work` on a thread that has joined the mount namespace of a process.
pub fn among_mounts_of<T: Send>(pid: u32, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let path = format!("/proc/{pid}/ns/mnt");
    let namespace = File::open(&path).with_context(|| format!("cannot open {path}"))?;
    let join = || {
        // SAFETY: only the root and the working folder are unshared, and no descriptor.
        unsafe { thread::unshare_unsafe(UnshareFlags::FS) }
            .and_then(|()| {
                thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))
            })
            .context(
                "cannot join its mount namespace, which takes CAP_SYS_ADMIN and CAP_SYS_CHROOT",
            )?;
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, join)?;
        thread.join().map_err(|_| anyhow!("a thread has panicked"))?
    })
}

/// A read-only bind mount that is not attached anywhere yet.
pub struct Detached(OwnedFd);

impl Detached {
    pub fn of(path: &Path) -> Result<Self> {
        let failed = || format!("cannot make a read-only mount of {}", path.display());
        let tree = mount::open_tree(CWD, path, COPY).with_context(failed)?;
        // `struct mount_attr`: set MOUNT_ATTR_RDONLY, clear nothing, private, no id map.
        let change: [u64; 4] = [1, 0, libc::MS_PRIVATE, 0];
        // SAFETY: the path is a C string, and `change` has the size given.
        let result = unsafe {
            let (tree, flags) = (tree.as_raw_fd(), libc::AT_EMPTY_PATH);
            let size = size_of_val(&change);
            libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), flags, change.as_ptr(), size)
        };
        if result != 0 {
            return Err(io::Error::last_os_error()).with_context(failed);
        }
        Ok(Self(tree))
    }
}

pub struct Root(OwnedFd);

impl Root {
    pub fn open(path: &Path) -> Result<Self> {
        let root = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        root.map(Self).with_context(|| format!("cannot open {}", path.display()))
    }

    /// The image as it is beneath all volumes. The caller must be among the container's mounts.
    pub fn uncovered(&self) -> Result<Self> {
        let copy = mount::open_tree(&self.0, "", COPY | OpenTreeFlags::AT_EMPTY_PATH);
        copy.map(Self).context("cannot look beneath its mounts")
    }

    fn find(&self, path: &Path) -> Result<OwnedFd, Errno> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let open =
            || fs::openat2(&self.0, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), within);
        // A mount or a rename anywhere on the machine can make the kernel ask for another try.
        let mut tries = std::iter::repeat_with(open).take(16);
        tries.find(|found| !matches!(found, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }

    /// The text of a file, which is empty if there is none.
    pub fn read(&self, path: &str) -> Result<String> {
        let read = || {
            let found = match self.find(path.as_ref()) {
                Err(Errno::NOENT) => return Ok(String::new()),
                found => found?,
            };
            ensure!(kind(&found)?.is_file(), "it is not a plain file");
            let (file, mut text) =
                (File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))?, String::new());
            let length = file.take(LONGEST_FILE + 1).read_to_string(&mut text)?;
            ensure!(length as u64 <= LONGEST_FILE, "it is longer than {LONGEST_FILE} bytes");
            Ok(text)
        };
        read().with_context(|| format!("cannot read its {path}"))
    }

    /// Makes the mount point if need be. The caller must be among the container's mounts.
    pub fn attach(&self, source: &Detached, path: &str) -> Result<()> {
        let attach = || {
            let target = self.make(path.as_ref(), kind(&source.0)?)?;
            let flags =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            mount::move_mount(&source.0, "", target, "", flags)
        };
        attach().with_context(|| format!("cannot mount on its {path}"))
    }

    fn make(&self, path: &Path, wanted: FileType) -> Result<OwnedFd, Errno> {
        let (parent, name) = match (self.find(path), path.parent().zip(path.file_name())) {
            (Err(Errno::NOENT), Some(parts)) => parts,
            (found, _) => return found,
        };
        let parent = self.make(parent, FileType::Directory)?;
        if wanted.is_dir() {
            fs::mkdirat(&parent, name, Mode::from(0o755))?;
        } else {
            fs::mknodat(&parent, name, wanted, Mode::from(0o644), 0)?;
        }
        self.find(path)
    }
}

fn kind(file: &OwnedFd) -> Result<FileType, Errno> {
    fs::fstat(file).map(|status| FileType::from_raw_mode(status.st_mode))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_image_cannot_lead_a_read_astray() {
        let folder = tempfile::tempdir().unwrap();
        let (outside, image) = (folder.path().join("outside"), folder.path().join("image"));
        std::fs::create_dir(&image).unwrap();
        std::fs::write(&outside, "the host's").unwrap();
        std::fs::write(image.join("list"), "its own").unwrap();
        std::fs::write(image.join("long"), "x".repeat(65 << 10)).unwrap();
        for (name, target) in
            [("in", Path::new("/list")), ("up", "../outside".as_ref()), ("out", &outside)]
        {
            symlink(target, image.join(name)).unwrap();
        }
        fs::mknodat(CWD, image.join("pipe"), FileType::Fifo, Mode::from(0o600), 0).unwrap();
        let root = Root::open(&image).unwrap();
        assert_eq!(
            ["/in", "/up", "/out"].map(|path| root.read(path).unwrap()),
            ["its own", "", ""]
        );
        for (path, cause) in [("/pipe", "not a plain file"), ("/long", "longer than")] {
            assert!(format!("{:#}", root.read(path).unwrap_err()).contains(cause), "{path}");
        }
    }
}
