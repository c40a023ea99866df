//! Puts our kernels in the place of ggml's on the CPU, for the shapes that they take.

use std::ffi::c_void;
use std::sync::{LazyLock, Once};

use llama_cpp_sys_2::{self as sys, ggml_tensor, ggml_threadpool};
use tracing::warn;

use super::cpu::attention::{self, Attention, Encoding, Rows};
use super::cpu::matmul::{self, Matmul};
use super::cpu::{LINE, Team};
use super::shim;

static ATTENTION: LazyLock<Option<attention::Kernels>> =
    LazyLock::new(|| attention::Kernels::available().pop());
static MATMUL: LazyLock<Option<matmul::Kernels>> =
    LazyLock::new(|| matmul::Kernels::available().pop());

enum Operation {
    Attention(Attention, &'static attention::Kernels),
    Matmul(Matmul, &'static matmul::Kernels),
}

/// Which are in use, for people to read.
pub fn cpu_kernels() -> String {
    let names = [
        ATTENTION.as_ref().map(|kernels| kernels.name),
        MATMUL.as_ref().map(|kernels| kernels.name),
    ];
    let [attention, matmul] = names.map(|name| name.unwrap_or("ggml's"));
    format!("{attention} for attention, {matmul} for Q8_0 weights")
}

/// # Safety
/// No other thread uses ggml yet.
pub(super) unsafe fn install() {
    // SAFETY: the hooks have the signatures that the shim declares.
    unsafe {
        shim::lw_claim_operations(shim::lw_operations { plan: Some(plan), compute: Some(compute) })
    }
}

unsafe extern "C" fn plan(operation: *const ggml_tensor, shared_bytes: *mut usize) -> bool {
    // SAFETY: ggml passes a node of a graph.
    let bytes = match unsafe { read(&*operation) } {
        Some(Operation::Attention(attention, _)) => attention.shared_bytes(),
        Some(Operation::Matmul(matmul, _)) => matmul.shared_bytes(),
        None => return false,
    };
    // SAFETY: the shim passes a place for it.
    unsafe { shared_bytes.write(bytes) };
    true
}

unsafe extern "C" fn compute(
    operation: *const ggml_tensor,
    pool: *mut ggml_threadpool,
    rank: i32,
    size: i32,
    shared: *mut c_void,
) -> bool {
    // SAFETY: ggml passes a node of a graph.
    let Some(operation) = (unsafe { read(&*operation) }) else { return false };
    let team = Pool { pool, rank: rank as usize, size: size as usize };
    // SAFETY: all the pool's threads do this, with the tensors' own shapes and the bytes of `plan`.
    // None claims a task until all have met, which a product has them do by itself.
    unsafe {
        if rank == 0 {
            shim::ggml_threadpool_chunk_set(pool, 0);
        }
        match operation {
            Operation::Attention(attention, kernels) => {
                team.wait();
                attention.compute(kernels, &team, shared.cast());
            }
            Operation::Matmul(matmul, kernels) => matmul.compute(kernels, &team, shared.cast()),
        }
    }
    true
}

/// # Safety
/// The operation is a node of a graph: a flash attention, or a matrix product.
unsafe fn read(operation: &ggml_tensor) -> Option<Operation> {
    static WARNED: Once = Once::new();
    // SAFETY: each source is a tensor of the same graph, or null.
    let sources = operation.src.map(|source| unsafe { source.as_ref() });
    if operation.op == sys::GGML_OP_MUL_MAT {
        return as_matmul(operation, sources[0]?, sources[1]?);
    }
    let warn = |reason: &&str| {
        WARNED.call_once(|| {
            warn!("attention on the CPU uses ggml's kernel, which is slower in a long context: {reason}")
        })
    };
    as_attention(operation, &sources).inspect_err(warn).ok()
}

fn as_matmul(
    operation: &ggml_tensor,
    weights: &ggml_tensor,
    activations: &ggml_tensor,
) -> Option<Operation> {
    let (rows, blocks) = (weights.ne[1] as usize, weights.ne[0] as usize / matmul::BLOCK);
    let is_usual = weights.type_ == sys::GGML_TYPE_Q8_0
        && weights.nb[1] == blocks * weights.nb[0]
        && rows.is_multiple_of(LINE)
        && activations.type_ == sys::GGML_TYPE_F32
        && activations.nb[0] == size_of::<f32>()
        && activations.ne[2..] == [1, 1];
    let matmul = Matmul {
        rows,
        blocks,
        tokens: activations.ne[1] as usize,
        weights: weights.data.cast_const().cast(),
        activations: (activations.data.cast_const().cast(), activations.nb[1] / size_of::<f32>()),
        output: operation.data.cast(),
    };
    Some(Operation::Matmul(matmul, MATMUL.as_ref().filter(|_| is_usual)?))
}

/// The error is why it is not for us.
fn as_attention(
    operation: &ggml_tensor,
    sources: &[Option<&ggml_tensor>],
) -> Result<Operation, &'static str> {
    let [Some(queries), Some(keys), Some(values), mask, sinks, ..] = *sources else {
        return Err("it lacks an input");
    };
    let [scale, max_bias, soft_cap] =
        [0, 1, 2].map(|at| f32::from_bits(operation.op_params[at] as u32));
    let kernels = ATTENTION.as_ref().ok_or("this CPU has neither AVX2 nor NEON")?;
    let (key_encoding, value_encoding) = (encoding(keys)?, encoding(values)?);
    let is_usual = queries.type_ == sys::GGML_TYPE_F32
        && queries.ne[3] == 1
        && keys.ne[2] == values.ne[2]
        && mask.is_none_or(|mask| mask.ne[2] == 1);
    let is_whole_lines = |tensor: &ggml_tensor| (tensor.ne[0] as usize).is_multiple_of(LINE);
    match () {
        () if max_bias != 0.0 => return Err("this model has ALiBi"),
        () if !is_whole_lines(keys) || !is_whole_lines(values) => {
            return Err("this model's heads are not a multiple of 16 wide");
        }
        () if !is_usual => return Err("this model's attention has an unusual shape"),
        () => {}
    }
    let attention = Attention {
        tokens: queries.ne[1] as usize,
        cells: keys.ne[1] as usize,
        heads: queries.ne[2] as usize,
        kv_heads: keys.ne[2] as usize,
        queries: rows(queries),
        keys: rows(keys),
        values: rows(values),
        key_encoding,
        value_encoding,
        mask: mask.map(rows),
        sinks: sinks.map(|sinks| sinks.data.cast_const().cast()),
        scale,
        soft_cap: (soft_cap != 0.0).then_some(soft_cap),
        output: operation.data.cast(),
    };
    Ok(Operation::Attention(attention, kernels))
}

fn encoding(tensor: &ggml_tensor) -> Result<Encoding, &'static str> {
    match tensor.type_ {
        sys::GGML_TYPE_F16 => Ok(Encoding::F16),
        sys::GGML_TYPE_Q8_0 => Ok(Encoding::Q8_0),
        sys::GGML_TYPE_Q4_0 => Ok(Encoding::Q4_0),
        _ => Err("this model's keys or values are not f16, q8_0 or q4_0"),
    }
}

fn rows(tensor: &ggml_tensor) -> Rows {
    let (data, width) = (tensor.data.cast_const().cast(), tensor.ne[0] as usize);
    Rows { data, width, stride: tensor.nb[1], head_stride: tensor.nb[2] }
}

/// ggml's threads, while they run one operation.
struct Pool {
    pool: *mut ggml_threadpool,
    rank: usize,
    size: usize,
}

impl Team for Pool {
    fn size(&self) -> usize {
        self.size
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn claim(&self) -> usize {
        // SAFETY: the pool outlives the operation.
        unsafe { shim::ggml_threadpool_chunk_add(self.pool, 1) as usize }
    }

    fn wait(&self) {
        // SAFETY: as above.
        unsafe { shim::ggml_barrier(self.pool) }
    }
}
