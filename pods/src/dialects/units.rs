//! The units in which other systems write an amount of GPU memory.

use anyhow::{Context, Result, bail, ensure};
use memwarden_protocol::MIB;
use memwarden_protocol::size::Size;

/// memwarden's own, in which every suffix is binary.
pub fn size(text: &str) -> Result<Size> {
    Ok(Size::parse_limit(text.as_bytes())?)
}

pub fn mebibytes(text: &str) -> Result<Size> {
    let bytes = text.parse::<u64>().ok().and_then(|count| count.checked_mul(MIB));
    let bytes = bytes.filter(|bytes| *bytes > 0);
    bytes.map(Size::Bytes).context("expected a whole number of MiB above 0, such as 2048")
}

/// A part of the card, such as `0.25`.
pub fn fraction(text: &str) -> Result<Size> {
    let millionths = text.parse::<f64>().ok().and_then(|part| whole(part * 1e6));
    match millionths.and_then(|millionths| u32::try_from(millionths).ok()) {
        Some(share @ 1..=1_000_000) => Ok(Size::Share(share)),
        _ => bail!("expected a fraction above 0 and at most 1, such as 0.25"),
    }
}

/// Kubernetes's, in which `G` is decimal, `Gi` is binary and `m` is a thousandth.
pub fn quantity(text: &str) -> Result<Size> {
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];
    let powers = |suffixes: [&'static str; 6], base: f64| {
        suffixes.into_iter().zip((1..).map(move |power| base.powi(power)))
    };
    let mut units =
        powers(BINARY, 1024.0).chain(powers(DECIMAL, 1e3)).chain([("m", 1e-3), ("", 1.0)]);
    let bytes = units
        .find_map(|(suffix, unit)| whole(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit))
        .context("expected a Kubernetes quantity, such as 4Gi or 500M")?;
    ensure!(bytes >= MIB, "that is under 1 MiB; in a Kubernetes quantity, write 512Mi or 4Gi");
    Ok(Size::Bytes(bytes))
}

pub fn fraction_or_quantity(text: &str) -> Result<Size> {
    fraction(text).or_else(|_| quantity(text))
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
fn whole(number: f64) -> Option<u64> {
    (0.0..2_f64.powi(63)).contains(&number).then(|| number.round() as u64)
}
