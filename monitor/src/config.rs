//! `serve`'s configuration file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Deserializer, de};

use crate::gate::Choice;
use crate::rules::Rule;
use crate::views::document::Mode;
use crate::views::text::printable;

const VERSION: u32 = 1;
const MOST_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Option<u32>,
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
    pub gate: Option<Choice>,
    pub mode: Mode,
    log_format: LogFormat,
    pub events_dir: Option<PathBuf>,
    pub driver_root: Option<PathBuf>,
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
    pub containers: memwarden_pods::Config,
    pub metrics: crate::views::metrics::Options,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum LogFormat {
    #[default]
    Text,
    Json,
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    crate::cli::parse_address(&String::deserialize(from)?).map(Some).map_err(de::Error::custom)
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            let mut file = std::io::Read::take(std::fs::File::open(path)?, MOST_BYTES + 1);
            std::io::Read::read_to_end(&mut file, &mut bytes)?;
            ensure!(bytes.len() as u64 <= MOST_BYTES, "it is larger than 1 MiB");
            Self::parse(&decode(&bytes))
        };
        read().with_context(|| format!("config file {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        // A later version's keys would be unknown, and its number says more.
        let table: toml::Table = toml::from_str(text).map_err(|error| locate(text, &error))?;
        let version = table.get("version").and_then(toml::Value::as_integer);
        if let Some(version) = version.filter(|version| *version != i64::from(VERSION)) {
            anyhow::bail!("it has version {version}, and this memwarden reads version {VERSION}");
        }
        toml::from_str(text).map_err(|error| locate(text, &error))
    }

    pub fn log_as_json(&self) -> bool {
        self.log_format == LogFormat::Json
    }

    /// Takes those values from the running config, and returns the keys that differed.
    pub fn keep_what_needs_a_restart(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(fresh: &mut T, running: &T) -> bool {
            std::mem::replace(fresh, running.clone()) != *running
        }
        let keys = [
            ("listen", keep(&mut self.listen, &running.listen)),
            ("gate", keep(&mut self.gate, &running.gate)),
            ("log_format", keep(&mut self.log_format, &running.log_format)),
            ("events_dir", keep(&mut self.events_dir, &running.events_dir)),
            ("driver_root", keep(&mut self.driver_root, &running.driver_root)),
        ];
        keys.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect()
    }
}

/// UTF-8, or what a byte order mark says. A comment in another encoding does no harm.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// One line, which quotes the line at fault and so names its key.
fn locate(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let number = before.matches('\n').count();
    let line = printable(text.lines().nth(number).unwrap_or_default().trim());
    anyhow!("line {}, at `{line}`: {}", number + 1, printable(error.message().trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release reads it. It must go on opening.
    const VERSION_1: &str = "version = 1\ngate = 'fmod-ret'\nlisten = ':9000'\nmode = 'audit' # é\n\
        log_format = 'json'\nevents_dir = '/e'\ndriver_root = '/d'\n[[rule]]\ncgroup = 'user-*.slice'\n\
        gpu_memory = ['8G', '1=25%']\npinned_memory = '1G'\non_breach = 'freeze'\ngrace = 0\n";

    #[test]
    fn a_file_saved_on_windows_reads_as_the_clean_one() {
        let read = |bytes: &[u8]| format!("{:?}", Config::parse(&decode(bytes)).unwrap());
        let clean = Config::parse(VERSION_1).unwrap();
        assert_eq!(clean.listen, Some(SocketAddr::from(([0, 0, 0, 0], 9000))));
        assert_eq!((clean.mode, clean.rules[0].pinned_memory), (Mode::Audit, Some(1 << 30)));
        let saved = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
        let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1: Vec<_> = VERSION_1.chars().map(|c| u8::try_from(c).unwrap()).collect();
        for bytes in [saved.as_bytes(), &utf16, &latin1] {
            assert_eq!(read(bytes), format!("{clean:?}"));
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line_and_key() {
        for (text, cause) in [
            ("\ngaet = 1", "gaet"),
            ("\ngate = 'x'", "`gate = 'x'`: expected auto, driver"),
            ("\nlisten = '9747'", "127.0.0.1"),
            ("[[rule]]\ngpu_memory = 8192\ncgroup = 'a'", "forgotten unit"),
            ("[[rule]]\ngpu_memory = 8G", "gpu_memory"),
            ("[[rule]]\ncgroup = 'a[b'", "unclosed"),
            ("\n[[rule]]\ngpu_memory = '8G'", "missing field `cgroup`"),
        ] {
            let message = Config::parse(text).unwrap_err().to_string();
            assert!(message.starts_with("line 2") && message.contains(cause), "{message}");
        }
        let later = Config::parse("version = 2\nnew_key = 1").unwrap_err().to_string();
        assert!(later.contains("has version 2"), "{later}");
    }
}
