//! How fast a device moves its own memory. Decoding reads every weight for each token, so this is
//! the limit on its speed.

use std::ffi::CString;
use std::ptr::NonNull;

use anyhow::{Context as _, Result};

use super::backend::explained;
use super::shim;

/// Bytes a second on the device that the ledger calls `name`, over a block of `bytes`.
pub fn measure_bandwidth(name: &str, bytes: u64, threads: usize) -> Result<f64> {
    let device = CString::new(name)?;
    let measure = || {
        // SAFETY: the string outlives the call, and a registered device lasts for good.
        let rate = unsafe {
            let device = NonNull::new(llama_cpp_sys_2::ggml_backend_dev_by_name(device.as_ptr()))?;
            shim::lw_bandwidth(device.as_ptr(), bytes as usize, threads as i32)
        };
        (rate > 0.0).then_some(rate)
    };
    explained(measure).with_context(|| format!("cannot measure {name}"))
}
