//! Figures and names for people to read.

/// A size in the largest binary unit that keeps whole mebibytes apart.
pub fn bytes(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let fits = |(shift, _): &(u32, &str)| {
        bytes >> shift > 0 && (*shift <= 20 || bytes.trailing_zeros() >= shift - 1)
    };
    let Some((shift, unit)) = units.into_iter().find(fits) else { return format!("{bytes} B") };
    match ((u128::from(bytes) * 10) >> shift) % 10 {
        0 => format!("{} {unit}", bytes >> shift),
        tenths => format!("{}.{tenths} {unit}", bytes >> shift),
    }
}

/// Names are users' text, and must not move the cursor or start a line.
pub fn printable(name: &str) -> String {
    name.chars()
        .map(|c| if c.is_control() { c.escape_default().collect() } else { String::from(c) })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_just_under_a_limit_does_not_look_like_the_limit() {
        let sizes = [0, 1536, 1 << 30, 1536 << 20, (80 << 30) - (2 << 20)];
        assert_eq!(sizes.map(bytes), ["0 B", "1.5 KiB", "1 GiB", "1.5 GiB", "81918 MiB"]);
    }

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(printable("é\u{1b}[2J\n"), "é\\u{1b}[2J\\n");
    }
}
