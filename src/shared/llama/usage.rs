//! llama.cpp's own account of the bytes that a model and its context take on each device.

use std::ffi::{CStr, c_char, c_void};

use super::handle::Handle;
use super::{Context, Layout, Model, shim};
use crate::shared::protocol::{DeviceUsage, HOST};

impl Context {
    /// The host comes first.
    pub fn usage(&self) -> Vec<DeviceUsage> {
        let mut devices = self.handle.usage();
        if self.layout == Layout::Opaque {
            devices.iter_mut().for_each(|device| device.fixed_state_bytes = 0);
        }
        // An adapter's parts lie beside the layers that they change.
        if let Some(most) = devices.iter_mut().max_by_key(|device| device.weights_bytes) {
            most.weights_bytes += self.model.adapter_bytes();
        }
        if let Some(projector) = &self.model.projector_usage {
            DeviceUsage::named(&mut devices, &projector.name).weights_bytes +=
                projector.weights_bytes;
        }
        if let Some(mut head) = self.head().map(|head| head.context.usage()) {
            if self.model.has_own_head() {
                head.iter_mut().for_each(|device| device.weights_bytes = 0);
            }
            DeviceUsage::add_drafter(&mut devices, head);
        }
        devices.retain(|device| device.total_bytes() > 0);
        devices[1..].sort_by(|a, b| a.name.cmp(&b.name));
        devices
    }
}

impl Model {
    /// As `weights_bytes`, what decoding one token reads on each device.
    pub fn weights_read(&self) -> Vec<DeviceUsage> {
        let mut devices = Vec::new();
        // SAFETY: the model is alive, and `add` gets the vector that it expects.
        unsafe { shim::lw_weights_read(self.as_ptr(), Some(add), (&raw mut devices).cast()) };
        devices
    }
}

impl Handle {
    pub(super) fn usage(&self) -> Vec<DeviceUsage> {
        let mut devices = Vec::new();
        // llama.cpp leaves its buffer for logits out of the account.
        DeviceUsage::named(&mut devices, HOST).compute_bytes = self.logits_bytes();
        // SAFETY: the handle is alive, and `add` gets the vector that it expects.
        unsafe { shim::lw_memory_usage(self.as_ptr(), Some(add), (&raw mut devices).cast()) };
        devices
    }
}

unsafe extern "C" fn add(target: *mut c_void, device: *const c_char, bytes: shim::lw_usage) {
    // SAFETY: `target` is its caller's vector, and `device` is null or a C string.
    let (devices, name) = unsafe {
        let name =
            if device.is_null() { HOST.into() } else { CStr::from_ptr(device).to_string_lossy() };
        (&mut *target.cast::<Vec<DeviceUsage>>(), name)
    };
    let usage = DeviceUsage::named(devices, &name);
    usage.weights_bytes += bytes.weights as u64;
    usage.compute_bytes += bytes.compute as u64;
    usage.kv_bytes += bytes.kv as u64;
    usage.fixed_state_bytes += (bytes.kv - bytes.rows) as u64;
    usage.overhead_bytes += bytes.overhead as u64;
    usage.reserve_bytes += bytes.reserve as u64;
    usage.expert_cache_bytes += bytes.expert_cache as u64;
    usage.cacheable_bytes += bytes.experts as u64;
}
