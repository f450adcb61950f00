//! The document as `memwarden status` prints it.

use super::document::{Document, Mode, Other, Tenant};
use super::text::{self, printable};

fn figure(bytes: Option<u64>) -> String {
    bytes.map_or("?".into(), text::bytes)
}

fn limit(bytes: Option<u64>) -> String {
    bytes.map_or("none".into(), text::bytes)
}

/// Columns as wide as their widest cell.
pub fn columns<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> String {
    let heading = heading.map(String::from);
    let all = || std::iter::once(&heading).chain(rows);
    let widths: [usize; N] =
        std::array::from_fn(|i| all().map(|row| row[i].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    all().map(line).collect()
}

pub fn render(document: &Document) -> String {
    let (mut budgets, mut processes) = (Vec::new(), Vec::new());
    for tenant in &document.tenants {
        let name = printable(&tenant.name);
        let state = match (tenant.frozen, tenant.mode) {
            (true, _) => " (frozen)",
            (false, Mode::Audit) => " (audit)",
            (false, Mode::Enforce) => "",
        };
        budgets.extend(tenant.gpus.iter().map(|gpu| {
            [
                format!("{name}{state}"),
                gpu.index.to_string(),
                figure(gpu.used_bytes),
                limit(gpu.limit_bytes),
                text::bytes(gpu.peak_bytes),
                text::bytes(gpu.reported_bytes),
                figure(gpu.observed_bytes),
                figure(gpu.driver_bytes),
                gpu.refusals.to_string(),
                gpu.breaches.to_string(),
            ]
        }));
        processes.extend(tenant.processes.iter().map(|process| {
            let command = printable(process.command.as_deref().unwrap_or("?"));
            let preloaded = if process.preloaded { "yes" } else { "no" };
            [
                name.clone(),
                process.pid.to_string(),
                command,
                preloaded.into(),
                text::bytes(process.used_bytes),
            ]
        }));
    }

    let mut lines = vec![format!("gate: {}\n", document.gate)];
    if document.mode == Mode::Audit {
        lines.push("mode: audit\n".into());
    }
    lines.extend(document.tenants.iter().flat_map(findings));
    lines.extend(document.notes.iter().map(|note| format!("note: {}\n", printable(note))));
    let gaps = document.gaps.iter().flatten().filter(|(_, count)| **count > 0);
    lines.extend(gaps.map(|(cause, count)| {
        format!("note: eBPF has missed {count} calls ({cause}); NVML makes them good\n")
    }));
    let heading = [
        "TENANT", "GPU", "USED", "LIMIT", "PEAK", "REPORTED", "OBSERVED", "DRIVER", "REFUSALS",
        "BREACHES",
    ];
    lines.push(if document.tenants.is_empty() {
        "\nno tenants\n".into()
    } else {
        format!("\n{}", columns(heading, &budgets))
    });
    let hosts: Vec<_> = document.tenants.iter().filter_map(host_row).collect();
    let others: Vec<_> = document.others.iter().map(other_row).collect();
    lines.extend([
        section(["TENANT", "HOST", "HOST LIMIT", "HOST PEAK", "PINNED", "PINNED LIMIT"], &hosts),
        section(["TENANT", "PID", "COMMAND", "PRELOADED", "USED"], &processes),
        section(["IN NO TENANT", "PID", "COMMAND", "GPU", "USED"], &others),
    ]);
    lines.concat()
}

fn section<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> String {
    if rows.is_empty() { String::new() } else { format!("\n{}", columns(heading, rows)) }
}

/// What enforcement would change for an audited tenant, and what memwarden never enforces.
fn findings(tenant: &Tenant) -> impl Iterator<Item = String> {
    let passed = tenant.gpus.iter().filter(|gpu| gpu.would_refuse > 0).map(|gpu| {
        let (peak, limit) = (text::bytes(gpu.peak_bytes), limit(gpu.limit_bytes));
        format!("would be refused on GPU {}: its peak is {peak}, and its limit {limit}", gpu.index)
    });
    let compute = "asks for a compute limit, which memwarden does not enforce";
    let all = passed.chain(tenant.wants_compute_limit.then(|| compute.into()));
    all.map(|finding| format!("note: tenant {:?} {finding}\n", tenant.name))
}

fn host_row(tenant: &Tenant) -> Option<[String; 6]> {
    let is_pinning = tenant.pinned_bytes.is_some_and(|bytes| bytes > 0);
    (is_pinning || tenant.host_bytes.or(tenant.pinned_limit_bytes).is_some()).then(|| {
        [
            printable(&tenant.name),
            figure(tenant.host_bytes),
            limit(tenant.host_limit_bytes),
            figure(tenant.host_peak_bytes),
            figure(tenant.pinned_bytes),
            limit(tenant.pinned_limit_bytes),
        ]
    })
}

fn other_row(other: &Other) -> [String; 5] {
    let name = |text: &Option<String>| printable(text.as_deref().unwrap_or("?"));
    [
        name(&other.cgroup),
        other.pid.to_string(),
        name(&other.command),
        other.gpu.to_string(),
        figure(other.used_bytes),
    ]
}
