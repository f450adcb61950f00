//! The document as `memwarden status` prints it.

use super::document::Document;
use super::text::{self, printable};

fn figure(bytes: Option<u64>) -> String {
    bytes.map_or("?".into(), text::bytes)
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
        budgets.extend(tenant.gpus.iter().map(|gpu| {
            [
                if tenant.frozen { format!("{name} (frozen)") } else { name.clone() },
                gpu.index.to_string(),
                figure(gpu.used_bytes),
                gpu.limit_bytes.map_or("none".into(), text::bytes),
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
    if !processes.is_empty() {
        lines.push(format!(
            "\n{}",
            columns(["TENANT", "PID", "COMMAND", "PRELOADED", "USED"], &processes)
        ));
    }
    lines.concat()
}
