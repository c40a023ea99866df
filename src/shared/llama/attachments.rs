//! What a model owns beside its weights, and frees before them.

use std::ptr::NonNull;

use llama_cpp_sys_2 as sys;

use super::shim;
use crate::shared::protocol::Namespace;

pub(super) struct Adapter {
    /// `None` in a dry run.
    pub(super) handle: Option<NonNull<sys::llama_adapter_lora>>,
    /// A hash of its file.
    pub(super) namespace: Namespace,
    pub(super) bytes: u64,
}

// SAFETY: llama.cpp only reads an adapter once it is loaded.
unsafe impl Send for Adapter {}
// SAFETY: likewise.
unsafe impl Sync for Adapter {}

impl Drop for Adapter {
    fn drop(&mut self) {
        // SAFETY: it is freed once, while its model is alive.
        self.handle.inspect(|handle| unsafe { sys::llama_adapter_lora_free(handle.as_ptr()) });
    }
}

/// The shim has this model's experts, until it is dropped.
pub(super) struct TakenExperts(pub *const sys::llama_model);

// SAFETY: the pointer is only a key, and the shim locks its list of them.
unsafe impl Send for TakenExperts {}
// SAFETY: as above.
unsafe impl Sync for TakenExperts {}

impl Drop for TakenExperts {
    fn drop(&mut self) {
        // SAFETY: the model outlives this field, and each of its contexts has kept it alive.
        unsafe { shim::lw_experts_free(self.0) }
    }
}
