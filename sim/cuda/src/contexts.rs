//! Contexts: the objects that each one takes, primary contexts, and each thread's stack of them.

use std::cell::RefCell;

use memwarden_sim_wire::abi::{class, saturate};

use crate::{
    Cuda, PAGE,
    blocks::Blocks,
    error::{Error, Result},
    memory::Width,
    round_up,
};

const MAX_DEPTH: usize = 64;
/// The real sizes of a context's system memory and pinned pages are unknown.
const HOST_PAGE: u64 = 4096;

thread_local! {
    /// It needs no destructor, so it still works in other libraries' thread-exit code.
    static STACK: RefCell<([u64; MAX_DEPTH], usize)> = const { RefCell::new(([0; MAX_DEPTH], 0)) };
}

#[repr(align(4096))]
struct Page {
    _bytes: [u8; 4096],
}
static PINNED: Page = Page { _bytes: [0; 4096] };

#[derive(Default)]
pub struct Context {
    pub device: usize,
    pub flags: u32,
    /// For small buffers, by [`Width`].
    pub blocks: [Blocks; 2],
    /// The contexts that have been given access to this one's buffers.
    pub peers: Vec<u64>,
    objects: Vec<Held>,
}

/// An RM object of a context, and the address and size of its mapping if it has one.
struct Held {
    parent: u32,
    handle: u32,
    mapping: Option<(u64, u64)>,
}

/// This thread's current context, or 0.
pub fn top() -> u64 {
    STACK.with_borrow(|(stack, depth)| stack[..*depth].last().copied().unwrap_or(0))
}

fn push(context: u64) -> Result {
    STACK.with_borrow_mut(|(stack, depth)| {
        *stack.get_mut(*depth).ok_or(Error::OutOfMemory)? = context;
        *depth += 1;
        Ok(())
    })
}

pub fn pop() -> Result<u64> {
    STACK.with_borrow_mut(|(stack, depth)| {
        *depth = depth.checked_sub(1).ok_or(Error::InvalidContext)?;
        Ok(stack[*depth])
    })
}

/// Makes a context's objects in the order that the real library does.
struct Builder<'a> {
    cuda: &'a mut Cuda,
    context: &'a mut Context,
    video_left: u64,
}

impl Builder<'_> {
    fn keep(&mut self, parent: u32, handle: Result<u32>) -> Result<u32> {
        self.context.objects.push(Held { parent, handle: handle?, mapping: None });
        handle
    }

    fn object(&mut self, parent: u32, class: u32) -> Result<u32> {
        self.keep(parent, self.cuda.rm.alloc(parent, class, &mut []))
    }

    /// Takes up to `most` bytes of what is left of the context's size.
    fn video(&mut self, most: u64) -> Result {
        let bytes = most.min(self.video_left);
        self.video_left -= bytes;
        let (rm, device) = (self.cuda.rm, self.context.device);
        // The driver would round anything larger than a page up to whole pages.
        for bytes in [bytes - bytes % PAGE, bytes % PAGE].into_iter().filter(|&bytes| bytes > 0) {
            let handle =
                self.keep(rm.gpus[device].device, rm.memory(device, class::VIDEO_MEMORY, bytes))?;
            let span = round_up(bytes, PAGE)?;
            let addresses = self.cuda.addresses(Width::Wide);
            let address = addresses.take(span, PAGE)?;
            rm.map(address, bytes, handle, &[device])
                .inspect_err(|_| addresses.give(address, span))?;
            if let Some(held) = self.context.objects.last_mut() {
                held.mapping = Some((address, span));
            }
        }
        Ok(())
    }

    /// One object for each letter: `v` a page of video memory, `s` system memory, `p` pinned
    /// memory.
    fn memory(&mut self, letters: &str) -> Result {
        let (rm, device) = (self.cuda.rm, self.context.device);
        for letter in letters.chars() {
            let handle = match letter {
                's' => rm.memory(device, class::SYSTEM_MEMORY, HOST_PAGE),
                'p' => rm.pin(device, (&raw const PINNED).addr() as u64, HOST_PAGE),
                _ => {
                    self.video(PAGE)?;
                    continue;
                }
            };
            self.keep(rm.gpus[device].device, handle)?;
        }
        Ok(())
    }

    fn build(&mut self) -> Result {
        let (rm, device) = (self.cuda.rm, self.context.device);
        let (gpu, mut compute) = (&rm.gpus[device], None);
        self.memory("vvvv")?;
        for is_compute in [true, false, false, false] {
            let group = self.object(gpu.device, 0xa06c)?;
            if is_compute {
                self.object(group, 0x9067)?;
                self.memory("vs")?;
            }
            for index in 0..if is_compute { 8 } else { 4 } {
                self.memory(if is_compute && index == 1 { "ss" } else { "s" })?;
                let channel = self.object(group, 0xc46f)?;
                if is_compute {
                    compute = compute.or(Some(self.object(channel, 0xc5c0)?));
                }
                self.object(channel, 0xc5b5)?;
            }
            self.keep(gpu.subdevice, rm.event(device, gpu.subdevice))?;
        }
        self.memory("svspvpvppvsp")?;
        self.object(gpu.device, 0x83de)?;
        self.memory("s")?;
        self.video(13 * PAGE)?;
        self.memory("vv")?;
        for parent in [compute; 4].into_iter().flatten() {
            self.keep(parent, rm.event(device, parent))?;
        }
        self.video(u64::MAX)
    }
}

impl Cuda {
    /// A live context by its handle.
    pub fn context(&mut self, handle: u64) -> Result<&mut Context> {
        let missing = if handle == 0 { Error::InvalidContext } else { Error::ContextIsDestroyed };
        self.contexts.get_mut(&handle).ok_or(missing)
    }

    /// The current context and its device.
    pub fn current(&mut self) -> Result<(u64, usize)> {
        Ok((top(), self.context(top())?.device))
    }

    /// The device of a context, or with 0 of the current one.
    pub fn context_device(&mut self, handle: u64) -> Result<u32> {
        let handle = if handle == 0 { top() } else { handle };
        let primary = self.devices.iter().position(|device| device.primary == handle);
        primary.map_or_else(|| Ok(self.context(handle)?.device), Ok).map(saturate)
    }

    fn is_primary(&self, handle: u64) -> bool {
        self.devices.iter().any(|device| device.primary == handle)
    }

    fn start_context(&mut self, handle: u64, device: usize, flags: u32) -> Result {
        let mut context = Context { device, flags, ..Context::default() };
        let built =
            Builder { video_left: self.rm.context_bytes, cuda: self, context: &mut context }
                .build();
        self.contexts.insert(handle, context);
        built.inspect_err(|_| _ = self.end_context(handle))
    }

    /// Frees a context with its buffers. Pools and VMM memory belong to no context, and stay.
    fn end_context(&mut self, handle: u64) -> Result {
        let Some(context) = self.contexts.remove(&handle) else { return Ok(()) };
        self.arrays.retain(|_, array| array.context != handle);
        self.modules.retain(|_, module| module.context != handle);
        self.streams.forget_context(handle);
        for other in self.contexts.values_mut() {
            other.peers.retain(|&peer| peer != handle);
        }
        let owned = self.regions.iter().filter(|(_, region)| region.context == handle);
        for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.release(address)?;
        }
        for held in context.objects.into_iter().rev() {
            if let Some((address, bytes)) = held.mapping {
                self.rm.unmap(address)?;
                self.addresses(Width::Wide).give(address, bytes);
            }
            self.rm.free(held.parent, held.handle)?;
        }
        Ok(())
    }

    pub fn create_context(&mut self, flags: u32, device: u32) -> Result<u64> {
        Error::InvalidValue.unless(flags <= 0xff)?;
        let handle = self.new_handle();
        self.start_context(handle, self.ordinal(device)?, flags)?;
        push(handle).inspect_err(|_| _ = self.end_context(handle))?;
        Ok(handle)
    }

    pub fn destroy_context(&mut self, handle: u64) -> Result {
        Error::InvalidValue.unless(handle != 0)?;
        Error::InvalidContext
            .unless(self.contexts.contains_key(&handle) && !self.is_primary(handle))?;
        if top() == handle {
            pop()?;
        }
        self.end_context(handle)
    }

    pub fn push_context(&self, handle: u64) -> Result {
        Error::InvalidContext
            .unless(self.contexts.contains_key(&handle) || self.is_primary(handle))?;
        push(handle)
    }

    /// Replaces the top of the stack, or with 0 pops it.
    pub fn set_context(&self, handle: u64) -> Result {
        Error::InvalidContext.unless(
            handle == 0 || self.contexts.contains_key(&handle) || self.is_primary(handle),
        )?;
        _ = pop();
        if handle == 0 { Ok(()) } else { push(handle) }
    }

    pub fn retain_primary(&mut self, device: u32) -> Result<u64> {
        let (handle, flags) =
            self.device(device).map(|device| (device.primary, device.primary_flags))?;
        if !self.contexts.contains_key(&handle) {
            self.start_context(handle, device as usize, flags)?;
        }
        self.device(device)?.primary_retains += 1;
        Ok(handle)
    }

    /// A green context retains the primary one, and is otherwise only another name for it.
    pub fn create_green(&mut self, device: u32) -> Result<u64> {
        self.retain_primary(device)?;
        let handle = self.new_handle();
        self.greens.insert(handle, device);
        Ok(handle)
    }

    pub fn release_primary(&mut self, device: u32) -> Result {
        let retains = &mut self.device(device)?.primary_retains;
        *retains = retains.checked_sub(1).ok_or(Error::InvalidContext)?;
        if *retains == 0 { self.reset_primary(device) } else { Ok(()) }
    }

    /// The retains stay, and the next one starts the context again.
    pub fn reset_primary(&mut self, device: u32) -> Result {
        let handle = self.device(device)?.primary;
        self.end_context(handle)
    }

    /// The primary context's flags, and whether it is active.
    pub fn primary_state(&mut self, device: u32) -> Result<(u32, u32)> {
        let (handle, flags) =
            self.device(device).map(|device| (device.primary, device.primary_flags))?;
        Ok((flags, self.contexts.contains_key(&handle).into()))
    }
}
