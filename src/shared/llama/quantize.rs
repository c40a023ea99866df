//! llama.cpp's quantiser.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::backend::explained;

/// By default it widens a whole tensor at once, which takes gigabytes for an embedding.
const WORK_BYTES: usize = 32 << 20;

/// Rewrites the GGUF at `from` with the weights of `file_type`, a value of `general.file_type`.
pub fn quantize(from: &Path, to: &Path, file_type: u32) -> Result<()> {
    let from = CString::new(from.as_os_str().as_bytes())?;
    let to = CString::new(to.as_os_str().as_bytes())?;
    // SAFETY: both strings and the parameters outlive the call.
    explained(|| unsafe {
        let params = sys::llama_model_quantize_params {
            ftype: file_type,
            max_buf_size: WORK_BYTES,
            ..sys::llama_model_quantize_default_params()
        };
        (sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params) == 0).then_some(())
    })
}
