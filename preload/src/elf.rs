//! Finds symbols in the loaded objects without the loader's help.
//!
//! `dlsym` is ours, `dlvsym` does not load on musl or on glibc 2.17 without libdl, and either would
//! clear an error that the program has not yet fetched with `dlerror`.

use core::ffi::{CStr, c_char, c_int, c_void};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

use crate::forks;

const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_SONAME: u64 = 14;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_VERSYM: u64 = 0x6fff_fff0;

/// A loaded object, valid while the loader's list is held.
pub struct Object<'a>(&'a dl_phdr_info);

/// Shows `visit` each object in load order, until it answers.
pub fn search(visit: &mut dyn FnMut(&Object<'_>) -> Option<usize>) -> Option<usize> {
    type State<'a> = (&'a mut dyn FnMut(&Object<'_>) -> Option<usize>, Option<usize>);
    unsafe extern "C" fn step(info: *mut dl_phdr_info, _: usize, state: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the state that it was given below.
        let (info, (visit, answer)) = unsafe { (&*info, &mut *state.cast::<State<'_>>()) };
        *answer = visit(&Object(info));
        answer.is_some().into()
    }
    let mut state: State<'_> = (visit, None);
    // SAFETY: `step` expects this state, which outlives the call.
    forks::held_off(|| _ = unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut state).cast()) });
    state.1
}

/// The first definition of `name` in the objects loaded after the one that holds `address`.
pub fn definition_after(address: usize, name: &CStr) -> Option<usize> {
    let mut passed = false;
    search(&mut |object| {
        let found = if passed { object.symbol(name) } else { None };
        passed |= object.holds(address);
        found
    })
}

/// The definition of `name` that this library hides.
pub fn next_definition(name: &CStr) -> Option<usize> {
    definition_after(own_address(), name)
}

/// Whether the object that holds `address` was loaded before this library.
pub fn comes_before_us(address: usize) -> bool {
    let first =
        search(&mut |object| [own_address(), address].into_iter().find(|at| object.holds(*at)));
    first == Some(address)
}

fn own_address() -> usize {
    own_address as *const () as usize
}

impl Object<'_> {
    fn segments(&self) -> &[Elf64_Phdr] {
        // SAFETY: the loader gives the program headers with their count.
        unsafe { core::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) }
    }

    pub fn holds(&self, address: usize) -> bool {
        let offset = (address as u64).wrapping_sub(self.0.dlpi_addr);
        let mut loaded = self.segments().iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        loaded.any(|segment| offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz)
    }

    /// The path by which it was loaded; empty for the program itself.
    pub fn path(&self) -> &CStr {
        // SAFETY: where there is a name, it is terminated.
        if self.0.dlpi_name.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0.dlpi_name) } }
    }

    /// Whether its `SONAME`, or its file name if it has none, starts with `prefix`.
    pub fn is_called(&self, prefix: &[u8]) -> bool {
        let name = match (self.value(DT_SONAME), self.table::<c_char>(DT_STRTAB)) {
            // SAFETY: `DT_SONAME` is an offset into the string table.
            (Some(offset), Some(strings)) => unsafe { text(strings, offset) },
            _ => self.path(),
        };
        name.to_bytes().rsplit(|c| *c == b'/').next().is_some_and(|name| name.starts_with(prefix))
    }

    fn value(&self, tag: u64) -> Option<u64> {
        let dynamic = self.segments().iter().find(|segment| segment.p_type == libc::PT_DYNAMIC)?;
        let start = self.0.dlpi_addr.wrapping_add(dynamic.p_vaddr) as *const [u64; 2];
        // SAFETY: the dynamic section is mapped, and ends with a zero tag.
        let entries = (0..usize::MAX).map(|index| unsafe { start.add(index).read() });
        entries
            .take_while(|[found, _]| *found != 0)
            .find(|[found, _]| *found == tag)
            .map(|[_, value]| value)
    }

    fn table<T>(&self, tag: u64) -> Option<*const T> {
        // glibc relocates these entries in place; musl and the vDSO do not.
        let (value, base) = (self.value(tag)?, self.0.dlpi_addr);
        Some(if value < base { base.wrapping_add(value) } else { value } as *const T)
    }

    /// The address of a function that it exports, at its default version.
    pub fn symbol(&self, name: &CStr) -> Option<usize> {
        const STT_FUNC: u8 = 2;
        const HIDDEN_VERSION: u16 = 0x8000;
        let (symbols, strings) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table(DT_STRTAB)?);
        let check = |index: usize| {
            // SAFETY: the index comes from this object's hash table.
            let (symbol, found, version) = unsafe {
                let symbol = symbols.add(index).read();
                let version = self.table::<u16>(DT_VERSYM).map_or(0, |all| all.add(index).read());
                (symbol, text(strings, symbol.st_name.into()), version)
            };
            let usable = symbol.st_shndx != 0 && symbol.st_info & 0xf == STT_FUNC;
            (usable && version & HIDDEN_VERSION == 0 && found == name)
                .then(|| usize::try_from(self.0.dlpi_addr.wrapping_add(symbol.st_value)).ok())?
        };
        let gnu = self.table::<u32>(DT_GNU_HASH);
        let words = gnu.or_else(|| self.table(DT_HASH))?;
        // SAFETY: every index below is derived from the table as the loader derives it.
        let word = |index: usize| unsafe { words.add(index).read() } as usize;
        if gnu.is_none() {
            // The old hash table's second word is the number of symbols.
            return (1..word(1)).find_map(check);
        }
        let bytes = name.to_bytes().iter();
        let hash =
            bytes.fold(5381_u32, |h, c| h.wrapping_mul(33).wrapping_add((*c).into())) as usize;
        let (bucket_count, first_hashed, buckets) = (word(0), word(1), 4 + 2 * word(2));
        let mut index = word(buckets + hash.checked_rem(bucket_count)?);
        while index >= first_hashed.max(1) {
            let link = word(buckets + bucket_count + index - first_hashed);
            if let Some(address) = (link | 1 == hash | 1).then(|| check(index)).flatten() {
                return Some(address);
            }
            index = if link & 1 == 0 { index + 1 } else { 0 };
        }
        None
    }
}

/// # Safety
/// `offset` must lie in the string table `strings`.
unsafe fn text<'a>(strings: *const c_char, offset: u64) -> &'a CStr {
    // SAFETY: the caller's promise; the table's strings are terminated.
    unsafe { CStr::from_ptr(strings.add(usize::try_from(offset).unwrap_or(0))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_the_loader_finds() {
        for name in [c"dlsym", c"getpid", c"realpath"] {
            // SAFETY: the name is terminated.
            let expected = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
            assert_eq!(next_definition(name), Some(expected.addr()), "{name:?}");
        }
        assert_eq!(next_definition(c"no_such_function"), None);
    }
}
