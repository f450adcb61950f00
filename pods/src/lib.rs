//! Brings the preload and a limit into containers.

/// The `[containers]` table of the config file.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}
