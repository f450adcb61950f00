//! Modules and kernels. No code is loaded or run; an image says how much memory it is to take.

use std::{
    collections::HashMap,
    ffi::{CStr, OsStr},
    fs,
    os::unix::ffi::OsStrExt,
};

use crate::{
    Cuda,
    error::{Error, Result},
    memory::Width,
    streams::{Stream, Work},
};

/// An image that starts with this, and then a number, takes that many bytes. Any other takes none.
const SIZE_MARK: &[u8] = b"// module-bytes:";

pub struct Module {
    pub context: u64,
    /// Its buffer; 0 if it has none.
    address: u64,
    functions: HashMap<Vec<u8>, u64>,
}

/// It becomes a module, and takes memory, only when a context first needs it.
pub struct Library {
    image: Vec<u8>,
    /// By context.
    modules: HashMap<u64, u64>,
}

fn declared_bytes(image: &[u8]) -> Result<u64> {
    let Some(rest) = image.strip_prefix(SIZE_MARK) else {
        return Error::InvalidImage.unless(!image.is_empty()).map(|()| 0);
    };
    let line = rest.split(|&byte| byte == b'\n' || byte == 0).next().unwrap_or_default();
    str::from_utf8(line)
        .ok()
        .and_then(|number| number.trim().parse().ok())
        .ok_or(Error::InvalidImage)
}

impl Cuda {
    /// `image` is the image up to its first zero byte, at least.
    pub fn load_module(&mut self, image: Option<&[u8]>) -> Result<u64> {
        let (context, _) = self.current()?;
        let address = match declared_bytes(image.ok_or(Error::InvalidValue)?)? {
            0 => 0,
            bytes => self.allocate(bytes, Width::Wide)?,
        };
        let handle = self.new_handle();
        self.modules.insert(handle, Module { context, address, functions: HashMap::new() });
        Ok(handle)
    }

    pub fn load_module_file(&mut self, path: Option<&CStr>) -> Result<u64> {
        let path = OsStr::from_bytes(path.ok_or(Error::InvalidValue)?.to_bytes());
        self.load_module(Some(&fs::read(path).map_err(|_| Error::FileNotFound)?))
    }

    pub fn unload_module(&mut self, handle: u64) -> Result {
        let module = self.modules.remove(&handle).ok_or(Error::InvalidHandle)?;
        self.free(module.address)
    }

    pub fn load_library(&mut self, image: Option<&[u8]>) -> Result<u64> {
        let (image, handle) = (image.ok_or(Error::InvalidValue)?.to_vec(), self.new_handle());
        declared_bytes(&image)?;
        self.libraries.insert(handle, Library { image, modules: HashMap::new() });
        Ok(handle)
    }

    pub fn library_module(&mut self, handle: u64) -> Result<u64> {
        let (context, _) = self.current()?;
        let library = self.libraries.get(&handle).ok_or(Error::InvalidHandle)?;
        if let Some(module) =
            library.modules.get(&context).filter(|module| self.modules.contains_key(module))
        {
            return Ok(*module);
        }
        let module = self.load_module(Some(&library.image.clone()))?;
        self.libraries
            .entry(handle)
            .and_modify(|library| _ = library.modules.insert(context, module));
        Ok(module)
    }

    pub fn unload_library(&mut self, handle: u64) -> Result {
        let mut modules = self.libraries.remove(&handle).ok_or(Error::InvalidHandle)?.modules;
        modules.retain(|_, module| self.modules.contains_key(module));
        modules.into_values().try_for_each(|module| self.unload_module(module))
    }

    /// Every module has a kernel of every name.
    pub fn function(&mut self, module: u64, name: Option<&CStr>) -> Result<u64> {
        let (name, fresh) =
            (name.ok_or(Error::InvalidValue)?.to_bytes().to_vec(), self.new_handle());
        Ok(*self
            .modules
            .get_mut(&module)
            .ok_or(Error::InvalidHandle)?
            .functions
            .entry(name)
            .or_insert(fresh))
    }

    /// The kernel is not looked at, so a program can launch without loading a module.
    pub fn launch_kernel(&mut self, stream: Stream) -> Result {
        self.submit(stream, Work::Kernel)
    }
}
