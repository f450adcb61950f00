//! The list for the terminal: who holds the most of each measure.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

use super::mebibytes;
use crate::books::Measure;
use crate::report::{Moment, Report, Row, sum};

const LINES: usize = 10;
/// A function and its two callers.
const DEPTH: usize = 3;
const LONGEST_NAME: usize = 60;

/// The innermost functions that are the program's own, since `malloc` and `memset` tell nobody much.
fn site(row: &Row) -> String {
    let all = row.functions();
    let is_all_runtime = all.iter().all(|function| function.is_runtime);
    let own = all.iter().rev().filter(|function| is_all_runtime || !function.is_runtime);
    let names = own.take(DEPTH).enumerate().map(|(depth, function)| {
        let mut name: String = function.name.chars().take(LONGEST_NAME).collect();
        if name.len() < function.name.len() {
            name.push('…');
        }
        match &function.place {
            Some((file, line)) if depth == 0 => format!("{name} ({file}:{line})"),
            _ => name,
        }
    });
    let mut names: Vec<_> = names.collect();
    if row.is_cut && names.len() < DEPTH {
        names.push(row.path[1].name.clone());
    }
    format!("{}: {}", row.path[0].name, names.join(" < "))
}

pub fn top_list(report: &Report) -> String {
    let mut text = String::new();
    for measure in Measure::ALL {
        let title = match measure {
            Measure::Resident if report.has_samples => {
                "Resident host memory, by who first wrote to it (sampled in bursts)"
            }
            Measure::Resident => "Resident host memory, by who first wrote to it",
            Measure::Mapped => "Mapped host memory, touched or not, by who asked for it",
            Measure::Gpu => "GPU memory, by who allocated it",
        };
        let totals = Moment::ALL.map(|moment| report.total(measure, moment));
        if totals == [0, 0] {
            let _ = writeln!(text, "{title}: no growth seen\n");
            continue;
        }
        let _ = writeln!(text, "{title}\n{:>13}{:>13}", "PEAK", "END");
        for (site, bytes) in [("in all".into(), totals)].into_iter().chain(largest(report, measure))
        {
            let [peak, end] = bytes.map(mebibytes);
            let _ = writeln!(text, "{peak:>13}{end:>13}  {site}");
        }
        text.push('\n');
    }
    text
}

/// The largest sites at the end, and those at the peak, so that neither list crowds the other out.
fn largest(report: &Report, measure: Measure) -> Vec<(String, [u64; 2])> {
    let mut sites = BTreeMap::<_, [u64; 2]>::new();
    for row in report.rows.iter().filter(|row| row.bytes[measure as usize] != [0, 0]) {
        let bytes = sites.entry(site(row)).or_default();
        *bytes = Moment::ALL.map(|it| sum([bytes[it as usize], row.at(measure, it)]));
    }
    let mut others: Vec<_> = sites.into_iter().collect();
    others.sort_by_key(|(_, [_, end])| Reverse(*end));
    let mut listed: Vec<_> = others.drain(..others.len().min(LINES / 2)).collect();
    others.sort_by_key(|(_, [peak, end])| Reverse(*peak.max(end)));
    listed.extend(others.drain(..others.len().min(LINES / 2)));
    listed.sort_by_key(|(_, [peak, end])| Reverse(*peak.max(end)));
    if !others.is_empty() {
        let rest = [0, 1].map(|moment| sum(others.iter().map(|(_, bytes)| bytes[moment])));
        listed.push((format!("{} others", others.len()), rest));
    }
    listed
}
