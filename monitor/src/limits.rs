//! Limits as users write them, and what they come to on the node's GPUs.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use memwarden_protocol::size::{Size, SizeError};
use memwarden_protocol::{MIB, hami};
use serde::{Deserialize, Serialize};

use crate::ledger::Gpu;
use crate::sources::nvml::Card;

/// `[GPU=]SIZE`, checked as far as that can be without the cards.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    gpu: Option<String>,
    size: String,
}

impl FromStr for Limit {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let (gpu, size) =
            text.split_once('=').map_or((None, text), |(gpu, size)| (Some(gpu.trim()), size));
        Size::parse_limit(size.as_bytes())?;
        Ok(Self { gpu: gpu.map(Into::into), size: size.into() })
    }
}

impl Limit {
    pub fn applies_to(&self, cards: &[Card]) -> bool {
        self.gpu.as_deref().is_none_or(|name| find(cards, name).is_ok())
    }
}

pub const DEFAULT_GRACE_BYTES: u64 = 256 * MIB;

/// A limit on host memory, where a share of the card means nothing.
pub fn parse_host_limit(text: &str) -> Result<u64, SizeError> {
    Size::parse_limit(text.as_bytes())?.bytes()
}

pub fn parse_grace(text: &str) -> Result<u64, SizeError> {
    Size::parse(text.as_bytes())?.bytes()
}

fn find(cards: &[Card], name: &str) -> Result<Gpu> {
    let is_named = |(index, card): &(Gpu, &Card)| {
        name.parse() == Ok(*index) || card.uuid_text.eq_ignore_ascii_case(name)
    };
    cards.iter().enumerate().find(is_named).map(|(index, _)| index).with_context(|| {
        let known: Vec<_> =
            cards.iter().enumerate().map(|(i, card)| format!("{i} ({})", card.uuid_text)).collect();
        format!("there is no GPU {name:?}; this node has {}", known.join(", "))
    })
}

/// The limit on each card. One that names its GPU beats one that does not, in any order.
pub fn resolve(limits: &[Limit], cards: &[Card]) -> Result<Vec<Option<u64>>> {
    let mut sizes = std::collections::HashMap::new();
    for limit in limits {
        let gpu = limit.gpu.as_deref().map(|name| find(cards, name)).transpose()?;
        let size = Size::parse_limit(limit.size.as_bytes())?;
        if sizes.insert(gpu, size).is_some_and(|before| before != size) {
            bail!(
                "there are two different limits for {}",
                gpu.map_or("each GPU".into(), |gpu| format!("GPU {gpu}"))
            );
        }
    }
    let on = |(gpu, card): (Gpu, &Card)| {
        let bytes =
            sizes.get(&Some(gpu)).or(sizes.get(&None)).map(|size| size.of(card.total_bytes));
        ensure!(bytes.is_none_or(|bytes| bytes >= MIB), "that share of GPU {gpu} is under 1 MiB");
        Ok(bytes)
    };
    cards.iter().enumerate().map(on).collect()
}

/// The variables of HAMi and of NVIDIA's container runtime that bear on a limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Environment(Vec<(String, String)>);

impl Environment {
    pub fn of_this_process() -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let all = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self(
            all.filter(|(name, _)| name.starts_with("CUDA_DEVICE_") || name == hami::DEVICE_LIST)
                .collect(),
        )
    }

    pub fn limits(&self) -> Result<hami::Limits> {
        let mut limits = hami::Limits::default();
        for (name, value) in &self.0 {
            limits
                .read(name.as_bytes(), value.as_bytes())
                .map_err(|cause| anyhow!("{name}={value:?}: {cause}"))?;
        }
        Ok(limits)
    }

    /// The name of a variable that asks for a compute limit.
    pub fn compute_limit(&self) -> Option<&str> {
        let found = self
            .0
            .iter()
            .find(|(name, value)| hami::limits_compute(name.as_bytes(), value.as_bytes()));
        found.map(|(name, _)| name.as_str())
    }

    pub fn resolve(&self, cards: &[Card]) -> Result<Vec<Option<u64>>> {
        let (limits, count) = (self.limits()?, u32::try_from(cards.len())?);
        let list =
            self.0.iter().find(|(name, _)| name == hami::DEVICE_LIST).map_or("", |(_, list)| list);
        let on = |(index, card): (u32, &Card)| {
            limits.on(hami::Card { uuid: card.uuid, index, count }, list.as_bytes())
        };
        Ok((0..).zip(cards).map(on).collect())
    }
}

#[cfg(test)]
mod tests {
    use memwarden_protocol::uuid::Uuid;

    use super::*;

    fn on_two_cards(texts: &[&str]) -> Result<Vec<Option<u64>>, String> {
        let card = |name: &str| Card {
            uuid: Uuid::default(),
            uuid_text: name.into(),
            name: None,
            total_bytes: 8 << 30,
            has_mig: false,
            is_lost: false,
        };
        let limits: Vec<Limit> = texts.iter().map(|text| text.parse().unwrap()).collect();
        resolve(&limits, &[card("GPU-a"), card("GPU-b")]).map_err(|error| error.to_string())
    }

    #[test]
    fn a_named_gpu_beats_the_general_limit() {
        assert_eq!(on_two_cards(&["gpu-B=25%", "1G"]), Ok(vec![Some(1 << 30), Some(2 << 30)]));
        assert_eq!(on_two_cards(&["1=1G"]), Ok(vec![None, Some(1 << 30)]));
    }

    #[test]
    fn an_unknown_gpu_or_a_contradiction_is_an_error() {
        assert_eq!(
            on_two_cards(&["2=1G"]).unwrap_err(),
            "there is no GPU \"2\"; this node has 0 (GPU-a), 1 (GPU-b)"
        );
        assert_eq!(
            on_two_cards(&["0=1G", "GPU-a=2G"]).unwrap_err(),
            "there are two different limits for GPU 0"
        );
    }
}
