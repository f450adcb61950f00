//! Lays the screen out: a heading, then GPUs, tenants and processes, and the monitor's notes.

use std::cmp::Reverse;
use std::time::Duration;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Row, Table, TableState};

use super::{Entry, Key, Order, Top, gauges};
use crate::views::document::Mode;
use crate::views::text::{self, printable};

/// Figures older than this are marked, also while a hung monitor has given no error yet.
const FRESH: Duration = Duration::from_secs(4);
/// The width of a size such as `81918 MiB`.
const SIZE: u16 = 9;

/// The widths that follow the terminal's. A narrow one gives up the history first.
#[derive(Clone, Copy)]
struct Widths {
    name: u16,
    bar: u16,
    history: u16,
}

impl Widths {
    /// What the tenants' other columns and all the gaps take.
    const FIXED: u16 = 3 + 3 * SIZE + 7 + 6 + 8;

    fn of(screen: u16, longest_name: u16) -> Self {
        let room = screen.saturating_sub(Self::FIXED);
        let name = longest_name.min(room * 3 / 5).max(10);
        let room = room.saturating_sub(name);
        let bar = (room / 2).clamp(12, 30).min(room);
        Self { name, bar, history: room - bar }
    }
}

fn right(text: impl std::fmt::Display) -> Line<'static> {
    Line::from(format!("{text}")).right_aligned()
}

fn size(bytes: Option<u64>) -> Line<'static> {
    right(bytes.map_or("?".into(), text::bytes))
}

fn count(count: u64) -> Line<'static> {
    if count > 0 { right(count).red().bold() } else { right(count) }
}

fn name(text: Option<&str>) -> Line<'static> {
    printable(text.unwrap_or("?")).into()
}

/// Keeps the end, where the names of pods differ.
fn shortened(name: Line<'static>, width: u16) -> Line<'static> {
    if name.width() <= width.into() {
        return name;
    }
    let text: Vec<_> = name.to_string().chars().collect();
    let kept = &text[text.len().saturating_sub(usize::from(width) - 1)..];
    Line::from(std::iter::once(&'…').chain(kept).collect::<String>()).style(name.style)
}

fn tenant_name(entry: Entry<'_>) -> Line<'static> {
    let name = printable(&entry.tenant.name);
    match (entry.tenant.frozen, entry.tenant.mode) {
        (true, _) => Line::from(format!("{name} (frozen)")).red(),
        (false, Mode::Audit) => format!("{name} (audit)").into(),
        (false, Mode::Enforce) => name.into(),
    }
}

fn table<const N: usize>(
    columns: [(Line<'static>, u16); N],
    rows: Vec<Row<'static>>,
) -> Table<'static> {
    let widths = columns.each_ref().map(|(_, width)| Length(*width));
    Table::new(rows, widths).header(Row::new(columns.map(|(title, _)| title)).bold().underlined())
}

fn height(rows: usize) -> u16 {
    u16::try_from(rows).unwrap_or(u16::MAX)
}

impl Top {
    pub fn draw(&self, frame: &mut Frame<'_>) {
        let (entries, screen) = (self.entries(), frame.area());
        let longest = entries.iter().map(|entry| tenant_name(*entry).width()).max().unwrap_or(0);
        let widths = Widths::of(screen.width, height(longest.max(22)));
        let notes = self.notes(usize::from(screen.height / 10).min(3));
        let [heading, cards, tenants, processes, foot] = Layout::vertical([
            Length(1),
            Max(height(self.document.cards.len() + 1).min(screen.height / 3)),
            Max(height(entries.len().max(1) + 1).min(screen.height / 2)),
            Fill(1),
            Length(height(notes.lines.len())),
        ])
        .spacing(u16::from(screen.height >= 20))
        .areas(screen);
        frame.render_widget(self.heading(), heading);
        frame.render_widget(self.cards(widths), cards);
        self.draw_tenants(frame, tenants, &entries, widths);
        let selected = entries.get(self.position(&entries)).map(|entry| &entry.tenant.name);
        frame.render_widget(self.processes(selected, widths), processes);
        frame.render_widget(notes, foot);
    }

    fn heading(&self) -> Line<'static> {
        let (document, age) = (&self.document, self.read_at.elapsed());
        if self.trouble.is_some() || age > FRESH {
            let cause = printable(self.trouble.as_deref().unwrap_or("the monitor does not answer"));
            return Line::from(format!("figures from {} s ago: {cause}", age.as_secs()))
                .white()
                .on_red();
        }
        let driver = printable(document.driver_version.as_deref().unwrap_or("not found"));
        let mode = if document.mode == Mode::Audit { "audit" } else { "enforce" };
        let facts = format!("  driver {driver}  gate {}  mode {mode}", document.gate);
        Line::from(vec!["memwarden".bold(), facts.into()])
    }

    fn history(&self, key: &Key, whole: Option<u64>, width: u16) -> Line<'static> {
        self.histories.get(key).map(|past| gauges::history(past, whole, width)).unwrap_or_default()
    }

    fn cards(&self, widths: Widths) -> Table<'static> {
        let rows = self.document.cards.iter().map(|card| {
            Row::new([
                name(card.name.as_deref()),
                right(card.index),
                gauges::bar(card.used_bytes, Some(card.total_bytes), widths.bar),
                size(card.used_bytes),
                size(Some(card.total_bytes)),
                size(card.unowned_bytes),
                Line::default(),
                self.history(&(None, card.index), Some(card.total_bytes), widths.history),
            ])
        });
        let columns = [
            ("CARD".into(), widths.name),
            (right("GPU"), 3),
            ("OF THE CARD".into(), widths.bar),
            (right("USED"), SIZE),
            (right("SIZE"), SIZE),
            (right("NO TENANT"), SIZE),
            (Line::default(), 7 + 1 + 6),
            (right("HISTORY"), widths.history),
        ];
        table(columns, rows.collect())
    }

    fn draw_tenants(
        &self,
        frame: &mut Frame<'_>,
        area: Rect,
        entries: &[Entry<'_>],
        widths: Widths,
    ) {
        let row = |entry: &Entry<'_>| {
            let gpu = entry.gpu;
            Row::new([
                shortened(tenant_name(*entry), widths.name),
                right(gpu.index),
                gauges::bar(gpu.used_bytes, gpu.limit_bytes, widths.bar),
                size(gpu.used_bytes),
                right(gpu.limit_bytes.map_or("none".into(), text::bytes)),
                size(Some(gpu.peak_bytes)),
                count(gpu.refusals),
                count(gpu.breaches),
                self.history(&entry.key(), gpu.limit_bytes, widths.history),
            ])
        };
        let columns = [
            ("TENANT".into(), widths.name),
            (right("GPU"), 3),
            ("OF THE LIMIT".into(), widths.bar),
            (right("USED"), SIZE),
            (right("LIMIT"), SIZE),
            (right("PEAK"), SIZE),
            (right("REFUSED"), 7),
            (right("BREACH"), 6),
            (right("HISTORY"), widths.history),
        ];
        let mut rows: Vec<_> = entries.iter().map(row).collect();
        let mut state = TableState::new();
        if rows.is_empty() {
            rows.push(Row::new(["no tenants"]));
        } else {
            state.select_cell(Some((self.position(entries), 0)));
        }
        let table = table(columns, rows).cell_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(table, area, &mut state);
    }

    /// Those of the selected tenant come first, and then the largest.
    fn processes(&self, selected: Option<&String>, widths: Widths) -> Table<'static> {
        let mut rows = Vec::new();
        for tenant in &self.document.tenants {
            for process in &tenant.processes {
                let cells = [
                    shortened(name(Some(&tenant.name)), widths.name),
                    right(process.pid),
                    size(Some(process.used_bytes)),
                    if process.preloaded { "yes".into() } else { Line::from("no").yellow() },
                    name(process.command.as_deref()),
                ];
                rows.push((selected == Some(&tenant.name), Some(process.used_bytes), cells));
            }
        }
        for other in &self.document.others {
            let cells = [
                Line::from(format!("no tenant, GPU {}", other.gpu)).yellow(),
                right(other.pid),
                size(other.used_bytes),
                Line::default(),
                name(other.command.as_deref()),
            ];
            rows.push((false, other.used_bytes, cells));
        }
        rows.sort_by_key(|(is_selected, bytes, _)| Reverse((*is_selected, *bytes)));
        let rows = rows.into_iter().map(|(is_selected, _, cells)| {
            if is_selected { Row::new(cells).bold() } else { Row::new(cells) }
        });
        let columns = [
            ("PROCESSES OF".into(), widths.name),
            (right("PID"), 7),
            (right("USED"), SIZE),
            ("PRELOAD".into(), 7),
            ("COMMAND".into(), 24),
        ];
        table(columns, rows.collect())
    }

    fn notes(&self, most: usize) -> Text<'static> {
        let notes = &self.document.notes;
        let note = |note: &String| Line::from(format!("note: {}", printable(note))).yellow();
        let order = match self.order {
            Order::Use => "use",
            Order::ShareOfLimit => "share of the limit",
            Order::Name => "name",
        };
        let more = match notes.len().saturating_sub(most) {
            0 => String::new(),
            more => format!("  ({more} more notes in `memwarden status`)"),
        };
        let keys = Line::from(format!("q quit  ↑↓ select  s sort: by {order}{more}")).dark_gray();
        notes.iter().take(most).map(note).chain([keys]).collect()
    }
}
