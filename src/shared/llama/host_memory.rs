//! State on the host: what a context has saved, and pinned memory to restore it from.

use std::ptr::NonNull;

use llama_cpp_sys_2 as sys;

use super::{Gpu, shim};
use crate::shared::protocol::Source;

/// A download, which may still be under way.
pub(super) struct Saved(pub NonNull<shim::lw_saved>);

// SAFETY: the shim lets any thread call its functions, and it needs no context once it is read.
unsafe impl Send for Saved {}
// SAFETY: as above.
unsafe impl Sync for Saved {}

impl Source for Saved {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the shim waits until all of them are written, and they last as long as it does.
        unsafe { std::slice::from_raw_parts(shim::lw_saved_bytes(self.0.as_ptr()), self.size()) }
    }

    fn size(&self) -> usize {
        // SAFETY: it is alive.
        unsafe { shim::lw_saved_size(self.0.as_ptr()) }
    }

    fn is_read(&self) -> bool {
        // SAFETY: it is alive.
        unsafe { shim::lw_saved_is_read(self.0.as_ptr()) }
    }

    fn is_finished(&self) -> bool {
        // SAFETY: it is alive.
        unsafe { shim::lw_saved_is_finished(self.0.as_ptr()) }
    }

    fn wait_until_read(&self) {
        // SAFETY: it is alive.
        unsafe { shim::lw_saved_wait_until_read(self.0.as_ptr()) }
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        // SAFETY: it is freed once. A download that is under way has a share of its own.
        unsafe { shim::lw_saved_free(self.0.as_ptr()) }
    }
}

/// Memory that a card copies from at the full speed of its link, without the CPU.
pub struct Pinned {
    buffer: NonNull<sys::ggml_backend_buffer>,
    bytes: NonNull<[u8]>,
}

// SAFETY: it is plain memory, which any thread may free.
unsafe impl Send for Pinned {}
// SAFETY: it is written only through `&mut`.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// `None` if the card has no such memory, or there is none left.
    pub fn new(gpu: &Gpu, size: usize) -> Option<Self> {
        // SAFETY: the index came from ggml's own list. The buffer is the host's, has this size, and
        // is cleared before Rust sees it.
        unsafe {
            let kind = sys::ggml_backend_dev_host_buffer_type(sys::ggml_backend_dev_get(gpu.index));
            let kind = NonNull::new(kind)?.as_ptr();
            let buffer = NonNull::new(sys::ggml_backend_buft_alloc_buffer(kind, size.max(1)))?;
            sys::ggml_backend_buffer_clear(buffer.as_ptr(), 0);
            let start = NonNull::new(sys::ggml_backend_buffer_get_base(buffer.as_ptr()))?;
            Some(Self { buffer, bytes: NonNull::slice_from_raw_parts(start.cast(), size) })
        }
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: they last as long as the buffer.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsMut<[u8]> for Pinned {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: they last as long as the buffer, and nothing else points to them.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::ggml_backend_buffer_free(self.buffer.as_ptr()) }
    }
}
