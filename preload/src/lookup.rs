//! Puts the hooks in the program's way: at link time, in `dlsym`, and in `cuGetProcAddress`.
//!
//! One rule serves all three. The answer is worked out as it would be without this library, and
//! only if it is the driver's own function is our hook given instead. So a hook always sits directly
//! on the driver, below any other interposer, and no lookup can lead round in a circle.
//!
//! The table's names are exported under a hidden version, the first in `exports.map`. glibc binds
//! unversioned references to such a symbol but does not show it to `dlsym`. A program that probes
//! for a function which its driver lacks therefore finds nothing, with the loader's own message.

use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::api::{In, Out};
use crate::call::{Call, Outcome};
use crate::{driver, elf, hooks};

/// Where each export jumps to, once that is settled.
static TARGETS: [AtomicUsize; hooks::COUNT] = [const { AtomicUsize::new(0) }; hooks::COUNT];

static REAL_DLSYM: AtomicUsize = AtomicUsize::new(0);

/// Defines the exported symbol of one row.
#[cfg(feature = "exports")]
macro_rules! export {
    ($name:ident, $row:expr) => {
        core::arch::global_asm!(
            ".text",
            concat!(".globl memwarden_", stringify!($name)),
            concat!(".type memwarden_", stringify!($name), ", @function"),
            concat!("memwarden_", stringify!($name), ":"),
            "endbr64",
            "mov r11b, {row}",
            "jmp {enter}",
            concat!(".symver memwarden_", stringify!($name), ", ", stringify!($name), "@MEMWARDEN"),
            row = const $row,
            enter = sym $crate::lookup::enter,
        );
    };
}
#[cfg(feature = "exports")]
pub(crate) use export;

/// Jumps to the target of row `r11b`, with the arguments and the return address untouched.
#[unsafe(naked)]
pub extern "C" fn enter() {
    core::arch::naked_asm!(
        "movzx r11d, r11b",
        "lea rax, [rip + {targets}]",
        "mov rax, [rax + 8 * r11]",
        "test rax, rax",
        "jz 2f",
        "jmp rax",
        "2:",
        "push rdi", "push rsi", "push rdx", "push rcx", "push r8", "push r9", "push r11",
        "mov rdi, r11",
        "call {target}",
        "pop r11", "pop r9", "pop r8", "pop rcx", "pop rdx", "pop rsi", "pop rdi",
        "jmp rax",
        targets = sym TARGETS,
        target = sym target,
    )
}

extern "C" fn target(row: usize) -> usize {
    let genuine = driver::address(row);
    let other = elf::next_definition(driver::name(row)).filter(|next| Some(*next) != genuine);
    let target = other.unwrap_or(hooks::hook(row));
    if let Some(cell) = TARGETS.get(row).filter(|_| other.is_none()) {
        cell.store(target, Relaxed);
    }
    target
}

/// Asks [`answer`], which either answers or names the real `dlsym`. That is reached by a jump, so
/// that it sees the program's return address and searches from the program's place.
#[unsafe(naked)]
#[cfg_attr(feature = "exports", unsafe(no_mangle))]
extern "C" fn dlsym() {
    core::arch::naked_asm!(
        "endbr64",
        "mov rdx, [rsp]",
        "push rdi", "push rsi", "push rdx",
        "call {answer}",
        "pop rcx", "pop rsi", "pop rdi",
        "test rdx, rdx",
        "jz 2f",
        "jmp rdx",
        "2:",
        "ret",
        answer = sym answer,
    )
}

/// Returned in `rax` and `rdx`.
#[repr(C)]
struct Answer {
    value: usize,
    jump_to: usize,
}

const RTLD_DEFAULT: usize = 0;
const RTLD_NEXT: usize = usize::MAX;

type Dlsym = extern "C" fn(usize, *const c_char) -> usize;

extern "C" fn answer(handle: usize, name: In<u8>, caller: usize) -> Answer {
    let mut real = REAL_DLSYM.load(Relaxed);
    if real == 0 {
        real = elf::next_definition(c"dlsym").unwrap_or(0);
        REAL_DLSYM.store(real, Relaxed);
    }
    // SAFETY: it is `dlsym`, or zero.
    let dlsym = unsafe { core::mem::transmute::<usize, Option<Dlsym>>(real) };
    let hook = || {
        let name = name
            .text()
            .filter(|name| matches!(name.to_bytes(), [b'c', b'u', ..] | [b'n', b'v', ..]))?;
        let (row, dlsym) = ((0..hooks::COUNT).find(|row| driver::name(*row) == name)?, dlsym?);
        if driver::address(row).is_some_and(|genuine| finds(dlsym, handle, name, caller, genuine)) {
            return Some(hooks::hook(row));
        }
        (handle == RTLD_NEXT && would_find_our_export(name, caller))
            .then(|| dlsym(RTLD_NEXT, name.as_ptr()))
    };
    hook().map_or(Answer { value: 0, jump_to: real }, |value| Answer { value, jump_to: 0 })
}

/// Whether the caller's `dlsym` would find `genuine`. If so, the last call made here succeeded, so
/// that `dlerror` has nothing to say.
fn finds(dlsym: Dlsym, handle: usize, name: &CStr, caller: usize, genuine: usize) -> bool {
    let in_scope = |name: &CStr| match dlsym(RTLD_DEFAULT, name.as_ptr()) {
        0 => among_dependencies(dlsym, name, caller),
        found => Some(found),
    };
    match handle {
        RTLD_DEFAULT => in_scope(name) == Some(genuine),
        // musl would keep the error of a failed look for the landmark, and has no driver anyway.
        RTLD_NEXT if !is_glibc() => false,
        // The driver must come next, and be in the caller's sight at all.
        RTLD_NEXT => {
            let (landmark, address) = driver::landmark(name);
            elf::definition_after(caller, name) == Some(genuine) && in_scope(landmark) == address
        }
        _ => dlsym(handle, name.as_ptr()) == genuine,
    }
}

fn is_glibc() -> bool {
    elf::next_definition(c"gnu_get_libc_version").is_some()
}

/// Before 2.36, which also brought `pidfd_getfd`, glibc shows hidden versions to `RTLD_NEXT`. There
/// a search that would end in this library has to start from it instead.
fn would_find_our_export(name: &CStr, caller: usize) -> bool {
    elf::comes_before_us(caller)
        && elf::definition_after(caller, name) == elf::next_definition(name)
        && elf::next_definition(c"pidfd_getfd").is_none()
}

/// What an object that was opened with `RTLD_LOCAL` finds among its own dependencies. Under musl,
/// that is nothing.
fn among_dependencies(dlsym: Dlsym, name: &CStr, caller: usize) -> Option<usize> {
    is_glibc().then_some(())?;
    // The caller is running, so its path outlives this call.
    let path = elf::search(&mut |object| {
        object.holds(caller).then(|| object.path().as_ptr().expose_provenance())
    })?;
    let (open, close) = (elf::next_definition(c"dlopen")?, elf::next_definition(c"dlclose")?);
    // SAFETY: these are the signatures of `dlopen` and `dlclose`.
    let (open, close) = unsafe {
        (
            core::mem::transmute::<usize, extern "C" fn(usize, c_int) -> usize>(open),
            core::mem::transmute::<usize, extern "C" fn(usize) -> c_int>(close),
        )
    };
    let object =
        Some(open(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD)).filter(|object| *object != 0)?;
    let found = dlsym(object, name.as_ptr());
    close(object);
    Some(found)
}

/// `cuGetProcAddress`. The driver answers with the very address of an export, so the swap goes by
/// address and needs no rule about versions or stream flags.
pub fn procedure(call: &Call, name: In<u8>, out: Out<u64>) -> Outcome {
    call.run()?;
    if let (Some(name), Some(found)) = (name.text(), out.get()) {
        let row = (0..hooks::COUNT).find(|row| {
            driver::name(*row).to_bytes().starts_with(name.to_bytes())
                && driver::address(*row).is_some_and(|genuine| genuine as u64 == found)
        });
        row.map(|row| out.set(hooks::hook(row) as u64));
    }
    Ok(())
}

/// `cuInit`.
pub fn initialise(call: &Call) -> Outcome {
    let outcome = call.run();
    driver::remember_addresses(outcome.is_ok());
    outcome
}
