//! LoRA adapters: small changes to a model's weights, of which a step applies one or none.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};

use anyhow::{Context as _, Result, ensure};
use llama_cpp_sys_2 as sys;

use super::attachments::Adapter;
use super::backend::explained;
use super::{Context, Model, Reading, shim};
use crate::shared::files;
use crate::shared::protocol::Namespace;

impl Model {
    /// Before any context is made, since each adapter makes its graphs longer.
    pub fn add_adapter(&mut self, path: &Path) -> Result<()> {
        let load = || {
            let content = files::map(path)?;
            let mut adapter = Adapter {
                handle: None,
                namespace: Namespace::default(),
                bytes: content.len() as u64,
            };
            if self.reading() == Reading::Whole {
                blake3::Hasher::new().update(&content).finalize_xof().fill(&mut adapter.namespace);
                let name = CString::new(path.as_os_str().as_bytes())?;
                let handle = explained(|| {
                    // SAFETY: the model is alive, and the string outlives the call.
                    NonNull::new(unsafe {
                        sys::llama_adapter_lora_init(self.as_ptr(), name.as_ptr())
                    })
                })?;
                adapter.handle = Some(handle);
                // SAFETY: the adapter is alive.
                let invocation =
                    unsafe { sys::llama_adapter_get_alora_n_invocation_tokens(handle.as_ptr()) };
                ensure!(
                    invocation == 0,
                    "it is an activated LoRA, which holds for only part of a prompt"
                );
            }
            Ok(adapter)
        };
        let adapter =
            load().with_context(|| format!("cannot use the adapter {}", path.display()))?;
        self.adapters.push(adapter);
        Ok(())
    }

    /// In the order in which they were added.
    pub fn adapter_namespaces(&self) -> Vec<Namespace> {
        self.adapters.iter().map(|adapter| adapter.namespace).collect()
    }

    pub(super) fn adapter_bytes(&self) -> u64 {
        self.adapters.iter().map(|adapter| adapter.bytes).sum()
    }
}

impl Context {
    /// For the steps from now on.
    pub fn use_adapter(&mut self, namespace: Option<Namespace>) {
        let adapter =
            self.model.adapters.iter().find(|adapter| Some(adapter.namespace) == namespace);
        let handle = adapter.and_then(|adapter| adapter.handle).map_or(null_mut(), NonNull::as_ptr);
        // SAFETY: the context keeps its model alive, and that its adapters.
        unsafe { shim::lw_use_adapter(self.handle.as_ptr(), handle) };
    }
}
