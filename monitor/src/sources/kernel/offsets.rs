//! Reads the offsets that the eBPF program needs from the running kernel's BTF.
//!
//! aya does not show a struct's members, and a library that builds every type takes longer than all
//! the rest of a monitor's start. So this only notes where each type's record lies.

use std::collections::HashMap;
use std::ffi::CStr;

use anyhow::{Context, Result};
use memwarden_protocol::kernel::Offsets;
use zerocopy::FromBytes;

const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub fn read() -> Result<Offsets> {
    let bytes = std::fs::read("/sys/kernel/btf/vmlinux")?;
    let btf = Btf::parse(&bytes).context("its format is unknown")?;
    let at = |structure: &str, member: &str| {
        let mut candidates = btf.structs.get(structure.as_bytes()).into_iter().flatten();
        let found = candidates.find_map(|id| btf.offset(*id, member));
        found.with_context(|| format!("struct {structure} has no member {member}"))
    };
    Ok(Offsets {
        task_files: at("task_struct", "files")?,
        task_signal: at("task_struct", "signal")?,
        task_leader: at("task_struct", "group_leader")?,
        task_pid: at("task_struct", "thread_pid")?,
        task_status: at("task_struct", "thread_info")? + at("thread_info", "status")?,
        signal_live: at("signal_struct", "live")?,
        pid_level: at("pid", "level")?,
        pid_numbers: at("pid", "numbers")?,
        namespace_inode: at("pid_namespace", "ns")? + at("ns_common", "inum")?,
        files_table: at("files_struct", "fdt")?,
        table_size: at("fdtable", "max_fds")?,
        table_files: at("fdtable", "fd")?,
        file_inode: at("file", "f_inode")?,
        inode_number: at("inode", "i_ino")?,
        inode_device: at("inode", "i_rdev")?,
        inode_superblock: at("inode", "i_sb")?,
        inode_mode: at("inode", "i_mode")?,
        superblock_device: at("super_block", "s_dev")?,
    })
}

/// The format is in the kernel's `Documentation/bpf/btf.rst`.
struct Btf<'a> {
    /// By id: a record's three words, and what follows them.
    records: Vec<&'a [u32]>,
    names: &'a [u8],
    structs: HashMap<&'a [u8], Vec<usize>>,
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([magic, header, types_at, types_length, names_at, names_length], _) =
            <[u32; 6]>::read_from_prefix(bytes).ok()?;
        let section = |at: u32, length: u32| {
            bytes.get(header as usize + at as usize..)?.get(..length as usize)
        };
        let types = section(types_at, types_length).filter(|_| magic & 0xff_ffff == 0x1_eb9f)?;
        let mut rest = <[u32]>::ref_from_bytes(types).ok()?;
        let names = section(names_at, names_length)?;
        let mut btf = Self { records: vec![&[]], names, structs: HashMap::new() };
        while let [name, info, ..] = *rest {
            let (kind, items) = (info >> 24 & 0x1f, info as usize & 0xff_ffff);
            let words = match kind {
                // An integer, a variable or a declaration's tag; an array.
                1 | 14 | 17 => 1,
                3 => 3,
                // A data section and a 64-bit enum have items as long as members are.
                STRUCT | UNION | 15 | 19 => 3 * items,
                // An enum or a prototype.
                6 | 13 => 2 * items,
                2 | 7..=12 | 16 | 18 => 0,
                // A later kind, whose length is unknown. What came before it may be enough.
                _ => break,
            };
            if kind == STRUCT {
                btf.structs.entry(btf.name(name)?).or_default().push(btf.records.len());
            }
            btf.records.push(rest.split_off(..3 + words)?);
        }
        Some(btf)
    }

    fn name(&self, at: u32) -> Option<&'a [u8]> {
        Some(CStr::from_bytes_until_nul(self.names.get(at as usize..)?).ok()?.to_bytes())
    }

    /// Looks into unnamed structs and unions too.
    fn offset(&self, id: usize, wanted: &str) -> Option<u32> {
        let [_, info, _, members @ ..] = self.records.get(id)? else { return None };
        if !matches!(info >> 24 & 0x1f, STRUCT | UNION) {
            return None;
        }
        members.as_chunks().0.iter().find_map(|[name, member_type, bits]| {
            let inner = match self.name(*name)? {
                b"" => self.offset(*member_type as usize, wanted)?,
                name => (name == wanted.as_bytes()).then_some(0)?,
            };
            Some((bits & 0xff_ffff) / 8 + inner)
        })
    }
}
