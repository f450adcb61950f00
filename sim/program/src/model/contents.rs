//! The bytes in a memory object, kept sparsely: a memset of a whole card costs one entry.

use std::collections::BTreeMap;

use memwarden_sim_wire::abi::index;

enum Run {
    /// The byte at each offset `n` of the object is byte `n % 4` of the pattern.
    Pattern {
        length: u64,
        pattern: u32,
    },
    Bytes(Vec<u8>),
}

/// Runs that do not overlap, by their offset. What no run covers reads as zero.
#[derive(Default)]
pub(super) struct Contents(BTreeMap<u64, Run>);

impl Run {
    fn length(&self) -> u64 {
        match self {
            Self::Pattern { length, .. } => *length,
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }
}

impl Contents {
    /// Splits the run that straddles `at`.
    fn cut(&mut self, at: u64) {
        let Some((&start, run)) = self.0.range_mut(..at).next_back() else { return };
        let kept = at - start;
        let tail = match run {
            _ if run.length() <= kept => return,
            Run::Pattern { length, pattern } => {
                Run::Pattern { length: std::mem::replace(length, kept) - kept, pattern: *pattern }
            }
            Run::Bytes(bytes) => {
                let tail = bytes.split_off(index(kept));
                bytes.shrink_to_fit();
                Run::Bytes(tail)
            }
        };
        self.0.insert(at, tail);
    }

    fn replace(&mut self, offset: u64, run: Run) {
        let end = offset + run.length();
        if end > offset {
            self.cut(offset);
            self.cut(end);
            self.0.extract_if(offset..end, |_, _| true).for_each(drop);
            self.0.insert(offset, run);
        }
    }

    pub fn fill(&mut self, offset: u64, length: u64, pattern: u32) {
        self.replace(offset, Run::Pattern { length, pattern });
    }

    pub fn write(&mut self, offset: u64, bytes: Vec<u8>) {
        match bytes.first() {
            // Each byte equals its neighbour, as in a copy of memory that was never written.
            Some(&byte) if bytes[1..] == bytes[..bytes.len() - 1] => {
                self.fill(offset, bytes.len() as u64, u32::from_le_bytes([byte; 4]));
            }
            _ => self.replace(offset, Run::Bytes(bytes)),
        }
    }

    pub fn read(&self, offset: u64, length: u64) -> Vec<u8> {
        let mut out = vec![0; index(length)];
        let end = offset + length;
        for (&start, run) in self.0.range(..end).rev() {
            let (from, to) = (start.max(offset), (start + run.length()).min(end));
            if to <= from {
                break;
            }
            let part = &mut out[index(from - offset)..index(to - offset)];
            match run {
                Run::Bytes(bytes) => {
                    part.copy_from_slice(&bytes[index(from - start)..][..part.len()]);
                }
                Run::Pattern { pattern, .. } => {
                    let mut unit = pattern.to_le_bytes();
                    unit.rotate_left(index(from % 4));
                    part.copy_from_slice(&unit.repeat(part.len().div_ceil(4))[..part.len()]);
                }
            }
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_plain_array() {
        let (mut sparse, mut plain) = (Contents::default(), [0u8; 128]);
        for step in 0..500u32 {
            let (offset, length) = (u64::from(step * 37 % 64), u64::from(step * 23 % 61));
            let pattern = step.wrapping_mul(0x9e37_79b9);
            let span = index(offset)..index(offset + length);
            for at in span.clone() {
                plain[at] = pattern.to_le_bytes()[at % 4];
            }
            if step % 3 == 0 {
                sparse.fill(offset, length, pattern);
            } else {
                sparse.write(offset, plain[span].to_vec());
            }
            assert_eq!(sparse.read(length, 128 - length), plain[index(length)..], "step {step}");
        }
    }
}
