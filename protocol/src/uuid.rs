//! A GPU's identity, the one name on which CUDA, NVML and the kernel driver agree.

/// The 16 bytes behind `GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    /// Reads NVML's spelling, in either case.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (prefix, rest) = text.split_at_checked(4)?;
        let mut digits = rest.iter().filter(|c| **c != b'-').map(|c| char::from(*c).to_digit(16));
        let mut bytes = [0; 16];
        for byte in &mut bytes {
            *byte = u8::try_from(digits.next()?? << 4 | digits.next()??).ok()?;
        }
        (prefix.eq_ignore_ascii_case(b"GPU-") && digits.next().is_none()).then_some(Self(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_uuid_is_read() {
        let text = b"GPU-00010203-0405-0607-0809-0A0b0c0d0e0f";
        let bytes = core::array::from_fn(|i| u8::try_from(i).unwrap());
        assert_eq!(Uuid::parse(text), Some(Uuid(bytes)));
        assert_eq!(Uuid::parse(&text[..39]), None);
        assert_eq!(Uuid::parse(b"MIG-00010203-0405-0607-0809-0a0b0c0d0e0f"), None);
    }
}
