//! Reads a model's file, and places its weights.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null, null_mut};

use anyhow::{Result, ensure};
use llama_cpp_2::model::LlamaModel;
use llama_cpp_sys_2 as sys;

use super::backend::{IS_PLANNING, MODEL_FILE, backend, explained};
use super::gguf::Gguf;
use super::{EVO2, Placement, Reading, filters, shim};
use crate::shared::protocol::Loading;

pub(super) fn load(
    path: &Path,
    placement: &Placement,
    reading: Reading,
    with_head: bool,
) -> Result<LlamaModel> {
    backend();
    MODEL_FILE.set(Some(path.to_owned()));
    IS_PLANNING.set(reading == Reading::DryRun);
    // llama.cpp says best what is wrong with a file that cannot be read.
    let architecture = Gguf::open(path).ok().and_then(|file| file.text("general.architecture"));
    let path = CString::new(path.as_os_str().as_bytes())?;
    let patterns = patterns_in_ram(placement)?;

    // SAFETY: these only return values, and each GPU's index is one of ggml's.
    let (defaults, most_devices, ram, mut devices) = unsafe {
        let device = |gpu: &super::Gpu| sys::ggml_backend_dev_get(gpu.index);
        (
            sys::llama_model_default_params(),
            sys::llama_max_devices(),
            sys::ggml_backend_cpu_buffer_type(),
            Vec::from_iter(placement.gpus.iter().map(device)),
        )
    };
    ensure!(devices.len() <= most_devices, "llama.cpp can use {most_devices} devices at most");
    devices.push(null_mut());
    let mut shares = placement.shares.clone();
    shares.resize(most_devices, 0.0);
    let in_ram = |pattern| sys::llama_model_tensor_buft_override { pattern, buft: ram };
    let overrides = patterns.iter().map(|pattern| pattern.as_ptr()).chain([null()]).map(in_ram);
    let overrides = Vec::from_iter(overrides);
    let params = sys::llama_model_params {
        devices: devices.as_mut_ptr(),
        tensor_split: if placement.shares.is_empty() { null() } else { shares.as_ptr() },
        tensor_buft_overrides: if patterns.is_empty() { null() } else { overrides.as_ptr() },
        n_gpu_layers: placement.gpu_layers.try_into().unwrap_or(i32::MAX),
        load_mode: load_mode(&placement.loading, reading),
        no_alloc: reading == Reading::DryRun,
        load_mtp: with_head,
        ..defaults
    };

    // SAFETY: all that the parameters point to outlives the call, and its lists end with a null.
    let load = || unsafe {
        NonNull::new(match architecture.as_deref() {
            Some(EVO2) => shim::lw_load_evo2(path.as_ptr(), &params, filters::kernels()),
            _ => sys::llama_model_load_from_file(path.as_ptr(), params),
        })
    };
    let model = explained(load)?;
    // SAFETY: in the pinned release `LlamaModel` is a transparent wrapper of this pointer, and frees it.
    Ok(unsafe { std::mem::transmute::<NonNull<sys::llama_model>, LlamaModel>(model) })
}

/// For the names of the tensors that stay in RAM.
fn patterns_in_ram(placement: &Placement) -> Result<Vec<CString>> {
    let mut patterns = placement.loading.cpu_tensors.clone();
    if placement.cpu_moe_layers > 0 {
        let layers = Vec::from_iter((0..placement.cpu_moe_layers).map(|layer| layer.to_string()));
        patterns
            .push(format!(r"blk\.({})\.ffn_(up|down|gate|gate_up)_(ch|)exps", layers.join("|")));
    }
    Ok(patterns.into_iter().map(CString::new).collect::<Result<_, _>>()?)
}

fn load_mode(loading: &Loading, reading: Reading) -> sys::llama_load_mode {
    match (reading, loading.avoids_mapping, loading.is_locked) {
        (Reading::DryRun, ..) | (_, true, false) => sys::LLAMA_LOAD_MODE_NONE,
        (_, true, true) => sys::LLAMA_LOAD_MODE_MLOCK,
        (_, false, true) => sys::LLAMA_LOAD_MODE_MMAP_MLOCK,
        (_, false, false) => sys::LLAMA_LOAD_MODE_AUTO,
    }
}
