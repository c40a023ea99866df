//! Puts our kernels in the place of ggml's on the CPU, for the shapes that they take.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::{LazyLock, Mutex, Once};

use anyhow::{Result, bail};
use llama_cpp_sys_2::{self as sys, ggml_tensor, ggml_threadpool};
use tracing::warn;

use super::shim;
use crate::shared::kernels::attention::{self, Attention, Encoding, Rows};
use crate::shared::kernels::matmul::{self, Inputs, Matmul, Quant, Routing};
use crate::shared::kernels::{Instructions, LINE, Team};

/// Names the widest instructions that our kernels may use, so that one machine can measure several.
const WIDEST: &str = "LONGWICK_CPU_KERNELS";

static ATTENTION: LazyLock<Option<attention::Kernels>> = LazyLock::new(|| {
    attention::Kernels::available().into_iter().rfind(|kernels| is_allowed(kernels.instructions))
});
static MATMUL: LazyLock<Option<matmul::Kernels>> = LazyLock::new(|| {
    matmul::Kernels::available().into_iter().rfind(|kernels| is_allowed(kernels.instructions))
});

enum Operation {
    Attention(Attention, &'static attention::Kernels),
    Matmul(Matmul, &'static matmul::Kernels),
}

/// Which are in use, for people to read.
pub fn cpu_kernels() -> String {
    let used = [
        ATTENTION.as_ref().map(|kernels| kernels.instructions),
        MATMUL.as_ref().map(|kernels| kernels.instructions),
    ];
    let [attention, matmul] = used.map(|used| used.map_or("ggml's", Instructions::name));
    format!("{attention} for attention, {matmul} for quantised weights")
}

pub fn check_cpu_kernels() -> Result<()> {
    widest().map(drop)
}

/// `None` leaves everything to ggml.
fn widest() -> Result<Option<Instructions>> {
    let name = std::env::var(WIDEST).unwrap_or_default();
    Ok(match &name.to_lowercase()[..] {
        "" | "avx-512" => Some(Instructions::Avx512),
        "avx-vnni" => Some(Instructions::AvxVnni),
        "avx2" => Some(Instructions::Avx2),
        "ggml" => None,
        _ => bail!("{WIDEST} is `{name}`, which is none of avx-512, avx-vnni, avx2 and ggml"),
    })
}

pub(super) fn is_allowed(instructions: Instructions) -> bool {
    widest().is_ok_and(|widest| Some(instructions) <= widest)
}

/// # Safety
/// No other thread uses ggml yet.
pub(super) unsafe fn install() {
    let hooks = shim::lw_operations { plan: Some(plan), compute: Some(compute) };
    // SAFETY: the hooks have the signatures that the shim declares.
    unsafe { shim::lw_claim_operations(hooks, MATMUL.is_some()) }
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
    let team =
        Pool { pool, rank: rank as usize, size: size as usize, finished_tasks: counter_of(pool) };
    // SAFETY: all the pool's threads do this, with the tensors' own shapes and the bytes of `plan`.
    unsafe {
        match operation {
            Operation::Attention(attention, kernels) => {
                attention.compute(kernels, &team, shared.cast())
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
    if operation.op != sys::GGML_OP_FLASH_ATTN_EXT {
        return as_matmul(operation, &sources);
    }
    let warn = |reason: &&str| {
        WARNED.call_once(|| {
            warn!("attention on the CPU uses ggml's kernel, which is slower in a long context: {reason}")
        })
    };
    as_attention(operation, &sources).inspect_err(warn).ok()
}

fn as_matmul(operation: &ggml_tensor, sources: &[Option<&ggml_tensor>]) -> Option<Operation> {
    let [Some(weights), Some(inputs), chosen, None, ..] = *sources else { return None };
    let kernels = MATMUL.as_ref()?;
    let quant = quant(weights)?;
    let [width, rows, experts, _] = weights.ne.map(|size| size as usize);
    let row_bytes = quant.row_bytes(width);
    // The three other parameters that we know are about precision, and ggml's CPU ignores them too.
    let has_hint =
        operation.op_params[1] != 0 || operation.op_params[4..].iter().any(|&it| it != 0);
    let is_usual = rows >= matmul::FEWEST_ROWS
        && weights.nb[1] == row_bytes
        && (experts == 1 || chosen.is_some() && weights.nb[2] == rows * row_bytes)
        && inputs.type_ == sys::GGML_TYPE_F32
        && inputs.nb[0] == size_of::<f32>()
        && [weights.ne[3], inputs.ne[3]] == [1, 1]
        && chosen.is_none_or(|chosen| chosen.nb[0] == size_of::<i32>());
    if has_hint || !is_usual {
        return None;
    }
    let matmul = Matmul {
        quant,
        rows,
        width,
        weights: weights.data.cast_const().cast(),
        inputs: Inputs {
            data: inputs.data.cast_const().cast(),
            per_line: inputs.ne[1] as usize,
            lines: inputs.ne[2] as usize,
            strides: [1, 2].map(|at| inputs.nb[at] / size_of::<f32>()),
        },
        routing: chosen.map(|chosen| Routing {
            chosen: chosen.data.cast_const().cast(),
            per_token: chosen.ne[0] as usize,
            stride: chosen.nb[1] / size_of::<i32>(),
            experts,
        }),
        output: operation.data.cast(),
    };
    Some(Operation::Matmul(matmul, kernels))
}

fn quant(weights: &ggml_tensor) -> Option<Quant> {
    Some(match weights.type_ {
        sys::GGML_TYPE_Q4_0 => Quant::Q4_0,
        sys::GGML_TYPE_Q5_0 => Quant::Q5_0,
        sys::GGML_TYPE_Q8_0 => Quant::Q8_0,
        sys::GGML_TYPE_Q4_K => Quant::Q4K,
        sys::GGML_TYPE_Q5_K => Quant::Q5K,
        sys::GGML_TYPE_Q6_K => Quant::Q6K,
        sys::GGML_TYPE_IQ4_NL => Quant::Iq4Nl,
        sys::GGML_TYPE_IQ4_XS => Quant::Iq4Xs,
        sys::GGML_TYPE_MXFP4 => Quant::Mxfp4,
        _ => return None,
    })
}

/// The error is why it is not for us.
fn as_attention(
    operation: &ggml_tensor,
    sources: &[Option<&ggml_tensor>],
) -> Result<Operation, &'static str> {
    let [Some(queries), Some(keys), Some(values), mask, sinks, ..] = *sources else {
        return Err("it lacks an input");
    };
    // The fourth parameter is a precision, and the fifth a bound that only lets a card skip cells.
    if sources[5..].iter().any(Option::is_some)
        || operation.op_params[5..].iter().any(|&it| it != 0)
    {
        return Err("this model's attention has an input or a parameter that ours does not know");
    }
    let [scale, max_bias, soft_cap] =
        [0, 1, 2].map(|at| f32::from_bits(operation.op_params[at] as u32));
    let kernels = ATTENTION
        .as_ref()
        .ok_or("this CPU has neither AVX2 nor NEON, or LONGWICK_CPU_KERNELS says so")?;
    let key_encoding = encoding(keys)?;
    let value_encoding = encoding(values)?;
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
    let data = tensor.data.cast_const().cast();
    let width = tensor.ne[0] as usize;
    Rows { data, width, stride: tensor.nb[1], head_stride: tensor.nb[2] }
}

/// ggml's threads, while they run one operation.
struct Pool {
    pool: *mut ggml_threadpool,
    rank: usize,
    size: usize,
    finished_tasks: &'static AtomicUsize,
}

/// ggml's own counter is left as its operations please, and setting that would take a meeting.
fn counter_of(pool: *mut ggml_threadpool) -> &'static AtomicUsize {
    #[derive(Default)]
    #[repr(align(128))]
    struct Counter(AtomicUsize);

    static BY_POOL: Mutex<BTreeMap<usize, &Counter>> = Mutex::new(BTreeMap::new());
    thread_local!(static LATEST: Cell<Option<(usize, &'static Counter)>> = const { Cell::new(None) });
    if let Some((latest, counter)) = LATEST.get()
        && latest == pool.addr()
    {
        return &counter.0;
    }
    let mut by_pool = BY_POOL.lock().expect("nothing panics while holding it");
    let counter = *by_pool.entry(pool.addr()).or_insert_with(|| Box::leak(Box::default()));
    LATEST.set(Some((pool.addr(), counter)));
    &counter.0
}

impl Team for Pool {
    fn size(&self) -> usize {
        self.size
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn finished_tasks(&self) -> &AtomicUsize {
        self.finished_tasks
    }

    fn wait(&self) {
        // SAFETY: the pool outlives the operation.
        unsafe { shim::ggml_barrier(self.pool) }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::slice::{from_raw_parts, from_raw_parts_mut};

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const WIDTH: usize = 512;
    const ROWS: usize = 40;
    const EXPERTS: usize = 3;

    /// The kernels' own tests read the formats as we understand them, and this as ggml does.
    #[test]
    fn products_in_a_graph_are_those_of_the_weights_as_ggml_reads_them() {
        crate::shared::llama::backend::backend();
        let random = &mut StdRng::seed_from_u64(1);
        let mut floats =
            |count| (0..count).map(|_| random.random_range(-1.0..1.0)).collect::<Vec<f32>>();
        let originals = floats(EXPERTS * ROWS * WIDTH);
        let inputs = floats(4 * WIDTH);
        let mut quants = 0;
        for kind in 0..sys::GGML_TYPE_COUNT {
            // SAFETY: the context has room for all its tensors, and each slice has its tensor's size.
            unsafe {
                if quant(&ggml_tensor { type_: kind, ..std::mem::zeroed() }).is_none() {
                    continue;
                }
                quants += 1;
                let params = sys::ggml_init_params {
                    mem_size: 4 << 20,
                    mem_buffer: std::ptr::null_mut(),
                    no_alloc: false,
                };
                let context = sys::ggml_init(params);
                let [width, rows, experts] = [WIDTH, ROWS, EXPERTS].map(|size| size as i64);
                let weights = sys::ggml_new_tensor_3d(context, kind, width, rows, experts);
                let data = (*weights).data;
                sys::ggml_quantize_chunk(
                    kind,
                    originals.as_ptr(),
                    data,
                    0,
                    experts * rows,
                    width,
                    std::ptr::null(),
                );
                let mut meant = originals.clone();
                (*sys::ggml_get_type_traits(kind)).to_float.unwrap()(
                    data,
                    meant.as_mut_ptr(),
                    meant.len() as i64,
                );

                let vectors = sys::ggml_new_tensor_3d(context, sys::GGML_TYPE_F32, width, 2, 2);
                from_raw_parts_mut((*vectors).data.cast(), inputs.len()).copy_from_slice(&inputs);
                let chosen = sys::ggml_new_tensor_2d(context, sys::GGML_TYPE_I32, 2, 2);
                (*chosen).data.cast::<[i32; 4]>().write([2, 0, 1, 2]);
                let first = sys::ggml_view_2d(context, weights, width, rows, (*weights).nb[1], 0);
                for (product, used) in [
                    (sys::ggml_mul_mat(context, first, vectors), [0; 4]),
                    (sys::ggml_mul_mat_id(context, weights, vectors, chosen), [2, 0, 1, 2]),
                ] {
                    assert!(read(&*product).is_some());
                    let graph = sys::ggml_new_graph(context);
                    sys::ggml_build_forward_expand(graph, product);
                    sys::ggml_graph_compute_with_ctx(context, graph, 2);
                    let computed = from_raw_parts((*product).data.cast::<f32>(), 4 * ROWS);
                    for (at, computed) in computed.iter().enumerate() {
                        let row = &meant[(used[at / ROWS] * ROWS + at % ROWS) * WIDTH..][..WIDTH];
                        let sum: f32 =
                            row.iter().zip(&inputs[at / ROWS * WIDTH..]).map(|(a, b)| a * b).sum();
                        // Rounding the inputs to eight bits moves a sum of about 7 by 0.03.
                        assert!(
                            (computed - sum).abs() < 0.15,
                            "type {kind}: {computed}, not {sum}"
                        );
                    }
                }
                sys::ggml_free(context);
            }
        }
        assert_eq!(quants, 9);
    }
}
