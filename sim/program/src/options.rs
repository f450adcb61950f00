//! The command line.

use std::{ffi::OsString, time::Duration};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use memwarden_sim_wire::abi::saturate;

use crate::{abi::Settings, model::Card};

const MAX_GPUS: usize = 32;
/// The driver reports sizes as 32-bit numbers of KiB.
const MAX_BYTES: u64 = 2 << 40;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Transport {
    /// FUSE if it works, and else the socket
    Auto,
    /// FUSE files in a private /dev
    Fuse,
    /// No device nodes: only the two libraries reach the driver
    Socket,
    /// Character devices with major 195, seen by the whole machine; for a virtual machine only
    Cuse,
}

/// Runs a command on a simulated NVIDIA GPU: kernel driver, libcuda and NVML.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// Add a GPU with this much memory
    #[arg(long, value_name = "SIZE", default_value = "80G", value_parser = size)]
    gpu: Vec<u64>,
    /// The video memory that each CUDA context takes
    #[arg(long, value_name = "SIZE", default_value = "162M", value_parser = size)]
    context: u64,
    /// Make each allocation of video memory take this much longer
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    delay: u64,
    /// How the command reaches the driver
    #[arg(long, value_enum, default_value = "auto")]
    pub transport: Transport,
    /// The device instance of each GPU, such as 2,0,1 [default: GPU N is instance N]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    instances: Vec<u32>,
    /// The version to report; from 535 to 615, also the ioctl layouts [default: 595.45.04]
    #[arg(long, value_name = "VERSION")]
    driver_version: Option<String>,
    /// Be a 615 driver, which has cgroup limits of its own
    #[arg(long)]
    driver_limits: bool,
    /// Inside a simulation: print the driver's own count as JSON
    #[arg(long, exclusive = true)]
    pub query: bool,
    /// The command and its arguments
    #[arg(required_unless_present = "query", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Options {
    pub fn settings(&self) -> Result<Settings> {
        let count = self.gpu.len();
        ensure!(
            count <= MAX_GPUS,
            "--gpu is given {count} times, but the driver has room for {MAX_GPUS}"
        );
        ensure!(!self.gpu.contains(&0), "--gpu needs a size above zero");
        let in_order: Vec<_> = (0..saturate(count)).collect();
        let instances = if self.instances.is_empty() { &in_order } else { &self.instances };
        ensure!(
            instances.len() == count
                && in_order.iter().all(|instance| instances.contains(instance)),
            "--instances must name each number from 0 to {} once, one for each --gpu",
            count - 1
        );
        let default_version = if self.driver_limits { "615.71.09" } else { "595.45.04" };
        let version = self.driver_version.clone().unwrap_or_else(|| default_version.to_owned());
        ensure!(version.len() < 64, "--driver-version is longer than the driver's 63 bytes");
        let cards = (0..).zip(instances).zip(&self.gpu);
        Ok(Settings {
            cards: cards
                .map(|((minor, &instance), &bytes)| Card::new(minor, instance, bytes))
                .collect(),
            version,
            context_bytes: self.context,
            delay: Duration::from_micros(self.delay),
            has_limits: self.driver_limits,
        })
    }
}

/// Reads `512M`, `512MiB`, `512Mi`, `1.5g`, `2 GB` or bytes. All units are binary.
fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "ki" | "kb" | "kib" => 10,
        "m" | "mi" | "mb" | "mib" => 20,
        "g" | "gi" | "gb" | "gib" => 30,
        "t" | "ti" | "tb" | "tib" => 40,
        _ => return Err("expected a number and a unit, such as 512M or 1.5G".to_owned()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}")
        .parse::<u64>()
        .map_err(|error| format!("bad number: {error}"))?;
    let scale = 10u128.checked_pow(saturate(fraction.len())).ok_or("too many decimals")?;
    match u64::try_from((u128::from(digits) << shift) / scale) {
        Ok(bytes @ ..=MAX_BYTES) if bytes.is_multiple_of(64 << 10) => Ok(bytes),
        Ok(..=MAX_BYTES) => Err("not a multiple of 64 KiB, the driver's smallest page".to_owned()),
        _ => Err("more than the 2 TiB that can be simulated".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_binary_and_bad_ones_say_why() {
        for text in ["1.5g", "1536M", "1536 MiB", "1536mi", "1610612736", "1.50GB "] {
            assert_eq!(size(text), Ok(1536 << 20), "{text}");
        }
        for (text, cause) in [
            ("1x", "unit"),
            ("G", "number"),
            ("1.2.3G", "number"),
            ("100", "64 KiB"),
            ("9T", "2 TiB"),
        ] {
            assert!(size(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
