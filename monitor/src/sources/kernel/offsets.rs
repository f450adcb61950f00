//! Reads the offsets that the eBPF program needs from the running kernel's BTF.

use anyhow::{Context, Result};
use btf_rs::{Btf, Struct, Type};
use memwarden_protocol::kernel::Offsets;

pub fn read() -> Result<Offsets> {
    let btf = Btf::from_file("/sys/kernel/btf/vmlinux")?;
    let at = |structure: &str, member: &str| {
        let candidates = btf.resolve_types_by_name(structure)?;
        let found = candidates.iter().find_map(|candidate| match candidate {
            Type::Struct(found) => offset(&btf, found, member),
            _ => None,
        });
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

/// Looks into unnamed structs and unions too.
fn offset(btf: &Btf, structure: &Struct, wanted: &str) -> Option<u32> {
    structure.members.iter().find_map(|member| {
        let name = btf.resolve_name(member).unwrap_or_default();
        let inner = match btf.resolve_chained_type(member).ok()? {
            _ if name == wanted => 0,
            Type::Struct(inner) | Type::Union(inner) if name.is_empty() => {
                offset(btf, &inner, wanted)?
            }
            _ => return None,
        };
        Some(member.bit_offset() / 8 + inner)
    })
}
