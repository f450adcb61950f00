//! The config file's rules, which give each cgroup that matches a pattern a budget of its own.

use std::path::Path;

use anyhow::Result;
use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Deserializer, de};

use crate::ledger::Policy;
use crate::limits::{self, Limit};
use crate::sources::nvml::Card;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub cgroup: Pattern,
    #[serde(default, deserialize_with = "gpu_limits")]
    gpu_memory: Vec<Limit>,
    #[serde(default, deserialize_with = "pinned_limit")]
    pub pinned_memory: Option<u64>,
    #[serde(default)]
    pub watch_pinned: bool,
    #[serde(default)]
    pub on_breach: Policy,
    #[serde(default = "default_grace", deserialize_with = "grace")]
    pub grace: u64,
}

impl Rule {
    /// A limit for a GPU that is not there is left out, since one file may serve many nodes.
    pub fn limits(&self, cards: &[Card]) -> Result<Vec<Option<u64>>> {
        let known: Vec<_> =
            self.gpu_memory.iter().filter(|limit| limit.applies_to(cards)).cloned().collect();
        limits::resolve(&known, cards)
    }

    pub fn names_a_missing_gpu(&self, cards: &[Card]) -> bool {
        !cards.is_empty() && !self.gpu_memory.iter().all(|limit| limit.applies_to(cards))
    }
}

/// A shell pattern. With a `/` it is matched from the top of the hierarchy, and else at any depth.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    pub text: String,
    matcher: GlobMatcher,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let whole = text.trim().trim_end_matches('/');
        let below = whole.strip_prefix("/sys/fs/cgroup/").unwrap_or(whole).trim_start_matches('/');
        if below.is_empty() {
            return Err("expected a pattern such as \"user-*.slice\"".into());
        }
        let anchor = if whole.contains('/') { "" } else { "**/" };
        let glob = GlobBuilder::new(&format!("{anchor}{below}"))
            .literal_separator(true)
            // systemd writes a dash in a unit's name as `\x2d`.
            .backslash_escape(false)
            .build();
        Ok(Self {
            matcher: glob.map_err(|cause| cause.kind().to_string())?.compile_matcher(),
            text,
        })
    }
}

impl Pattern {
    /// `path` is relative to the top of the hierarchy.
    pub fn matches(&self, path: &Path) -> bool {
        !path.as_os_str().is_empty() && self.matcher.is_match(path)
    }
}

/// A size may be written as a string or as a number of bytes.
fn words(value: toml::Value) -> Result<String, String> {
    match value {
        toml::Value::String(text) => Ok(text),
        toml::Value::Integer(bytes) => Ok(bytes.to_string()),
        other => Err(format!("expected a size such as \"8G\", found {}", other.type_str())),
    }
}

fn size<T, E: std::fmt::Display, Wanted: de::Error>(
    value: toml::Value,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<T, Wanted> {
    parse(&words(value).map_err(Wanted::custom)?).map_err(Wanted::custom)
}

fn gpu_limits<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Limit>, D::Error> {
    let values = match toml::Value::deserialize(from)? {
        toml::Value::Array(values) => values,
        one => vec![one],
    };
    values.into_iter().map(|value| size(value, str::parse::<Limit>)).collect()
}

fn pinned_limit<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    size(toml::Value::deserialize(from)?, limits::parse_host_limit).map(Some)
}

fn grace<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    size(toml::Value::deserialize(from)?, limits::parse_grace)
}

const fn default_grace() -> u64 {
    limits::DEFAULT_GRACE_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_with_a_slash_is_anchored() {
        for (pattern, path, matches) in [
            ("user-*.slice", "user.slice/user-7.slice", true),
            ("user-*.slice", "user.slice/user-7.slice/session-1.scope", false),
            ("user.slice/*", "user.slice/user-7.slice", true),
            ("user.slice/*", "user.slice/user-7.slice/session-1.scope", false),
            ("/user-*.slice", "user.slice/user-7.slice", false),
            ("/sys/fs/cgroup/user.slice/", "user.slice", true),
            ("a\\x2db.service", "system.slice/a\\x2db.service", true),
            ("*", "", false),
        ] {
            let found = Pattern::try_from(pattern.to_owned()).unwrap().matches(path.as_ref());
            assert_eq!(found, matches, "{pattern} on {path}");
        }
    }
}
