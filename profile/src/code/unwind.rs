//! Walks a copy of a stack by each file's unwind tables (`.eh_frame`), or else by frame pointers.

use std::fs::File;
use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, Encoding, EndianSlice, Format, LittleEndian,
    Operation, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
};
use memwarden_profile_ebpf::PAGE;
use memwarden_profile_ebpf::register::{self, RBP, RIP, RSP};
use object::read::ReadCache;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSegment};

/// How far past a file's entry point its code may lie. The loader's has no table to say that
/// nothing called it.
const ENTRY_BYTES: u64 = 128;

type Frames<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;

/// A register plus an offset. With no register it counts from the top of the frame.
#[derive(Clone, Copy)]
pub struct Address(Option<usize>, i64);

pub enum Rule {
    /// This is a thread's first function.
    First,
    Called {
        /// The caller's stack pointer, or where that is stored.
        top: Address,
        is_top_stored: bool,
        /// Where the caller's registers are stored, the return address among them.
        saved: Vec<(usize, Address)>,
    },
}

pub struct Tables {
    /// The file offsets of each segment, and its address.
    segments: Vec<(Range<u64>, u64)>,
    entry: u64,
    bases: BaseAddresses,
    frames: Vec<u8>,
    /// `.eh_frame_hdr`, which static programs lack.
    index: Vec<u8>,
}

impl Tables {
    pub fn read(file: &File) -> Option<Self> {
        let cache = ReadCache::new(file);
        let elf = ElfFile64::<object::Endianness, _>::parse(&cache).ok()?;
        let section = |name| {
            let section = elf.section_by_name(name)?;
            Some((section.address(), section.data().ok()?.to_vec()))
        };
        let (frames_at, frames) = section(".eh_frame")?;
        let (index_at, index) = section(".eh_frame_hdr").unwrap_or_default();
        let segments = elf.segments().map(|segment| {
            let (start, length) = segment.file_range();
            (start..start.saturating_add(length), segment.address())
        });
        let bases = BaseAddresses::default().set_eh_frame(frames_at).set_eh_frame_hdr(index_at);
        Some(Self { segments: segments.collect(), entry: elf.entry(), bases, frames, index })
    }

    pub fn rule(&self, offset: u64) -> Option<Rule> {
        let (offsets, start) = self.segments.iter().find(|it| it.0.contains(&offset))?;
        let address = start.wrapping_add(offset - offsets.start);
        let (frames, bases) = (EhFrame::new(&self.frames, LittleEndian), &self.bases);
        let index = EhFrameHdr::new(&self.index, LittleEndian).parse(bases, 8).ok();
        let function = match index.as_ref().and_then(gimli::ParsedEhFrameHdr::table) {
            Some(table) => table.fde_for_address(&frames, bases, address, Frames::cie_from_offset),
            None => frames.fde_for_address(bases, address, Frames::cie_from_offset),
        };
        let Ok(function) = function else {
            return (address.wrapping_sub(self.entry) < ENTRY_BYTES).then_some(Rule::First);
        };
        let mut context = UnwindContext::new();
        let row = function.unwind_info_for_address(&frames, bases, &mut context, address).ok()?;
        if matches!(row.register(gimli::X86_64::RA), None | Some(RegisterRule::Undefined)) {
            return Some(Rule::First);
        }
        let (top, is_top_stored) = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                (Address(Some(register.0.into()), *offset), false)
            }
            CfaRule::Expression(expression) => simple(&frames, *expression)?,
        };
        let saved = row.registers().filter_map(|(register, rule)| match rule {
            RegisterRule::Offset(offset) => Some((register.0.into(), Address(None, *offset))),
            RegisterRule::Expression(it) => Some((register.0.into(), simple(&frames, *it)?.0)),
            _ => None,
        });
        Some(Rule::Called { top, is_top_stored, saved: saved.collect() })
    }
}

/// The expressions of signal frames and realigned stacks: an address, and perhaps a load from it.
fn simple(frames: &Frames<'_>, expression: UnwindExpression<usize>) -> Option<(Address, bool)> {
    let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
    let mut operations = expression.get(frames).ok()?.operations(encoding);
    let Operation::RegisterOffset { register, offset, .. } = operations.next().ok()?? else {
        return None;
    };
    let address = Address(Some(register.0.into()), offset);
    match (operations.next().ok()?, operations.next().ok()?) {
        (None, _) => Some((address, false)),
        (Some(Operation::Deref { .. }), None) => Some((address, true)),
        _ => None,
    }
}

pub enum Step {
    Caller,
    First,
    Lost,
}

pub struct Walker<'a> {
    registers: register::All,
    /// The address of the first byte of `stack`.
    base: u64,
    stack: &'a [u8],
    has_stepped: bool,
}

impl<'a> Walker<'a> {
    pub const fn new(registers: register::All, stack: &'a [u8]) -> Self {
        Self { registers, base: registers[RSP] & !(PAGE - 1), stack, has_stepped: false }
    }

    /// In a caller it is the call itself, since what follows may be another function or line.
    pub fn instruction(&self) -> u64 {
        self.registers[RIP].wrapping_sub(self.has_stepped.into())
    }

    pub fn step(&mut self, rule: Option<&Rule>) -> Step {
        const BY_FRAME_POINTER: [(usize, Address); 2] =
            [(RBP, Address(None, -16)), (RIP, Address(None, -8))];
        let caller = match rule {
            Some(Rule::First) => return Step::First,
            Some(Rule::Called { top, is_top_stored, saved }) => {
                self.caller(*top, *is_top_stored, saved)
            }
            None => self.caller(Address(Some(RBP), 16), false, &BY_FRAME_POINTER),
        };
        let Some(caller) = caller else { return Step::Lost };
        (self.registers, self.has_stepped) = (caller, true);
        Step::Caller
    }

    fn caller(
        &self,
        top: Address,
        is_top_stored: bool,
        saved: &[(usize, Address)],
    ) -> Option<register::All> {
        let resolve = |Address(register, offset), top: u64| {
            let base = register.map_or(Some(&top), |register| self.registers.get(register));
            Some(base?.wrapping_add_signed(offset))
        };
        let top = resolve(top, 0)?;
        let top = if is_top_stored { self.word(top)? } else { top };
        let mut caller = self.registers;
        (caller[RSP], caller[RIP]) = (top, 0);
        for (register, address) in saved.iter().filter(|(register, _)| *register <= RIP) {
            caller[*register] = self.word(resolve(*address, top)?).unwrap_or(0);
        }
        (top > self.registers[RSP] && caller[RIP] != 0).then_some(caller)
    }

    fn word(&self, address: u64) -> Option<u64> {
        let at = usize::try_from(address.checked_sub(self.base)?).ok()?;
        self.stack.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }
}
