//! `RM_CONTROL`: which GPUs there are, how full they are, and sharing through descriptors.

use memwarden_sim_wire::{
    Object,
    abi::{Fields, class, control, saturate, status, uuid_text},
};

use super::{Call, object_at};
use crate::model::{Card, FileId, Placement, Status};

/// A control's code. It gets the object that it was sent to, and its parameters.
type Handler<'a> = fn(&Call<'a>, Object, &mut [u8]) -> Result<(), Status>;

/// Writes a UUID in the format that `flags` asks for, and gives its length.
fn put_uuid(out: &mut [u8], card: &Card, flags: u32) -> u32 {
    let binary = flags & 2 != 0;
    let bytes =
        if binary { card.uuid.to_vec() } else { (uuid_text(card.uuid) + "\0").into_bytes() };
    out.put(0, &bytes);
    saturate(bytes.len())
}

impl<'a> Call<'a> {
    pub(super) fn control(&mut self, data: &[u8]) -> Result<(), Status> {
        let (object, command, address) = (object_at(data, 4), data.u32(8), data.u64(16));
        let class = self.driver().class_of(self.actor, object)?;
        let branch = self.module.branch;
        let (size, handler): (usize, Handler<'a>) = match (class, command) {
            (class::CLIENT, control::ATTACHED_IDS) => (128, Self::gpu_ids),
            (class::CLIENT, control::ID_INFO) => (40, Self::id_info),
            (class::CLIENT, control::ID_INFO_V2) => (32, Self::id_info),
            (class::CLIENT, control::UUID_FROM_GPU_ID) => (268, Self::uuid_from_gpu_id),
            (class::CLIENT, control::SET_SHARE_POLICY) => (12, Self::share_client),
            (class::CLIENT, control::SHARE_OBJECT) => (16, Self::share_object),
            (class::CLIENT, control::EXPORT_OBJECT) => (24, Self::export_one),
            (class::CLIENT, control::EXPORT_OBJECTS) => (2128, Self::export_many),
            (class::CLIENT, control::EXPORT_INFO) => {
                (branch.export_info_bytes(), Self::export_info)
            }
            (class::CLIENT, control::IMPORT_OBJECT) => (20, Self::import_one),
            (class::CLIENT, control::IMPORT_OBJECTS) => (652, Self::import_many),
            (class::SUBDEVICE, control::GID_INFO) => (268, Self::gid_info),
            (class::SUBDEVICE, control::FB_INFO_V2) => (branch.fb_info_bytes(), Self::fb_info),
            _ => return Err(status::NOT_SUPPORTED),
        };
        if address == 0 {
            return Err(status::INVALID_ARGUMENT);
        } else if data.u32(24) as usize != size {
            return Err(status::INVALID_PARAM_STRUCT);
        }
        let mut params = self.caller.read(address, size).ok_or(status::INVALID_ADDRESS)?;
        handler(self, object, &mut params)?;
        self.caller.write(address, &params).ok_or(status::INVALID_ADDRESS)
    }

    fn card_by_id(&self, gpu_id: u32) -> Result<&Card, Status> {
        let mut cards = self.module.settings.cards.iter();
        cards.find(|card| card.gpu_id == gpu_id).ok_or(status::INVALID_ARGUMENT)
    }

    fn descriptor(&self, fd: u32) -> Result<FileId, Status> {
        self.caller.control_file(fd).ok_or(status::INVALID_ARGUMENT)
    }

    #[expect(clippy::unnecessary_wraps, reason = "it has to be a Handler")]
    fn gpu_ids(&self, _: Object, params: &mut [u8]) -> Result<(), Status> {
        params.fill(0xff);
        for card in &self.module.settings.cards {
            params.put32(card.instance as usize * 4, card.gpu_id);
        }
        Ok(())
    }

    fn id_info(&self, _: Object, params: &mut [u8]) -> Result<(), Status> {
        let card = self.card_by_id(params.u32(0))?;
        // Both versions end with sliStatus, boardId, gpuInstance and numaId.
        let end = params.len();
        params.put32(4, 0).put32(8, card.instance).put32(12, 0).put32(end - 16, 0);
        params.put32(end - 12, card.gpu_id).put32(end - 8, card.instance).put32(end - 4, u32::MAX);
        Ok(())
    }

    fn uuid_from_gpu_id(&self, _: Object, params: &mut [u8]) -> Result<(), Status> {
        let (card, flags) = (self.card_by_id(params.u32(0))?, params.u32(4));
        let length = put_uuid(&mut params[8..], card, flags);
        params.put32(264, length);
        Ok(())
    }

    fn gid_info(&self, subdevice: Object, params: &mut [u8]) -> Result<(), Status> {
        let (gpu, flags) = (self.driver().gpu_of(self.actor, subdevice)?, params.u32(4));
        let length = put_uuid(&mut params[12..], &self.module.settings.cards[gpu], flags);
        params.put32(8, length);
        Ok(())
    }

    fn fb_info(&self, subdevice: Object, params: &mut [u8]) -> Result<(), Status> {
        let gpu = self.driver().gpu_of(self.actor, subdevice)?;
        let end = 4 + 8 * params.u32(0) as usize;
        for entry in params.get_mut(4..end).ok_or(status::INVALID_ARGUMENT)?.chunks_exact_mut(8) {
            let bytes = match entry.u32(0) {
                0x7..=0xa | 0x20 => self.module.settings.cards[gpu].total_bytes,
                0x16 => self.driver().free_bytes(gpu),
                0x10 | 0x1e => 0,
                _ => return Err(status::INVALID_ARGUMENT),
            };
            entry.put32(4, saturate(bytes >> 10));
        }
        Ok(())
    }

    fn share_client(&self, client: Object, _: &mut [u8]) -> Result<(), Status> {
        self.driver().share(self.actor, client)
    }

    fn share_object(&self, client: Object, params: &mut [u8]) -> Result<(), Status> {
        self.driver().share(self.actor, Object { handle: params.u32(0), ..client })
    }

    fn export_one(&self, client: Object, params: &mut [u8]) -> Result<(), Status> {
        let (target, handle) = (self.descriptor(params.u32(16))?, params.u32(12));
        let mut driver = self.driver();
        if handle == 0 || driver.export_info(target).is_some() {
            return Err(status::INVALID_ARGUMENT);
        }
        driver.export(
            self.actor,
            Object { handle: params.u32(4), ..client },
            target,
            1,
            0,
            &[handle],
        )
    }

    fn export_many(&self, client: Object, params: &mut [u8]) -> Result<(), Status> {
        let target = self.descriptor(params.u32(0))?;
        let list = params[76..2124].get(..4 * usize::from(params.u16(2124)));
        let list = list.ok_or(status::INVALID_ARGUMENT)?;
        let handles: Vec<_> = list.chunks_exact(4).map(|handle| handle.u32(0)).collect();
        let (device, first) = (Object { handle: params.u32(4), ..client }, params.u16(2126).into());
        self.driver().export(self.actor, device, target, params.u16(8), first, &handles)
    }

    fn export_info(&self, _: Object, params: &mut [u8]) -> Result<(), Status> {
        let file = self.descriptor(params.u32(0))?;
        let (gpu, capacity) = self.driver().export_info(file).ok_or(status::INVALID_ARGUMENT)?;
        let capacity_at = params.len() - 68;
        params
            .put32(4, self.module.settings.cards[gpu].instance)
            .put(capacity_at, &capacity.to_le_bytes());
        Ok(())
    }

    fn import_one(&self, client: Object, params: &mut [u8]) -> Result<(), Status> {
        let source = self.descriptor(params.u32(0))?;
        let place =
            Placement { client: client.client, parent: params.u32(12), handle: params.u32(16) };
        let imported = self.driver().import(self.actor, place, source, 0)?;
        params.put32(16, imported.ok_or(status::INVALID_ARGUMENT)?.0);
        Ok(())
    }

    /// Imports all or nothing.
    fn import_many(&self, client: Object, params: &mut [u8]) -> Result<(), Status> {
        let source = self.descriptor(params.u32(0))?;
        let (count, first) = (usize::from(params.u16(648)), usize::from(params.u16(650)));
        if count > 128 {
            return Err(status::INVALID_ARGUMENT);
        }
        let (mut driver, mut made) = (self.driver(), Vec::new());
        for at in 0..count {
            let handle = params.u32(8 + 4 * at);
            let place = Placement { client: client.client, parent: params.u32(4), handle };
            params[520 + at] = match driver.import(self.actor, place, source, first + at) {
                Ok(None) => 0,
                Ok(Some((handle, class))) => {
                    made.push(handle);
                    params.put32(8 + 4 * at, handle);
                    match class {
                        class::VIDEO_MEMORY => 1,
                        class::MULTICAST => 4,
                        _ => 2,
                    }
                }
                Err(status) => {
                    for handle in made {
                        driver.free(self.actor, Object { handle, ..client })?;
                    }
                    return Err(status);
                }
            };
        }
        Ok(())
    }
}
