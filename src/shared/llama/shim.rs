//! The C++ functions that build.rs compiles, as shim/shim.h declares them.

use std::ffi::{c_char, c_void};

pub use self::declarations::*;

// Only C++ makes the values of some of its enums.
#[allow(non_camel_case_types, non_upper_case_globals, dead_code)]
mod declarations {
    use llama_cpp_sys_2::{
        ggml_backend, ggml_backend_device, ggml_backend_reg, ggml_tensor, ggml_threadpool,
        llama_adapter_lora, llama_batch, llama_context, llama_context_params, llama_model,
        llama_model_params,
    };

    include!(concat!(env!("OUT_DIR"), "/shim.rs"));
}

/// Runs a shim function that answers through a callback, and returns its result and its answer.
pub fn with_reply<T>(call: impl FnOnce(lw_reply, *mut c_void) -> T) -> (T, String) {
    unsafe extern "C" fn store(target: *mut c_void, text: *const c_char, size: usize) {
        // SAFETY: `target` is the string below, and the shim passes `size` readable bytes.
        let (target, text) = unsafe {
            (&mut *target.cast::<String>(), std::slice::from_raw_parts(text.cast(), size))
        };
        *target = String::from_utf8_lossy(text).into_owned();
    }
    let mut answer = String::new();
    let result = call(Some(store), (&raw mut answer).cast());
    (result, answer)
}
