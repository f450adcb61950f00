//! The encoding of messages: little-endian fields in order, behind a length.

use std::io::{self, Read, Write};

use crate::abi::index;

const MAX_MESSAGE_BYTES: u64 = 2 * crate::MAX_TRANSFER_BYTES;

/// A value that can cross the socket.
pub trait Wire: Sized {
    fn encode(&self, out: &mut Vec<u8>);
    /// Takes a value off the front of `input`; `None` if it is malformed.
    fn decode(input: &mut &[u8]) -> Option<Self>;
}

/// Writes one message.
pub fn send(mut stream: impl Write, message: &impl Wire) -> io::Result<()> {
    let mut bytes = vec![0; 8];
    message.encode(&mut bytes);
    let length = bytes.len() as u64 - 8;
    bytes[..8].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&bytes)
}

/// Reads one message.
pub fn receive<T: Wire>(mut stream: impl Read) -> io::Result<T> {
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes is too long")));
    }
    let mut bytes = vec![0; index(length)];
    stream.read_exact(&mut bytes)?;
    T::decode(&mut bytes.as_slice()).ok_or_else(|| io::Error::other("malformed message"))
}

macro_rules! wire_integers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }
            fn decode(input: &mut &[u8]) -> Option<Self> {
                let (bytes, rest) = input.split_first_chunk()?;
                *input = rest;
                Some(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}
wire_integers!(u8, i32, u32, u64);

impl Wire for () {
    fn encode(&self, _: &mut Vec<u8>) {}
    fn decode(_: &mut &[u8]) -> Option<Self> {
        Some(())
    }
}

impl Wire for bool {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
    fn decode(input: &mut &[u8]) -> Option<Self> {
        Some(u8::decode(input)? != 0)
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
        self.1.encode(out);
    }
    fn decode(input: &mut &[u8]) -> Option<Self> {
        Some((A::decode(input)?, B::decode(input)?))
    }
}

impl<T: Wire, E: Wire> Wire for Result<T, E> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.is_ok().encode(out);
        match self {
            Ok(value) => value.encode(out),
            Err(error) => error.encode(out),
        }
    }
    fn decode(input: &mut &[u8]) -> Option<Self> {
        Some(if bool::decode(input)? { Ok(T::decode(input)?) } else { Err(E::decode(input)?) })
    }
}

fn take_counted<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = index(u64::decode(input)?);
    input.split_off(..length)
}

/// Marks what a list may hold. Bytes are left out, so that they can be copied in bulk.
pub trait Element: Wire {}
impl<A: Wire, B: Wire> Element for (A, B) {}

impl<T: Element> Wire for Vec<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        for element in self {
            element.encode(out);
        }
    }
    fn decode(input: &mut &[u8]) -> Option<Self> {
        (0..u64::decode(input)?).map(|_| T::decode(input)).collect()
    }
}

impl Wire for Vec<u8> {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend_from_slice(self);
    }
    fn decode(input: &mut &[u8]) -> Option<Self> {
        take_counted(input).map(<[u8]>::to_vec)
    }
}

impl Wire for String {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_bytes().to_vec().encode(out);
    }
    fn decode(input: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Vec::decode(input)?).ok()
    }
}

macro_rules! wire_struct {
    ($($(#[$meta:meta])* pub struct $name:ident { $($field:ident: $type:ty),* })*) => {$(
        $(#[$meta])*
        pub struct $name { $(pub $field: $type),* }

        impl $crate::codec::Element for $name {}

        impl Wire for $name {
            fn encode(&self, out: &mut Vec<u8>) {
                $(self.$field.encode(out);)*
            }
            fn decode(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::decode(input)?),* })
            }
        }
    )*};
}

macro_rules! wire_enum {
    ($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$doc:meta])* $tag:literal => $variant:ident { $($field:ident: $type:ty),* },)*
    }) => {
        $(#[$meta])*
        pub enum $name { $($(#[$doc])* $variant { $($field: $type),* }),* }

        impl Wire for $name {
            fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant { $($field),* } => {
                        out.push($tag);
                        $($field.encode(out);)*
                    })*
                }
            }
            fn decode(input: &mut &[u8]) -> Option<Self> {
                match u8::decode(input)? {
                    $($tag => Some(Self::$variant { $($field: Wire::decode(input)?),* }),)*
                    _ => None,
                }
            }
        }
    };
}

pub(crate) use {wire_enum, wire_struct};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Request, Span};

    #[test]
    fn a_message_survives_the_trip_and_a_cut_one_is_refused() {
        let request = Request::Ioctl {
            file: 1,
            request: 2,
            argument: 3,
            memory: vec![Span { address: 3, bytes: vec![4, 5] }],
            descriptors: vec![(6, 7)],
        };
        let mut bytes = Vec::new();
        send(&mut bytes, &request).unwrap();
        assert_eq!(receive::<Request>(bytes.as_slice()).unwrap(), request);
        for cut in 8..bytes.len() {
            assert_eq!(Request::decode(&mut &bytes[8..cut]), None);
        }
        let error = receive::<Request>([0xff; 8].as_slice()).unwrap_err();
        assert!(error.to_string().contains("too long"));
    }
}
