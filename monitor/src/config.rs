//! `serve`'s configuration file.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer, de};

use crate::gate::Choice;

const VERSION: u32 = 1;

#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    version: Option<u32>,
    #[serde(default, deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
    pub gate: Option<Choice>,
    #[serde(default)]
    pub containers: memwarden_pods::Config,
    #[serde(default)]
    pub metrics: crate::views::metrics::Options,
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    crate::cli::parse_address(&String::deserialize(from)?).map(Some).map_err(de::Error::custom)
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
        text.and_then(|text| Self::parse(&text))
            .with_context(|| format!("config file {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text)?;
        let version = config.version.unwrap_or(VERSION);
        ensure!(
            version == VERSION,
            "it has version {version}, and this memwarden reads version {VERSION}"
        );
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_as_the_clean_one() {
        let clean = Config::parse("gate = \"fmod-ret\"\nlisten = \":9000\"\n").unwrap();
        assert_eq!(clean.listen, Some(SocketAddr::from(([0, 0, 0, 0], 9000))));
        assert_eq!(
            Config::parse("\u{feff}gate = \"fmod-ret\"\r\nlisten = \":9000\"\r\n").unwrap(),
            clean
        );
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, cause) in [
            ("\ngaet = 1", "gaet"),
            ("\ngate = 'x'", "fmod-ret"),
            ("\nlisten = '9747'", "127.0.0.1"),
        ] {
            let message = Config::parse(text).unwrap_err().to_string();
            assert!(message.contains("line 2") && message.contains(cause), "{message}");
        }
    }
}
