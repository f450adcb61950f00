//! pprof's `profile.proto`, with every measure at both moments as a sample type.
//!
//! The format needs only two of protobuf's encodings, which is less code than a generator's input.

use std::collections::HashMap;
use std::hash::Hash;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::code::Function;
use crate::report::{Moment, Report};

/// In the order of a row's bytes.
const MEASURES: [&str; 3] = ["resident", "mapped", "gpu"];

/// The fields of `Profile`.
const SAMPLE_TYPE: u64 = 1;
const SAMPLE: u64 = 2;
const LOCATION: u64 = 4;
const FUNCTION: u64 = 5;
const STRING_TABLE: u64 = 6;
const COMMENT: u64 = 13;
const DEFAULT_SAMPLE_TYPE: u64 = 14;

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value.to_le_bytes()[0] | 0x80);
            value >>= 7;
        }
        self.0.push(value.to_le_bytes()[0]);
    }

    fn number(&mut self, field: u64, value: u64) {
        self.varint(field << 3);
        self.varint(value);
    }

    fn bytes(&mut self, field: u64, bytes: &[u8]) {
        self.varint(field << 3 | 2);
        self.varint(bytes.len() as u64);
        self.0.extend(bytes);
    }

    fn of(numbers: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut message = Self::default();
        numbers.into_iter().for_each(|(field, value)| message.number(field, value));
        message
    }
}

/// A key's number, counting from one, and whether it is new.
fn number_of<K: Hash + Eq>(known: &mut HashMap<K, u64>, key: K) -> (u64, bool) {
    let next = known.len() as u64 + 1;
    let number = *known.entry(key).or_insert(next);
    (number, number == next)
}

#[derive(Default)]
struct Profile<'a> {
    message: Message,
    strings: HashMap<String, u64>,
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<&'a Function, u64>,
}

impl<'a> Profile<'a> {
    /// The table counts from zero, and starts with the empty string.
    fn string(&mut self, text: &str) -> u64 {
        let (number, is_new) = number_of(&mut self.strings, text.into());
        if is_new {
            self.message.bytes(STRING_TABLE, text.as_bytes());
        }
        number - 1
    }

    fn location(&mut self, function: &'a Function) -> u64 {
        let (id, is_new) = number_of(&mut self.locations, function);
        if is_new {
            let (file, line) = function.place.clone().unwrap_or_default();
            let (name, file) = (self.string(&function.name), self.string(&file));
            let (function, is_new) = number_of(&mut self.functions, (name, file));
            if is_new {
                self.message.bytes(FUNCTION, &Message::of([(1, function), (2, name), (4, file)]).0);
            }
            let mut location = Message::of([(1, id)]);
            location.bytes(4, &Message::of([(1, function), (2, line.into())]).0);
            self.message.bytes(LOCATION, &location.0);
        }
        id
    }
}

pub fn encode(report: &Report) -> io::Result<Vec<u8>> {
    let mut profile = Profile::default();
    profile.string("");
    for measure in MEASURES {
        for moment in Moment::ALL {
            let name = profile.string(&format!("{measure}_{}", moment.name()));
            let kind = Message::of([(1, name), (2, profile.string("bytes"))]);
            profile.message.bytes(SAMPLE_TYPE, &kind.0);
        }
    }
    for row in &report.rows {
        let locations = row.path.iter().rev().map(|function| (1, profile.location(function)));
        let values = row.bytes.as_flattened().iter().map(|bytes| (2, *bytes));
        let sample = Message::of(locations.chain(values));
        profile.message.bytes(SAMPLE, &sample.0);
    }
    let comments = report.warnings.iter().map(|warning| (COMMENT, &warning[..]));
    for (field, text) in comments.chain([(DEFAULT_SAMPLE_TYPE, "resident_end")]) {
        let index = profile.string(text);
        profile.message.number(field, index);
    }
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(&profile.message.0)?;
    packed.finish()
}
