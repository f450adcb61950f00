//! NRI's framing, with no I/O. Two byte streams share the socket, and each carries ttrpc frames.
//!
//! An outer frame is a channel, a length and that many bytes of the channel's stream. A ttrpc frame
//! is a length, a call's number, a type, flags and a message. Numbers are 32 bits, big-endian.

use anyhow::{Result, bail, ensure};

/// ttrpc's own bound on a message.
pub const LONGEST_MESSAGE: usize = 4 << 20;
const OUTER_HEADER: usize = 8;
const INNER_HEADER: usize = 10;

/// Who makes the calls on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Runtime = 1,
    Plugin = 2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub channel: Channel,
    pub call: u32,
    pub message: Vec<u8>,
}

impl Frame {
    /// As the plugin sends it: a request on its own channel, and a response on the runtime's.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let kind = if self.channel == Channel::Plugin { 1 } else { 2 };
        let [outer, inner] =
            [INNER_HEADER, 0].map(|header| u32::try_from(header + self.message.len()));
        let numbers = [self.channel as u32, outer?, inner?, self.call].map(u32::to_be_bytes);
        Ok([numbers.as_flattened(), &[kind, 0], &self.message].concat())
    }
}

/// Holds at most two of the longest messages for each channel, and one more with the last read.
#[derive(Default)]
pub struct Decoder {
    outer: Vec<u8>,
    streams: [Vec<u8>; 2],
}

fn numbers(bytes: &[u8]) -> Option<[u32; 2]> {
    let (first, rest) = bytes.split_first_chunk()?;
    Some([*first, *rest.first_chunk()?].map(u32::from_be_bytes))
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.outer.extend(bytes);
    }

    /// `None` until more bytes come. After an error the connection is of no more use.
    pub fn pop(&mut self) -> Result<Option<Frame>> {
        loop {
            for (stream, channel) in
                self.streams.iter_mut().zip([Channel::Runtime, Channel::Plugin])
            {
                let Some([length, call]) = numbers(stream) else { continue };
                ensure!(length as usize <= LONGEST_MESSAGE, "a message claims {length} bytes");
                let end = INNER_HEADER + length as usize;
                if stream.len() >= end {
                    let message = stream.drain(..end).skip(INNER_HEADER).collect();
                    return Ok(Some(Frame { channel, call, message }));
                }
            }
            let Some([channel, length]) = numbers(&self.outer) else { return Ok(None) };
            let Some(stream) = self.streams.get_mut((channel as usize).wrapping_sub(1)) else {
                bail!("a frame is for the unknown channel {channel}")
            };
            ensure!(
                length as usize <= INNER_HEADER + LONGEST_MESSAGE,
                "a frame claims {length} bytes"
            );
            let end = OUTER_HEADER + length as usize;
            if self.outer.len() < end {
                return Ok(None);
            }
            stream.extend(self.outer.drain(..end).skip(OUTER_HEADER));
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Frames of up to 8 KiB, and their bytes with each cut into outer frames at random.
    fn conversation(random: &mut Rng) -> (Vec<Frame>, Vec<u8>) {
        let (mut frames, mut bytes) = (Vec::new(), Vec::new());
        for call in 0..random.u32(1..6) {
            let channel = if random.bool() { Channel::Runtime } else { Channel::Plugin };
            let length = random.usize(..8192) >> random.u8(..14);
            let frame = Frame { channel, call, message: vec![random.u8(..); length] };
            for piece in
                frame.encode().unwrap()[OUTER_HEADER..].chunks(random.usize(1..4096) / 7 + 1)
            {
                bytes.extend((channel as u32).to_be_bytes());
                bytes.extend(u32::try_from(piece.len()).unwrap().to_be_bytes());
                bytes.extend(piece);
            }
            frames.push(frame);
        }
        (frames, bytes)
    }

    fn decode(bytes: &[u8], piece: usize) -> Result<Vec<Frame>> {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        for piece in bytes.chunks(piece) {
            decoder.push(piece);
            while let Some(frame) = decoder.pop()? {
                frames.push(frame);
            }
        }
        Ok(frames)
    }

    #[test]
    fn frames_come_out_whole_however_they_are_cut() {
        let mut random = Rng::with_seed(1);
        for _ in 0..200 {
            let (frames, bytes) = conversation(&mut random);
            assert_eq!(decode(&bytes, random.usize(1..500)).unwrap(), frames);
        }
    }

    #[test]
    fn fuzzed_frames_give_an_error_or_no_more_than_was_sent() {
        let (mut random, mut errors) = (Rng::with_seed(2), 0);
        for _ in 0..500 {
            let (_, mut bytes) = conversation(&mut random);
            for _ in 0..3 {
                let at = random.usize(..bytes.len()) >> random.u8(..8);
                bytes[at] = random.u8(..);
            }
            match decode(&bytes, 100) {
                Ok(frames) => {
                    assert!(
                        frames.iter().map(|frame| frame.message.len()).sum::<usize>() < bytes.len()
                    );
                }
                Err(_) => errors += 1,
            }
        }
        assert!(errors > 50, "only {errors} were refused");
    }

    #[test]
    fn the_longest_message_passes_and_a_longer_one_is_refused_at_its_header() {
        let frame = |length| Frame { channel: Channel::Runtime, call: 1, message: vec![0; length] };
        assert_eq!(decode(&frame(LONGEST_MESSAGE).encode().unwrap(), 65536).unwrap().len(), 1);
        assert!(decode(&frame(LONGEST_MESSAGE + 1).encode().unwrap()[..OUTER_HEADER], 1).is_err());
        assert!(decode(&[0, 0, 0, 1, 0, 0, 0, 8, 0, 0x40, 0, 1, 0, 0, 0, 1], 1).is_err());
    }
}
