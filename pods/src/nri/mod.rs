//! The NRI plugin, through which containerd and CRI-O let us at each container before it runs.
//!
//! The runtime allows two seconds for an answer, and after that goes on without the plugin.

mod adjust;
mod api;
mod plugin;
#[cfg(test)]
mod tests;
mod wire;

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use prost::Message;

use self::plugin::Plugin;
use self::wire::{Channel, Decoder, Frame};
use crate::{Config, Monitor};

/// The name that a runtime's `required_plugins` takes.
const NAME: &str = "memwarden";

/// Plugins run in this order. A late one sees the devices and the limits that others have added.
const INDEX: &str = "90";

/// How often an idle plugin looks at its config and its strays.
const TICK: Duration = Duration::from_millis(500);

/// Is the plugin on `socket` until the config names another. `ready` is called once new containers
/// come through it.
pub fn serve(
    mut socket: UnixStream,
    monitor: &impl Monitor,
    config: impl Fn() -> Config,
    ready: impl FnOnce(),
) -> Result<()> {
    let (mut plugin, mut decoder) = (Plugin::new(monitor, config()), Decoder::default());
    let (address, mut ready) = (plugin.config.nri_socket.clone(), Some(ready));
    let request = api::Request {
        service: api::RUNTIME_SERVICE.into(),
        method: "RegisterPlugin".into(),
        payload: api::Registration { name: NAME.into(), index: INDEX.into() }.encode_to_vec(),
    };
    let frame = Frame { channel: Channel::Plugin, call: 1, message: request.encode_to_vec() };
    socket.set_write_timeout(Some(Duration::from_secs(10)))?;
    socket.write_all(&frame.encode()?)?;

    let mut buffer = vec![0; 64 << 10];
    while plugin.config.nri_socket == address {
        socket.set_read_timeout(Some(if plugin.adopt() {
            Duration::from_millis(1)
        } else {
            TICK
        }))?;
        match socket.read(&mut buffer) {
            Ok(0) => bail!("the runtime has hung up"),
            Ok(length) => decoder.push(&buffer[..length]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        plugin.config = config();
        while let Some(frame) = decoder.pop()? {
            if let Some(reply) = receive(&mut plugin, &frame)? {
                socket.write_all(&reply.encode()?).context("the runtime has hung up")?;
            }
        }
        ready.take_if(|_| plugin.is_synchronized).map(|ready| ready());
    }
    Ok(())
}

fn receive(plugin: &mut Plugin<impl Monitor>, frame: &Frame) -> Result<Option<Frame>> {
    let message = frame.message.as_slice();
    if frame.channel == Channel::Plugin {
        return match api::Response::decode(message)?.status {
            Some(status) if status.code != 0 => bail!("the runtime refuses: {}", status.message),
            _ => Ok(None),
        };
    }
    let response = plugin.answer(&api::Request::decode(message)?)?;
    Ok(Some(Frame { message: response.encode_to_vec(), ..*frame }))
}
