//! Bars and histories, as text. In both, a little is never drawn as nothing.

use ratatui::style::{Color, Stylize};
use ratatui::text::Line;

use super::History;

/// How many of `parts` the bytes fill, rounded down. It may be more than all.
pub fn share(bytes: u64, whole: u64, parts: usize) -> usize {
    let filled = u128::from(bytes) * parts as u128 / u128::from(whole.max(1));
    usize::try_from(filled).unwrap_or(usize::MAX)
}

fn visible_share(bytes: u64, whole: u64, parts: usize) -> usize {
    share(bytes, whole, parts).max((bytes > 0).into()).min(parts)
}

/// A bar and its percentage, in `width` cells.
pub fn bar(bytes: Option<u64>, whole: Option<u64>, width: u16) -> Line<'static> {
    let Some((bytes, whole)) = bytes.zip(whole) else { return Line::default() };
    let cells = usize::from(width.saturating_sub(5));
    let (filled, percent) = (visible_share(bytes, whole, cells), share(bytes, whole, 100));
    let colour = match percent {
        ..80 => Color::Green,
        80..95 => Color::Yellow,
        95.. => Color::Red,
    };
    Line::from(vec![
        "━".repeat(filled).fg(colour),
        "─".repeat(cells - filled).dark_gray(),
        format!("{:>4}%", percent.min(999)).into(),
    ])
}

/// The last `width` readings against `whole`, or else against their own highest. Unknown is a gap.
pub fn history(history: &History, whole: Option<u64>, width: u16) -> Line<'static> {
    const LEVELS: [char; 9] = ['_', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let recent = history.range(history.len().saturating_sub(width.into())..);
    let whole = whole.or(recent.clone().flatten().max().copied()).unwrap_or_default();
    let level = |bytes: &Option<u64>| bytes.map_or(' ', |n| LEVELS[visible_share(n, whole, 8)]);
    Line::from(recent.map(level).collect::<String>().cyan()).right_aligned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_full_only_at_the_limit_and_never_longer() {
        let drawn = |bytes, whole| bar(bytes, whole, 9).to_string();
        assert_eq!(drawn(Some(0), Some(100)), "────   0%");
        assert_eq!(drawn(Some(1), Some(100)), "━───   1%");
        assert_eq!(drawn(Some(99), Some(100)), "━━━─  99%");
        assert_eq!(drawn(Some(150), Some(100)), "━━━━ 150%");
        assert_eq!(drawn(Some(u64::MAX), Some(0)), "━━━━ 999%");
        assert_eq!([drawn(None, Some(100)), drawn(Some(1), None)], ["", ""]);
        assert_eq!(bar(Some(1), Some(2), 0).to_string(), "  50%");
    }

    #[test]
    fn a_history_tells_unknown_from_zero_and_keeps_the_latest() {
        let readings = History::from([Some(999), Some(0), None, Some(1), Some(40), Some(80)]);
        assert_eq!(history(&readings, Some(160), 5).to_string(), "_ ▁▂▄");
        assert_eq!(history(&readings, None, 5).to_string(), "_ ▁▄█");
    }
}
