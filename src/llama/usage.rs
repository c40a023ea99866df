//! llama.cpp's own account of the bytes that a model and its context take on each device.

use std::ffi::{CStr, c_char, c_void};

use super::{Context, Layout, shim};
use crate::protocol::{DeviceUsage, HOST};

impl Context {
    /// The host comes first.
    pub fn usage(&self) -> Vec<DeviceUsage> {
        // llama.cpp leaves its buffer for logits out of the account.
        let logits = self.vocab_size * self.logit_rows * size_of::<f32>();
        let host = DeviceUsage {
            name: HOST.into(),
            compute_bytes: logits as u64,
            ..DeviceUsage::default()
        };
        let mut devices = vec![host];
        // SAFETY: the handle is alive, and `add` gets the vector that it expects.
        unsafe { shim::lw_memory_usage(self.handle.as_ptr(), add, (&raw mut devices).cast()) };
        if self.layout == Layout::Opaque {
            devices.iter_mut().for_each(|device| device.fixed_state_bytes = 0);
        }
        devices.retain(|device| device.total_bytes() > 0);
        devices[1..].sort_by(|a, b| a.name.cmp(&b.name));
        devices
    }
}

unsafe extern "C" fn add(
    target: *mut c_void,
    device: *const c_char,
    weights: usize,
    kv: usize,
    rows: usize,
    compute: usize,
) {
    // SAFETY: `target` is the vector in `usage`, and `device` is null or a C string.
    let (devices, name) = unsafe {
        let name =
            if device.is_null() { HOST.into() } else { CStr::from_ptr(device).to_string_lossy() };
        (&mut *target.cast::<Vec<DeviceUsage>>(), name)
    };
    let at = devices.iter().position(|known| known.name == name).unwrap_or_else(|| {
        devices.push(DeviceUsage { name: name.into_owned(), ..DeviceUsage::default() });
        devices.len() - 1
    });
    devices[at].weights_bytes += weights as u64;
    devices[at].compute_bytes += compute as u64;
    devices[at].kv_bytes += kv as u64;
    devices[at].fixed_state_bytes += (kv - rows) as u64;
}
