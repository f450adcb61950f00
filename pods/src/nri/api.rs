//! The few fields of ttrpc's and NRI's messages that the plugin uses.
//!
//! The numbers are those of `pkg/api/api.proto` in containerd/nri.

use std::collections::BTreeMap;

use prost::Message;

use crate::container::{self, Mount};

pub const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";

pub const CREATE_CONTAINER: i32 = 4;
pub const START_CONTAINER: i32 = 6;
pub const POST_START_CONTAINER: i32 = 7;
pub const REMOVE_CONTAINER: i32 = 11;

pub const STATE_PAUSED: i32 = 2;
pub const STATE_RUNNING: i32 = 3;

/// gRPC's status codes.
pub const FAILED_PRECONDITION: i32 = 9;
pub const UNIMPLEMENTED: i32 = 12;

#[derive(PartialEq, Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes, tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(PartialEq, Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(bytes, tag = "2")]
    pub payload: Vec<u8>,
}

#[derive(PartialEq, Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub index: String,
}

#[derive(Message)]
pub struct Subscription {
    /// Bit N stands for event N + 1.
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Message)]
pub struct Synchronize {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<Pod>,
    #[prost(message, repeated, tag = "2")]
    pub containers: Vec<Container>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Message)]
pub struct Synchronized {
    #[prost(bool, tag = "2")]
    pub more: bool,
}

/// The request of every method that is about one container.
#[derive(Message)]
pub struct Subject {
    #[prost(message, required, tag = "1")]
    pub pod: Pod,
    #[prost(message, required, tag = "2")]
    pub container: Container,
}

/// How runtimes before NRI 0.12 send every event but the creation.
#[derive(Message)]
pub struct StateChange {
    #[prost(int32, tag = "1")]
    pub event: i32,
    #[prost(message, required, tag = "2")]
    pub pod: Pod,
    #[prost(message, required, tag = "3")]
    pub container: Container,
}

#[derive(Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub pod_id: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(int32, tag = "4")]
    pub state: i32,
    /// A variable that is filled from a Secret need not be UTF-8.
    #[prost(bytes, repeated, tag = "8")]
    pub environment: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "9")]
    pub mounts: Vec<Mount>,
    #[prost(message, required, tag = "11")]
    pub linux: Linux,
    #[prost(uint32, tag = "12")]
    pub pid: u32,
    #[prost(message, repeated, tag = "20")]
    pub cdi_devices: Vec<Device>,
}

#[derive(Message)]
pub struct Linux {
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Device>,
}

/// Both kinds of device start with their name.
#[derive(Message)]
pub struct Device {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub struct Created {
    #[prost(message, optional, tag = "1")]
    pub adjustment: Option<Adjustment>,
}

/// A destination or a name that starts with `-` removes the entry.
#[derive(Message)]
pub struct Adjustment {
    #[prost(message, repeated, tag = "3")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    pub environment: Vec<Variable>,
}

#[derive(Message)]
pub struct Variable {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

impl Container {
    pub fn within(self, pod: &Pod) -> container::Container {
        let devices = self.linux.devices.into_iter().chain(self.cdi_devices);
        container::Container {
            id: self.id,
            pod: Some(container::Pod {
                namespace: pod.namespace.clone(),
                name: pod.name.clone(),
                container: self.name,
                uid: pod.uid.clone(),
            }),
            annotations: pod.annotations.clone(),
            environment: container::environment(&self.environment),
            mounts: self.mounts,
            devices: devices.map(|device| device.name).collect(),
            pid: self.pid,
        }
    }
}
