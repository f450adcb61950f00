//! What the containerd of the end-to-end tests never sends.

use std::cell::Cell;

use memwarden_protocol::uuid::Uuid;
use tempfile::TempDir;

use super::*;
use crate::{Card, Node, Supply, Tenant};

/// Counts how often it is asked about the node.
struct Fake(Cell<usize>, TempDir);

impl Monitor for Fake {
    fn node(&self) -> Result<Node> {
        self.0.set(self.0.get() + 1);
        Ok(Node {
            enforces: true,
            cards: vec![Card { uuid: Uuid::default(), total_bytes: 1 << 33 }],
        })
    }

    fn bind(&self, tenant: Tenant) -> Result<()> {
        panic!("{tenant:?} has no cgroup");
    }

    fn supply(&self) -> Result<Supply> {
        Ok(Supply { library: "/library".into(), clients: "/clients".into() })
    }
}

impl Fake {
    fn new() -> Self {
        Self(Cell::new(0), tempfile::tempdir().unwrap())
    }

    fn plugin(&self) -> Plugin<'_, Self> {
        Plugin::new(self, Config { library_folder: self.1.path().into(), ..Config::default() })
    }
}

fn subject(id: &str) -> api::Subject {
    let environment = [&b"NVIDIA_VISIBLE_DEVICES=all"[..], b"SECRET=\xff"].map(Into::into).into();
    let annotations = [("gpu-memory".into(), "1024".into())].into();
    let (id, pod_id, state) = (id.into(), "p".into(), api::STATE_RUNNING);
    api::Subject {
        pod: api::Pod { id: "p".into(), annotations, ..Default::default() },
        container: api::Container { id, pod_id, state, environment, ..Default::default() },
    }
}

fn call(plugin: &mut Plugin<Fake>, method: &str, payload: &impl Message) -> api::Response {
    let (method, payload) = (method.into(), payload.encode_to_vec());
    plugin.answer(&api::Request { method, payload, ..Default::default() }).unwrap()
}

#[test]
fn newer_runtimes_have_a_method_for_each_event() {
    let fake = Fake::new();
    let (mut plugin, list) = (fake.plugin(), fake.1.path().join("lists/abc"));
    let created = call(&mut plugin, "CreateContainer", &subject("abc")).payload;
    let mut started = subject("abc");
    started.container.mounts = api::Created::decode(&*created).unwrap().adjustment.unwrap().mounts;
    assert!(list.exists());
    let refusal = call(&mut plugin, "StartContainer", &started).status.unwrap().message;
    assert!(refusal.starts_with("memwarden: cannot read /proc/0/cgroup"), "{refusal}");
    assert_eq!(call(&mut plugin, "RemoveContainer", &started).status, None);
    assert!(!list.exists());
    assert_eq!(call(&mut plugin, "Later", &started).status.unwrap().code, api::UNIMPLEMENTED);
}

#[test]
fn a_listing_may_come_in_pieces_with_a_container_before_its_pod() {
    let fake = Fake::new();
    let mut plugin = fake.plugin();
    for id in ["abc", "gone"] {
        call(&mut plugin, "CreateContainer", &subject(id));
    }
    let api::Subject { pod, container } = subject("abc");
    for (pods, containers, more) in [(vec![], vec![container], true), (vec![pod], vec![], false)] {
        assert!(!plugin.is_synchronized && !plugin.adopt());
        let reply = call(&mut plugin, "Synchronize", &api::Synchronize { pods, containers, more });
        assert_eq!(api::Synchronized::decode(&*reply.payload).unwrap().more, more);
    }
    assert!(plugin.is_synchronized && plugin.adopt() && !plugin.adopt());
    assert_eq!(fake.0.get(), 3);
    let kept = ["abc", "gone"].map(|id| fake.1.path().join("lists").join(id).exists());
    assert_eq!(kept, [true, false]);
}

#[test]
fn an_id_is_never_a_path() {
    let fake = Fake::new();
    let refusal = call(&mut fake.plugin(), "CreateContainer", &subject("../x")).status.unwrap();
    assert!(refusal.message.contains("not a container's id"), "{refusal:?}");
}

/// Requests of up to 200 bytes, with up to three of them changed.
#[test]
fn a_fuzzed_request_is_answered_or_ends_the_connection() {
    let (fake, mut random, mut answers) = (Fake::new(), fastrand::Rng::with_seed(3), 0);
    let mut plugin = fake.plugin();
    let methods = ["CreateContainer", "StartContainer", "Synchronize", "StateChange", "Configure"];
    for call in 0..10_000 {
        let (method, payload) = (methods[call as usize % 5].into(), subject("abc").encode_to_vec());
        let mut message = api::Request { method, payload, ..Default::default() }.encode_to_vec();
        for _ in 0..random.u8(1..=3) {
            let at = random.usize(..message.len());
            message[at] = random.u8(..);
        }
        if let Ok(reply) = receive(&mut plugin, &Frame { channel: Channel::Runtime, call, message })
        {
            let reply = reply.unwrap();
            assert_eq!((reply.channel, reply.call), (Channel::Runtime, call));
            api::Response::decode(&*reply.message).unwrap();
            answers += 1;
        }
    }
    assert!((1000..9000).contains(&answers), "{answers} were answered");
}
