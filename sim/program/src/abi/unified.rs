//! The ioctls of `/dev/nvidia-uvm`. Their numbers are compared whole and carry no size.

use libc::{EFAULT, ENOSYS};
use memwarden_sim_wire::{
    Object,
    abi::{Fields, status, uvm},
};

use super::{Call, Errno};
use crate::model::Status;

const GPU_ATTRIBUTES_BYTES: usize = 36;

impl Call<'_> {
    pub(super) fn unified(&mut self, request: u32, argument: u64) -> Result<(), Errno> {
        let branch = self.module.branch;
        let (size, status_from_end) = match request {
            uvm::INITIALIZE => (16, 8),
            uvm::REGISTER_GPU => (40, 4),
            uvm::PAGEABLE_MEM_ACCESS => (8, 4),
            uvm::CREATE_EXTERNAL_RANGE => (24, 8),
            uvm::MAP_EXTERNAL => (branch.uvm_map_bytes(), 4),
            uvm::UNMAP_EXTERNAL => (40, 8),
            uvm::FREE => (branch.uvm_free_bytes(), 8),
            _ => return Err(ENOSYS),
        };
        let mut data = self.caller.read(argument, size).ok_or(EFAULT)?;
        let result = self.unified_request(request, &mut data);
        data.put32(size - status_from_end, result.err().unwrap_or(0));
        self.caller.write(argument, &data).ok_or(EFAULT)
    }

    fn unified_request(&self, request: u32, data: &mut [u8]) -> Result<(), Status> {
        let file = self.actor.file;
        let gpu_at =
            |data: &[u8], at| self.gpu_by_uuid(data.array(at)).ok_or(status::INVALID_ARGUMENT);
        match request {
            uvm::REGISTER_GPU => gpu_at(data, 0).map(drop),
            uvm::PAGEABLE_MEM_ACCESS => {
                data[0] = 0;
                Ok(())
            }
            uvm::CREATE_EXTERNAL_RANGE => self.driver().add_range(file, data.u64(0), data.u64(8)),
            uvm::MAP_EXTERNAL => {
                let end = data.len();
                let count = memwarden_sim_wire::abi::index(data.u64(end - 24));
                let entries = data[24..end - 24].chunks_exact(GPU_ATTRIBUTES_BYTES);
                if count > entries.len() {
                    return Err(status::INVALID_ARGUMENT);
                }
                let gpus: Result<Vec<_>, _> =
                    entries.take(count).map(|entry| gpu_at(entry, 0)).collect();
                let object = Object { client: data.u32(end - 12), handle: data.u32(end - 8) };
                self.driver().map(file, (data.u64(0), data.u64(8)), (object, data.u64(16)), &gpus?)
            }
            uvm::UNMAP_EXTERNAL => {
                self.driver().unmap(file, (data.u64(0), data.u64(8)), gpu_at(data, 16)?)
            }
            uvm::FREE => self.driver().free_range(file, data.u64(0)),
            _ => Ok(()),
        }
    }
}
