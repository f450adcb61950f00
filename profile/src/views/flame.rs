//! Two flame graphs in one SVG, for the peak and the end, on one scale and with no script.

use std::fmt::Write;

use super::{mebibytes, paths};
use crate::books::Measure;
use crate::report::{Moment, Report, sum};

/// Lengths are in pixels, but positions along a row in hundredths of one.
const WIDTH: u64 = 1200;
const MARGIN: u64 = 10;
const ROW: u64 = 17;
const LETTER: u64 = 725;
const NARROWEST: u64 = 20;

struct Canvas {
    body: String,
    /// The bytes that fill a row.
    scale: u64,
    height: u64,
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn pixels(hundredths: u64) -> String {
    format!("{}.{:02}", hundredths / 100, hundredths % 100)
}

impl Canvas {
    fn line(&mut self, style: &str, text: &str) {
        self.height += ROW + 8;
        let (y, text) = (self.height - 6, escape(text));
        let _ = writeln!(self.body, r#"<text x="{MARGIN}" y="{y}" {style}>{text}</text>"#);
    }

    fn length(&self, bytes: u64) -> u64 {
        let length = u128::from(bytes) * u128::from(WIDTH - 2 * MARGIN) * 100;
        u64::try_from(length / u128::from(self.scale.max(1))).unwrap_or(0)
    }

    /// Draws sorted paths that agree above `depth`, from `before` bytes along. Callees hang below.
    fn frames(&mut self, paths: &[(Vec<&str>, u64)], depth: usize, mut before: u64, y: u64) {
        for group in paths.chunk_by(|one, other| one.0.get(depth) == other.0.get(depth)) {
            let (path, bytes) = (&group[0].0, sum(group.iter().map(|(_, bytes)| *bytes)));
            if let Some(name) = path.get(depth).filter(|_| self.length(bytes) >= NARROWEST) {
                self.frame(name, path[0] == "gpu", before..before.saturating_add(bytes), y);
                self.frames(group, depth + 1, before, y + ROW);
            }
            before = before.saturating_add(bytes);
        }
    }

    fn frame(&mut self, name: &str, is_gpu: bool, bytes: std::ops::Range<u64>, y: u64) {
        let (x, size) = (MARGIN * 100 + self.length(bytes.start), bytes.end - bytes.start);
        let shade = name.bytes().fold(0, |hash, byte| (hash * 31 + u32::from(byte)) % 997);
        let (hue, light) = (if is_gpu { 95 } else { 10 } + shade % 40, 62 + shade % 15);
        let room = usize::try_from(self.length(size).saturating_sub(600) / LETTER).unwrap_or(0);
        let label: String = match name.chars().count() {
            letters if letters <= room => name.into(),
            _ if room < 3 => String::new(),
            _ => name.chars().take(room - 1).chain(['…']).collect(),
        };
        let _ = writeln!(
            self.body,
            r#"<g><title>{} ({})</title><rect x="{}" y="{y}" width="{}" height="{}" fill="hsl({hue},75%,{light}%)"/><text x="{}" y="{}">{}</text></g>"#,
            escape(name),
            escape(&mebibytes(size)),
            pixels(x),
            pixels(self.length(size)),
            ROW - 1,
            pixels(x + 300),
            y + 12,
            escape(&label),
        );
        self.height = self.height.max(y + ROW);
    }
}

pub fn draw(report: &Report, host: Measure) -> String {
    let totals = |moment| [host, Measure::Gpu].map(|measure| report.total(measure, moment));
    let scale = Moment::ALL.map(totals).map(sum).into_iter().max().unwrap_or(0);
    let mut canvas = Canvas { body: String::new(), scale, height: 0 };
    let kind = if host == Measure::Mapped { "mapped" } else { "resident" };
    for moment in Moment::ALL {
        let ([host_total, gpu_total], name) = (totals(moment).map(mebibytes), moment.name());
        let title = format!("At the {name}: {host_total} {kind} on the host, {gpu_total} on GPUs");
        canvas.line(r#"font-size="15" font-weight="bold""#, &title);
        let paths: Vec<_> = paths(report, host, moment).into_iter().collect();
        canvas.frames(&paths, 0, 0, canvas.height);
        canvas.height += ROW;
    }
    report.warnings.iter().for_each(|warning| canvas.line(r#"fill="darkred""#, warning));
    let Canvas { body, height, .. } = canvas;
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="monospace" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"#
    )
}
