//! Opens the driver's nodes and sends ioctls: as system calls, or over the socket if there are no
//! nodes.

use std::{
    fs::File,
    os::fd::{AsRawFd, OwnedFd, RawFd},
};

use memwarden_sim_wire::{Link, Node, Request, Span, Wire};

use crate::error::{Error, Result};

pub struct Port {
    pub link: Link,
    pub has_nodes: bool,
}

/// What an ioctl's struct refers to.
#[derive(Default)]
pub struct Nested<'a> {
    /// The buffer that a pointer in the struct points to.
    pub params: &'a mut [u8],
    /// A descriptor that the struct or that buffer names.
    pub fd: Option<RawFd>,
}

/// The address of a buffer, for a struct that the driver will follow.
pub fn address_of(buffer: &mut [u8]) -> u64 {
    if buffer.is_empty() { 0 } else { buffer.as_mut_ptr().expose_provenance() as u64 }
}

impl Port {
    pub fn open(&self, node: Node) -> Result<OwnedFd> {
        let opened = if self.has_nodes {
            File::options()
                .read(true)
                .write(true)
                .open(format!("/dev/{}", node.name()))
                .map(OwnedFd::from)
        } else {
            self.link.open(node)
        };
        opened.map_err(|_| Error::OperatingSystem)
    }

    /// Any failure of the call itself is [`Error::OperatingSystem`], whatever the errno.
    pub fn ioctl(&self, file: &OwnedFd, request: u32, data: &mut [u8], nested: Nested) -> Result {
        let Nested { params, fd } = nested;
        let (argument, params_address) = (address_of(data), address_of(params));
        if self.has_nodes {
            // SAFETY: `data` has the size that the request implies, and points only to `params`.
            let result = unsafe { libc::ioctl(file.as_raw_fd(), request.into(), argument) };
            return Error::OperatingSystem.unless(result == 0);
        }
        let descriptor = fd.and_then(|fd| Some((fd.cast_unsigned(), Link::file_id(fd).ok()?)));
        let request = Request::Ioctl {
            file: Link::file_id(file.as_raw_fd()).map_err(|_| Error::OperatingSystem)?,
            request,
            argument,
            memory: vec![
                Span { address: argument, bytes: data.to_vec() },
                Span { address: params_address, bytes: params.to_vec() },
            ],
            descriptors: descriptor.into_iter().collect(),
        };
        let Ok(Ok::<Vec<Span>, i32>(memory)) = self.link.call(&request) else {
            return Err(Error::OperatingSystem);
        };
        for (buffer, span) in [data, params].into_iter().zip(memory) {
            buffer.copy_from_slice(&span.bytes);
        }
        Ok(())
    }

    /// Asks what a real GPU would be asked through its channels.
    pub fn ask<T: Wire>(&self, request: &Request) -> Result<T> {
        let answer: std::result::Result<T, u32> =
            self.link.call(request).map_err(|_| Error::OperatingSystem)?;
        answer.map_err(|status| Error::check_status(status).err().unwrap_or(Error::Unknown))
    }
}
