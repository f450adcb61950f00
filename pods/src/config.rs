//! The `[containers]` table of the config file.

use std::path::PathBuf;

use serde::{Deserialize, Deserializer, de};

/// By default no runtime and no Kubernetes API is contacted.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where the runtime listens for NRI plugins.
    pub nri_socket: Option<PathBuf>,
    /// Holds the files that containers mount. The runtime must know it by the same path.
    #[serde(deserialize_with = "absolute")]
    pub library_folder: PathBuf,
    /// Their containers are shown, and have no limit.
    #[serde(deserialize_with = "namespaces")]
    pub exempt_namespaces: Vec<String>,
    /// Their containers are held to their limits even while the node is in audit mode.
    #[serde(deserialize_with = "namespaces")]
    pub enforced_namespaces: Vec<String>,
    /// Whether an enforced container gets the preload in place of HAMi's library.
    pub replace_hami: bool,
    /// Whether refusals and kills become Events, at the API server that the environment names.
    pub kubernetes_events: bool,
    /// Holds that server's `ca.crt`, and a `token`.
    pub service_account: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            nri_socket: None,
            library_folder: "/var/lib/memwarden/lib".into(),
            exempt_namespaces: Vec::new(),
            enforced_namespaces: Vec::new(),
            replace_hami: false,
            kubernetes_events: false,
            service_account: "/var/run/secrets/kubernetes.io/serviceaccount".into(),
        }
    }
}

fn absolute<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    Some(PathBuf::deserialize(from)?)
        .filter(|path| path.is_absolute())
        .ok_or_else(|| de::Error::custom("the path must start with /"))
}

/// A name that no namespace can have, such as a pattern, would silently match nothing.
fn namespaces<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(from)?;
    let is_allowed = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-';
    match names.iter().find(|name| name.is_empty() || !name.bytes().all(is_allowed)) {
        Some(name) => Err(de::Error::custom(format!(
            "{name:?} is not a namespace, whose name has only a-z, 0-9 and -"
        ))),
        None => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_value_that_could_never_work_is_an_error() {
        for (table, cause) in [
            (json!({"exempt_namespaces": ["team-*"]}), "\"team-*\" is not a namespace"),
            (json!({"enforced_namespaces": ["a, b"]}), "\"a, b\" is not a namespace"),
            (json!({"library_folder": "lib"}), "must start with /"),
        ] {
            let message = from_value::<Config>(table).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
