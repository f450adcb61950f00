//! HAMi-core's limit variables. The preload and `memwarden run` read them with this one code.

use crate::size::{self, Size, SizeError};
use crate::uuid::Uuid;
use crate::{MAX_GPUS, MIB};

const LIMIT: &[u8] = b"CUDA_DEVICE_MEMORY_LIMIT";

/// The list whose positions `CUDA_DEVICE_MEMORY_LIMIT_<N>` counts.
pub const DEVICE_LIST: &str = "NVIDIA_VISIBLE_DEVICES";

/// The limits that an environment sets. Zero stands for "not set", as it does in HAMi.
#[derive(Debug, Default)]
pub struct Limits {
    each: u64,
    by_position: [u64; MAX_GPUS],
}

/// A GPU as NVML numbers it.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub uuid: Uuid,
    pub index: u32,
    /// How many GPUs that NVML sees.
    pub count: u32,
}

impl Limits {
    /// Takes in one variable, if it is a limit.
    pub fn read(&mut self, name: &[u8], value: &[u8]) -> Result<(), SizeError> {
        let target = match name.strip_prefix(LIMIT) {
            Some([]) => Some(&mut self.each),
            Some([b'_', digits @ ..]) => number(digits).and_then(|n| self.by_position.get_mut(n)),
            _ => None,
        };
        if let Some(target) = target {
            *target = bytes(value)?;
        }
        Ok(())
    }

    /// Whether any GPU has a limit.
    pub fn any(&self) -> bool {
        self.each != 0 || self.by_position.iter().any(|bytes| *bytes != 0)
    }

    /// The limit on `card`, given the value of [`DEVICE_LIST`].
    pub fn on(&self, card: Card, device_list: &[u8]) -> Option<u64> {
        let own = position(card, device_list).and_then(|n| self.by_position.get(n).copied());
        own.into_iter().chain([self.each]).find(|bytes| *bytes != 0)
    }
}

/// Whether a variable asks for a compute limit, which memwarden does not enforce.
pub fn limits_compute(name: &[u8], value: &[u8]) -> bool {
    name.starts_with(b"CUDA_DEVICE_SM_LIMIT") && matches!(number(value.trim_ascii()), Some(1..=99))
}

fn number(digits: &[u8]) -> Option<usize> {
    digits.first().and(size::integer(digits, 10)).and_then(|n| usize::try_from(n).ok())
}

fn bytes(value: &[u8]) -> Result<u64, SizeError> {
    let bytes = match value.trim_ascii() {
        [b'0', b'x' | b'X', rest @ ..] if rest.first().is_some_and(u8::is_ascii_hexdigit) => {
            let count = rest.iter().take_while(|c| c.is_ascii_hexdigit()).count();
            let (digits, unit) = rest.split_at_checked(count).ok_or(SizeError::NoNumber)?;
            let unit = size::unit_bytes(unit)?;
            size::integer(digits, 16)
                .and_then(|n| n.checked_mul(unit))
                .ok_or(SizeError::TooLarge)?
        }
        text => Size::parse(text)?.bytes()?,
    };
    // `0.5` rounds to zero bytes, but nobody wrote it to mean "no limit".
    let is_zero = bytes == 0 && !value.iter().any(|c| matches!(c, b'1'..=b'9'));
    if bytes >= MIB || is_zero { Ok(bytes) } else { Err(SizeError::ForgottenUnit) }
}

/// Where `card` stands in the container's device list. With no list, that is its NVML index.
fn position(card: Card, device_list: &[u8]) -> Option<usize> {
    let entries = || device_list.split(|c| *c == b',').map(<[u8]>::trim_ascii);
    let index = usize::try_from(card.index).ok()?;
    if !entries().all(|entry| Uuid::parse(entry).is_some() || number(entry).is_some()) {
        return Some(index);
    }
    // Inside the container NVML sees the listed GPUs alone, renumbered in the host's order.
    let renumbered = u32::try_from(entries().filter_map(number).count()) == Ok(card.count);
    entries().position(|entry| match number(entry) {
        Some(host) if renumbered => {
            entries().filter_map(number).filter(|other| *other < host).count() == index
        }
        Some(host) => host == index,
        None => Uuid::parse(entry) == Some(card.uuid),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(variables: &[(&str, &str)]) -> Limits {
        let mut limits = Limits::default();
        for (suffix, value) in variables {
            let name = format!("CUDA_DEVICE_MEMORY_LIMIT{suffix}");
            limits.read(name.as_bytes(), value.as_bytes()).unwrap();
        }
        limits
    }

    fn card(index: u8, count: u32) -> Card {
        Card { uuid: Uuid([index; 16]), index: index.into(), count }
    }

    #[test]
    fn values_mean_what_a_person_meant() {
        for text in ["1g", "1024m", "1048576k", "1073741824", "1Gi", "1GB", "1g ", "0x400m"] {
            assert_eq!(bytes(text.as_bytes()), Ok(1 << 30), "{text}");
        }
        assert_eq!(bytes(b"0.5g"), Ok(512 * MIB));
        assert_eq!(bytes(b"1.5g"), Ok(1536 * MIB));
        assert!(!limits(&[("", "0"), ("_0", "0m")]).any());
    }

    #[test]
    fn nonsense_is_never_no_limit() {
        for text in ["", "abc", "-1", "0.5", "4096", "50%", "0x", "99999999999999999999g"] {
            assert!(bytes(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_numbered_limit_beats_the_plain_one_unless_it_is_zero() {
        let limits = limits(&[("", "1m"), ("_1", "2m"), ("_2", "0")]);
        let found = [0, 1, 2].map(|index| limits.on(card(index, 3), b"all"));
        assert_eq!(found, [Some(MIB), Some(2 * MIB), Some(MIB)]);
    }

    #[test]
    fn the_number_is_a_position_in_the_device_list() {
        let limits = limits(&[("_0", "1m"), ("_1", "2m")]);
        let by_uuid = format!("GPU-{},GPU-{}", "05".repeat(16), "02".repeat(16));
        for list in ["5,2", &by_uuid] {
            let found = [5, 2, 0].map(|index| limits.on(card(index, 8), list.as_bytes()));
            assert_eq!(found, [Some(MIB), Some(2 * MIB), None], "{list}");
        }
        let inside = [0, 1].map(|index| limits.on(card(index, 2), b"5,2"));
        assert_eq!(inside, [Some(2 * MIB), Some(MIB)]);
    }

    #[test]
    fn only_a_throttling_compute_limit_is_one() {
        let found =
            ["0", "30", "100"].map(|v| limits_compute(b"CUDA_DEVICE_SM_LIMIT", v.as_bytes()));
        assert_eq!(found, [false, true, false]);
    }
}
