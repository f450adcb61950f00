//! Writes Kubernetes Events on pods, so that `kubectl describe pod` shows a refusal or a kill.
//!
//! It only ever creates Events, and never reads from the API server.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::tls::{self, PemItem, RootCerts, TlsConfig};

use crate::Pod;

/// One container gets one Event for each reason in this time.
const WINDOW: Duration = Duration::from_mins(1);

/// The whole node sends no more than this in a window, for each reason.
const MOST_IN_WINDOW: usize = 60;

/// The bound of `events.k8s.io`, less room for the count of those left out.
const LONGEST_MESSAGE: usize = 960;

pub struct Incident {
    pub pod: Pod,
    pub reason: &'static str,
    pub message: String,
    pub time: jiff::Timestamp,
}

/// When each container's last Event for each reason was let through, and how many came since.
#[derive(Default)]
pub struct Limiter(BTreeMap<(Pod, &'static str), (Instant, u64)>);

impl Limiter {
    /// Lets an incident through, with the number of like ones that were held back before it.
    pub fn admit(&mut self, incident: &Incident, now: Instant) -> Option<u64> {
        let is_recent = |at: Instant| now.duration_since(at) < WINDOW;
        self.0.retain(|_, (at, _)| now.duration_since(*at) < 10 * WINDOW);
        let recent =
            self.0.iter().filter(|(key, (at, _))| key.1 == incident.reason && is_recent(*at));
        let is_full = recent.count() >= MOST_IN_WINDOW;
        let key = (incident.pod.clone(), incident.reason);
        match self.0.get_mut(&key) {
            Some((at, held)) if is_full || is_recent(*at) => {
                *held += 1;
                None
            }
            None if is_full => None,
            _ => Some(self.0.insert(key, (now, 0)).map_or(0, |(_, held)| held)),
        }
    }
}

impl Incident {
    fn event(&self, held: u64) -> Value {
        let Pod { namespace, name, container, uid } = &self.pod;
        let mut message =
            self.message[..self.message.floor_char_boundary(LONGEST_MESSAGE)].to_owned();
        if held > 0 {
            let _ = write!(message, " ({held} more since the last Event)");
        }
        let (time, node) = (format!("{:.0}", self.time), env::var("NODE_NAME").unwrap_or_default());
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "memwarden-", "namespace": namespace},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": namespace,
                "name": name,
                "uid": uid,
                "fieldPath": format!("spec.containers{{{container}}}"),
            },
            "type": "Warning",
            "reason": self.reason,
            "message": message,
            "count": 1,
            "firstTimestamp": time,
            "lastTimestamp": time,
            "source": {"component": "memwarden", "host": node},
            "reportingComponent": "memwarden",
            "reportingInstance": node,
        })
    }

    /// The credentials are read each time, because the kubelet replaces them.
    pub fn post(&self, held: u64, service_account: &Path) -> Result<()> {
        let read = |name| {
            let path = service_account.join(name);
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let (authority, token) = (read("ca.crt")?, read("token")?);
        let roots = tls::parse_pem(authority.as_bytes()).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        #[expect(
            deprecated,
            reason = "ring lacks only post-quantum keys, and aws-lc is slow to build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(RootCerts::from(roots));
        let client = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(Duration::from_secs(10)))
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .build();
        let mut response = client
            .new_agent()
            .post(format!("{}/api/v1/namespaces/{}/events", server()?, self.pod.namespace))
            .header("Authorization", format!("Bearer {}", token.trim()))
            .content_type("application/json")
            .send(self.event(held).to_string())?;
        let answer = response.body_mut().read_to_string().unwrap_or_default();
        let answer: Value = serde_json::from_str(&answer).unwrap_or_default();
        let (status, cause) = (response.status(), answer["message"].as_str().unwrap_or_default());
        ensure!(status.is_success(), "the API server says {status}: {cause}");
        Ok(())
    }
}

/// The address that the kubelet gives every pod.
fn server() -> Result<String> {
    let [host, port] = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"]
        .map(|name| env::var(name).with_context(|| format!("cannot read ${name}")));
    let (host, port) = (host?, port?);
    Ok(if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn incident(pod: usize, reason: &'static str) -> Incident {
        let pod = Pod { name: pod.to_string(), ..Pod::default() };
        Incident { pod, reason, message: "é".repeat(1000), time: jiff::Timestamp::UNIX_EPOCH }
    }

    #[test]
    fn a_storm_gives_one_event_a_minute_and_is_counted() {
        let (mut limiter, start) = (Limiter::default(), Instant::now());
        let times = (0..150).map(|second| start + Duration::from_secs(second));
        let sent: Vec<_> =
            times.filter_map(|now| limiter.admit(&incident(0, "Refused"), now)).collect();
        assert_eq!(sent, [0, 59, 59]);
        let event = incident(0, "Refused").event(u64::MAX);
        let message = event["message"].as_str().unwrap();
        assert!(
            message.len() <= 1024 && message.ends_with("more since the last Event)"),
            "{message}"
        );
    }

    #[test]
    fn many_pods_share_one_bound_and_refusals_never_hide_a_kill() {
        let (mut limiter, now) = (Limiter::default(), Instant::now());
        let sent = (0..1000).filter_map(|pod| limiter.admit(&incident(pod, "Refused"), now));
        assert_eq!(sent.count(), MOST_IN_WINDOW);
        assert_eq!(limiter.admit(&incident(0, "Killed"), now), Some(0));
        assert_eq!(limiter.admit(&incident(999, "Refused"), now + WINDOW), Some(0));
    }
}
