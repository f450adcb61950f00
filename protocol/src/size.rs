//! Sizes as people write them. Every unit is binary, as in Docker.

use crate::MIB;

/// An amount of GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Bytes(u64),
    /// A share of the card, in millionths.
    Share(u32),
}

/// Why a text is not a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeError {
    NoNumber,
    UnknownUnit,
    TooLarge,
    BadShare,
    ShareNotAllowed,
    ForgottenUnit,
}

impl SizeError {
    /// The cause in words. The preload prints it without `core::fmt`.
    pub const fn text(self) -> &'static str {
        match self {
            Self::NoNumber => "expected a size such as 512M or 1.5G",
            Self::UnknownUnit => "unknown unit; use K, M, G or T, as in 512M or 1.5G",
            Self::TooLarge => "the number is too large",
            Self::BadShare => "a share of the card must be above 0% and at most 100%",
            Self::ShareNotAllowed => "a percentage is not allowed here; give a size such as 512M",
            Self::ForgottenUnit => {
                "a limit under 1 MiB is taken for a forgotten unit; write 512M or 4G"
            }
        }
    }
}

impl core::fmt::Display for SizeError {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(self.text())
    }
}

impl core::error::Error for SizeError {}

const WHOLE_CARD: u32 = 1_000_000;

impl Size {
    /// Reads `512M`, `512MiB`, `512Mi`, `1.5g`, `2 GB`, a number of bytes, or `25%`.
    pub fn parse(text: &[u8]) -> Result<Self, SizeError> {
        let text = text.trim_ascii();
        let digits = text.iter().take_while(|c| c.is_ascii_digit() || **c == b'.').count();
        let (number, unit) = text.split_at_checked(digits).ok_or(SizeError::NoNumber)?;
        // The number is judged first, so that `abc` is not blamed on its unit.
        scale(number, 1)?;
        if unit.trim_ascii() == b"%" {
            return match u32::try_from(scale(number, u64::from(WHOLE_CARD / 100))?) {
                Ok(share @ 1..=WHOLE_CARD) => Ok(Self::Share(share)),
                _ => Err(SizeError::BadShare),
            };
        }
        scale(number, unit_bytes(unit)?).map(Self::Bytes)
    }

    /// Like [`Size::parse`], for a limit: under 1 MiB is an error.
    pub fn parse_limit(text: &[u8]) -> Result<Self, SizeError> {
        match Self::parse(text)? {
            Self::Bytes(..MIB) => Err(SizeError::ForgottenUnit),
            size => Ok(size),
        }
    }

    /// The bytes meant, where no card is at hand.
    pub const fn bytes(self) -> Result<u64, SizeError> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Share(_) => Err(SizeError::ShareNotAllowed),
        }
    }

    /// The bytes meant on a card of `card_bytes`.
    pub fn of(self, card_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => {
                let bytes = u128::from(card_bytes) * u128::from(share) / u128::from(WHOLE_CARD);
                u64::try_from(bytes).unwrap_or(card_bytes)
            }
        }
    }
}

pub(crate) fn unit_bytes(unit: &[u8]) -> Result<u64, SizeError> {
    let Some((first, rest)) = unit.trim_ascii().split_first() else { return Ok(1) };
    let shift = match first.to_ascii_lowercase() {
        b'b' if rest.is_empty() => 0,
        b'k' => 10,
        b'm' => 20,
        b'g' => 30,
        b't' => 40,
        _ => return Err(SizeError::UnknownUnit),
    };
    let tails: [&[u8]; 4] = [b"", b"b", b"i", b"ib"];
    if tails.iter().any(|tail| rest.eq_ignore_ascii_case(tail)) {
        Ok(1 << shift)
    } else {
        Err(SizeError::UnknownUnit)
    }
}

/// A decimal number times `unit`, rounded down, in integers so that no digit is lost.
fn scale(number: &[u8], unit: u64) -> Result<u64, SizeError> {
    let mut parts = number.split(|c| *c == b'.');
    let (whole, fraction) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    if parts.next().is_some() || whole.len() + fraction.len() == 0 {
        return Err(SizeError::NoNumber);
    }
    let part = fraction.iter().rev().fold(0, |sum, c| (sum + u64::from(c - b'0') * unit) / 10);
    integer(whole, 10)
        .and_then(|whole| whole.checked_mul(unit)?.checked_add(part))
        .ok_or(SizeError::TooLarge)
}

/// `None` for a foreign digit or an overflow. No digits at all read as zero.
pub(crate) fn integer(digits: &[u8], radix: u32) -> Option<u64> {
    digits.iter().try_fold(0_u64, |sum, c| {
        sum.checked_mul(radix.into())?.checked_add(char::from(*c).to_digit(radix)?.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_binary() {
        for text in ["512M", "512MiB", "512Mi", "512mb", " 512 m ", "0.5g", ".5G", "536870912"] {
            assert_eq!(Size::parse(text.as_bytes()), Ok(Size::Bytes(512 * MIB)), "{text}");
        }
        assert_eq!(Size::parse(b"1.25 TB"), Ok(Size::Bytes(5 << 38)));
        assert_eq!(Size::parse(b"0.1k"), Ok(Size::Bytes(102)));
    }

    #[test]
    fn a_share_follows_the_card() {
        assert_eq!(Size::parse(b"25%").unwrap().of(80 << 30), 20 << 30);
        assert_eq!(Size::parse(b"12.5 %").unwrap().of(80 << 30), 10 << 30);
    }

    #[test]
    fn each_fault_has_its_cause() {
        for (text, cause) in [
            ("", SizeError::NoNumber),
            ("abc", SizeError::NoNumber),
            ("-1G", SizeError::NoNumber),
            ("1.2.3G", SizeError::NoNumber),
            ("1,5G", SizeError::UnknownUnit),
            ("4 gigs", SizeError::UnknownUnit),
            ("16777216T", SizeError::TooLarge),
            ("0%", SizeError::BadShare),
            ("101%", SizeError::BadShare),
            ("4096", SizeError::ForgottenUnit),
            ("0", SizeError::ForgottenUnit),
        ] {
            assert_eq!(Size::parse_limit(text.as_bytes()), Err(cause), "{text}");
        }
    }
}
