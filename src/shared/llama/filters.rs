//! Gives Evo2's graph our kernels for its filters.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use llama_cpp_sys_2::ggml_tensor;

use super::operations::is_allowed;
use super::shim;
use crate::shared::kernels::filters::{Filter, Kernels, Signal};

static KERNELS: LazyLock<Option<Kernels>> = LazyLock::new(|| {
    Kernels::available().into_iter().rfind(|kernels| is_allowed(kernels.instructions))
});

pub(super) fn kernels() -> shim::lw_filter_kernels {
    match *KERNELS {
        Some(_) => shim::lw_filter_kernels { convolve: Some(convolve), recur: Some(recur) },
        None => shim::lw_filter_kernels { convolve: None, recur: None },
    }
}

unsafe extern "C" fn convolve(result: *mut ggml_tensor, rank: c_int, size: c_int, _: *mut c_void) {
    // SAFETY: the shim's graph has the taps after the inputs and the state.
    unsafe {
        let taps = &*(*result).src[2];
        let filter = Filter::Convolution { taps: taps.data.cast(), count: taps.ne[1] as usize };
        compute(&*result, &filter, rank, size);
    }
}

unsafe extern "C" fn recur(result: *mut ggml_tensor, rank: c_int, size: c_int, _: *mut c_void) {
    // SAFETY: the shim's graph has the poles and the residues after the inputs and the state.
    unsafe {
        let [poles, residues] = [2, 3].map(|at| (*(*result).src[at]).data.cast_const().cast());
        compute(&*result, &Filter::Recurrence { poles, residues }, rank, size);
    }
}

/// # Safety
/// The result is a node of Evo2's graph, which all of a pool's threads are computing.
unsafe fn compute(result: &ggml_tensor, filter: &Filter, rank: c_int, size: c_int) {
    let kernels = KERNELS.as_ref().expect("the shim has a kernel only if there is one");
    let [channels, tokens, sequences, _] = result.ne.map(|size| size as usize);
    // SAFETY: the inputs have the result's shape, and the state has a row for each sequence.
    unsafe {
        let [inputs, state] = [0, 1].map(|at| &*result.src[at]);
        let signal = Signal {
            channels,
            tokens,
            sequences,
            inputs: inputs.data.cast(),
            outputs: result.data.cast(),
            state: state.data.cast(),
            state_stride: state.nb[2] / size_of::<f32>(),
        };
        kernels.compute(&signal, filter, rank as usize, size as usize);
    }
}
