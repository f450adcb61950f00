//! Feeds the decoder random bytes, seeded, and checks what must hold for any input.

use std::cell::Cell;
use std::collections::HashSet;

use fastrand::Rng;

use crate::{Call, Caller, Effect, KNOWN_VERSIONS, Layout, Moment, Unreadable, rm, uvm};

const ROUNDS: u32 = 200_000;
const WRAPPER: u64 = 0x7000_0000;
/// More reads than any call needs, which bounds the time spent in the kernel.
const MOST_READS: u32 = 16;

/// Escape numbers with their sizes, and where each has its status.
const ESCAPES: [(u32, u32, u64); 8] = [
    (0x27, 56, 40),
    (0x28, 20, 16),
    (0x29, 16, 12),
    (0x2a, 32, 28),
    (0x2b, 32, 28),
    (0x2b, 48, 40),
    (0x34, 28, 24),
    (0x4a, 184, 20),
];
const TELLING_WORDS: [u32; 17] =
    [1, 2, 3, 6, 14, 20, 27, 0x3e, 0x40, 0x71, 0x80, 0x2080, 0x3d05, 0x3d06, 0x3d0b, 0x3d0c, !0];

/// An address space in which each word follows from its address and a seed.
#[derive(Clone, Default)]
struct Noise {
    seed: u64,
    wrapper: [u32; 4],
    /// One in so many words cannot be read.
    holes: Option<u32>,
    reads: Cell<u32>,
}

impl Noise {
    fn word(&self, address: u64) -> Result<u32, Unreadable> {
        if (WRAPPER..WRAPPER + 16).contains(&address) {
            return Ok(self.wrapper[(address % 16 / 4) as usize]);
        }
        let mut random = Rng::with_seed(self.seed ^ address.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let words = [0, 0, random.choice(TELLING_WORDS).unwrap(), random.u32(..)];
        let word = random.choice(words).unwrap();
        if self.holes.is_some_and(|holes| random.u32(..holes) == 0) {
            Err(Unreadable)
        } else {
            Ok(word)
        }
    }

    fn decode(
        &self,
        how: (Layout, Moment),
        request: u32,
        address: u64,
    ) -> Result<Call, Unreadable> {
        let mut call = Call::default();
        self.reads.set(0);
        if uvm::may_matter(request) {
            uvm::decode(self, how.0, request, address, &mut call)?;
        } else {
            rm::decode(self, how, request, address, &mut call)?;
            assert!(call.effect == Effect::Nothing || rm::may_matter(request));
        }
        assert!(self.reads.get() <= MOST_READS);
        Ok(call)
    }
}

impl Caller for Noise {
    fn u32_at(&self, address: u64) -> Result<u32, Unreadable> {
        self.reads.update(|reads| reads + 1);
        self.word(address)
    }

    fn u64_at(&self, address: u64) -> Result<u64, Unreadable> {
        Ok(u64::from(self.u32_at(address)?) | u64::from(self.word(address.wrapping_add(4))?) << 32)
    }
}

#[test]
fn any_bytes_decode_alike_however_they_are_sent() {
    let (mut random, mut effects) = (Rng::with_seed(7), HashSet::new());
    for _ in 0..ROUNDS {
        let moment = random.choice([Moment::Entry, Moment::Return]).unwrap();
        let how = (Layout::of(random.u32(KNOWN_VERSIONS)), moment);
        let (number, size, status_at) = random.choice(ESCAPES).unwrap();
        // Some structs wrap round the end of the address space.
        let [low, high] = if random.bool() { [!random.u32(..64), !0] } else { [random.u32(..), 1] };
        let address = u64::from(low) | u64::from(high) << 32;
        let noise =
            Noise { seed: random.u64(..), wrapper: [number, size, low, high], ..Noise::default() };
        let request = rm::request(number, size);
        let call = noise.decode(how, request, address).unwrap();

        let other_bits = request ^ random.u32(..) & 0xc000_ff00;
        assert_eq!(noise.decode(how, other_bits, address), Ok(call));
        assert_eq!(noise.decode(how, rm::request(0xd3, 16), WRAPPER), Ok(call));
        let holed = Noise { holes: Some(8), ..noise.clone() }.decode(how, request, address);
        assert!(holed == Ok(call) || holed == Err(Unreadable), "a hole changed {call:?}");
        if moment == Moment::Return && noise.word(address.wrapping_add(status_at)) != Ok(0) {
            assert_eq!(call.effect, Effect::Nothing);
        }
        assert!(call.effect != Effect::Allocate || call.bytes.is_multiple_of(64 << 10));
        if call.count > 0 {
            rm::listed(&noise, &call, random.u32(..call.count)).unwrap();
        }

        noise.decode(how, random.u32(..), address).unwrap();
        let unified = noise.decode(how, random.choice([33, 34, 66, 73]).unwrap(), address).unwrap();
        effects.extend([call.effect as u32, unified.effect as u32]);
    }
    assert_eq!(effects.len(), Effect::FreeRange as usize + 1, "some effect was never reached");
}
