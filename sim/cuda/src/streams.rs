//! Streams and events. Work is done at once, or recorded if its stream is being captured.

use std::collections::HashMap;

use crate::{
    Cuda,
    data::End,
    error::{Error, Result},
};

const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;

/// `CUstream`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stream(u64);

/// Something that a stream or a graph does.
#[derive(Clone, Copy)]
pub enum Work {
    Nothing,
    Kernel,
    Copy {
        to: End,
        from: End,
        bytes: u64,
    },
    Fill {
        address: u64,
        bytes: u64,
        pattern: u32,
    },
    /// Puts memory behind the address of a graph's allocation node.
    Allocate {
        address: u64,
    },
    Free {
        address: u64,
    },
    /// A graph that has been moved into another. Its nodes take this one's place.
    Child {
        graph: u64,
    },
}

#[derive(Default)]
pub struct Streams {
    /// Each created stream's context and flags.
    created: HashMap<u64, (u64, u32)>,
    /// For each stream that is being captured, the graph and the stream that began it.
    captures: HashMap<u64, (u64, u64)>,
    /// Each event, with the capture that it was last recorded in.
    events: HashMap<u64, Option<(u64, u64)>>,
}

impl Stream {
    pub const DEFAULT: Self = Self(LEGACY);

    /// Settles what the null stream means, which depends on the entry point.
    pub fn or_default(self, per_thread: bool) -> Self {
        match self.0 {
            0 if per_thread => Self(PER_THREAD),
            0 => Self(LEGACY),
            _ => self,
        }
    }

    /// Tells each thread's own default stream from the others'.
    fn key(self) -> u64 {
        // SAFETY: it takes nothing and cannot fail.
        if self.0 == PER_THREAD { unsafe { libc::pthread_self() } } else { self.0 }
    }
}

impl Work {
    /// A memset of `count` elements, each the bytes of `value`.
    pub fn fill<const N: usize>(address: u64, value: [u8; N], count: u64) -> Result<Self> {
        let bytes = count.checked_mul(N as u64).filter(|_| address.is_multiple_of(N as u64));
        let pattern = u32::from_le_bytes(std::array::from_fn(|at| value[at % N]));
        Ok(Self::Fill { address, bytes: bytes.ok_or(Error::InvalidValue)?, pattern })
    }
}

impl Streams {
    pub fn forget_context(&mut self, context: u64) {
        for (stream, _) in self.created.extract_if(|_, stream| stream.0 == context) {
            self.captures.remove(&stream);
        }
    }
}

impl Cuda {
    pub fn create_stream(&mut self, flags: u32) -> Result<u64> {
        let (context, _) = self.current()?;
        Error::InvalidValue.unless(flags <= 1)?;
        let handle = self.new_handle();
        self.streams.created.insert(handle, (context, flags));
        Ok(handle)
    }

    pub fn destroy_stream(&mut self, stream: Stream) -> Result {
        self.streams.captures.remove(&stream.0);
        self.streams.created.remove(&stream.0).map(drop).ok_or(Error::InvalidHandle)
    }

    /// A stream's context and device. The default streams are the current context's.
    pub fn stream_owner(&mut self, stream: Stream) -> Result<(u64, usize)> {
        if stream.0 <= PER_THREAD {
            return self.current();
        }
        let (context, _) = *self.streams.created.get(&stream.0).ok_or(Error::InvalidHandle)?;
        Ok((context, self.context(context)?.device))
    }

    pub fn stream_flags(&mut self, stream: Stream) -> Result<u32> {
        self.stream_owner(stream)?;
        Ok(self.streams.created.get(&stream.0).map_or(0, |stream| stream.1))
    }

    /// The graph that a stream is being captured into.
    pub fn capture(&mut self, stream: Stream) -> Result<Option<u64>> {
        self.stream_owner(stream)?;
        Ok(self.streams.captures.get(&stream.key()).map(|capture| capture.0))
    }

    pub fn not_capturing(&mut self, stream: Stream) -> Result {
        Error::CaptureUnsupported.unless(self.capture(stream)?.is_none())
    }

    pub fn begin_capture(&mut self, stream: Stream, mode: u32) -> Result {
        Error::IllegalState.unless(self.capture(stream)?.is_none())?;
        Error::CaptureUnsupported.unless(stream.0 != LEGACY)?;
        Error::InvalidValue.unless(mode <= 2)?;
        let graph = self.create_graph(0)?;
        self.streams.captures.insert(stream.key(), (graph, stream.key()));
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Stream) -> Result<u64> {
        let capture = (self.capture(stream)?.ok_or(Error::IllegalState)?, stream.key());
        Error::IllegalState.unless(self.streams.captures[&stream.key()] == capture)?;
        self.streams.captures.retain(|_, other| *other != capture);
        for recorded in self.streams.events.values_mut() {
            recorded.take_if(|other| *other == capture);
        }
        Ok(capture.0)
    }

    pub fn submit(&mut self, stream: Stream, work: Work) -> Result {
        match self.capture(stream)? {
            Some(graph) => self.add_node(graph, &[], work).map(drop),
            None => self.perform(work),
        }
    }

    pub fn perform(&mut self, work: Work) -> Result {
        match work {
            Work::Nothing | Work::Kernel | Work::Child { .. } => Ok(()),
            Work::Copy { to, from, bytes } => self.copy(to, from, bytes),
            Work::Fill { address, bytes, pattern } => self.fill(address, bytes, pattern),
            Work::Allocate { address } => self.back_pooled(address),
            Work::Free { address } => self.free(address),
        }
    }

    /// Nothing is ever pending, but this is when pools give back what they may not keep.
    pub fn synchronize(&mut self, stream: Stream) -> Result {
        self.not_capturing(stream)?;
        self.apply_thresholds()
    }

    pub fn create_event(&mut self) -> Result<u64> {
        self.current()?;
        let handle = self.new_handle();
        self.streams.events.insert(handle, None);
        Ok(handle)
    }

    pub fn event(&mut self, event: u64) -> Result<&mut Option<(u64, u64)>> {
        self.streams.events.get_mut(&event).ok_or(Error::InvalidHandle)
    }

    pub fn record_event(&mut self, event: u64, stream: Stream) -> Result {
        self.stream_owner(stream)?;
        *self.event(event)? = self.streams.captures.get(&stream.key()).copied();
        Ok(())
    }

    /// A stream that waits for a captured event joins that capture.
    pub fn wait_for_event(&mut self, stream: Stream, event: u64) -> Result {
        self.stream_owner(stream)?;
        if let Some(capture) = *self.event(event)? {
            Error::CaptureUnsupported.unless(stream.0 != LEGACY)?;
            self.streams.captures.entry(stream.key()).or_insert(capture);
        }
        Ok(())
    }

    pub fn destroy_event(&mut self, event: u64) -> Result {
        self.streams.events.remove(&event).map(drop).ok_or(Error::InvalidHandle)
    }
}
