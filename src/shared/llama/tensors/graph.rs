//! The operations of one step. Activations have a row for each token.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Result, bail};
use llama_cpp_sys_2 as sys;

use super::{Arena, Device, Tensor};
use crate::shared::llama::Reading;

pub struct Graph {
    arena: Arena,
    pub(super) nodes: *mut sys::ggml_cgraph,
    device: Device,
    reading: Reading,
    pub(super) inputs: RefCell<Vec<(*mut sys::ggml_tensor, Vec<u8>)>>,
    pub(super) output: Cell<Option<*mut sys::ggml_tensor>>,
}

/// Adds one of ggml's operations to a graph.
macro_rules! node {
    ($graph:expr, $operation:ident($($argument:expr),*)) => {
        // SAFETY: the arena is alive, and so is each tensor, by its lifetime. ggml checks the shapes.
        Tensor::new(unsafe { sys::$operation($graph.arena.0.as_ptr(), $($argument),*) })
    };
}

impl Graph {
    /// For a dry run, the values of its inputs are never made.
    pub fn new(device: Device, max_tensors: usize, reading: Reading) -> Self {
        // SAFETY: this only returns a value.
        let graph_bytes = unsafe { sys::ggml_graph_overhead_custom(max_tensors, false) };
        let arena = Arena::new(max_tensors, graph_bytes);
        // SAFETY: the arena has room for it.
        let nodes = unsafe { sys::ggml_new_graph_custom(arena.0.as_ptr(), max_tensors, false) };
        Self { arena, nodes, device, reading, inputs: RefCell::default(), output: Cell::new(None) }
    }

    pub fn input(&self, shape: &[usize], values: impl FnOnce() -> Vec<f32>) -> Tensor<'_> {
        let bytes = || values().into_iter().flat_map(f32::to_ne_bytes).collect();
        self.input_of(sys::GGML_TYPE_F32, shape, bytes)
    }

    /// A vector is added to every row.
    pub fn add<'a>(&'a self, a: Tensor<'a>, b: Tensor<'a>) -> Tensor<'a> {
        node!(self, ggml_add(a.0, b.0))
    }

    pub fn multiply<'a>(&'a self, a: Tensor<'a>, b: Tensor<'a>) -> Tensor<'a> {
        node!(self, ggml_mul(a.0, b.0))
    }

    pub fn scale<'a>(&'a self, x: Tensor<'a>, factor: f32) -> Tensor<'a> {
        node!(self, ggml_scale(x.0, factor))
    }

    /// A device may round `x` to half precision, and a GPU the sums as well.
    pub fn product<'a>(&'a self, weights: Tensor<'a>, x: Tensor<'a>) -> Tensor<'a> {
        node!(self, ggml_mul_mat(weights.0, x.0))
    }

    /// Sums in single precision. For over 16 tokens, CUDA converts all the weights for that.
    pub fn precise_product<'a>(&'a self, weights: Tensor<'a>, x: Tensor<'a>) -> Tensor<'a> {
        in_single_precision(self.product(weights, x))
    }

    pub fn layer_norm<'a>(&'a self, x: Tensor<'a>, epsilon: f32) -> Tensor<'a> {
        node!(self, ggml_norm(x.0, epsilon))
    }

    pub fn rms_norm<'a>(&'a self, x: Tensor<'a>, epsilon: f32) -> Tensor<'a> {
        node!(self, ggml_rms_norm(x.0, epsilon))
    }

    pub fn gelu<'a>(&'a self, x: Tensor<'a>) -> Tensor<'a> {
        node!(self, ggml_gelu(x.0))
    }

    pub fn relu<'a>(&'a self, x: Tensor<'a>) -> Tensor<'a> {
        node!(self, ggml_relu(x.0))
    }

    pub fn transposed<'a>(&'a self, x: Tensor<'a>) -> Tensor<'a> {
        let turned = node!(self, ggml_transpose(x.0));
        node!(self, ggml_cont(turned.0))
    }

    /// `signal` has a row for each channel, and the result a row for each `stride` of time.
    pub fn convolve<'a>(
        &'a self,
        kernel: Tensor<'a>,
        signal: Tensor<'a>,
        stride: i32,
    ) -> Tensor<'a> {
        let [taps, inputs, outputs, _] = kernel.description().ne;
        let kind = sys::GGML_TYPE_F32;
        let padding = taps as i32 / 2;
        let windows =
            node!(self, ggml_im2col(kernel.0, signal.0, stride, 0, padding, 0, 1, 0, false, kind));
        self.product(node!(self, ggml_reshape_2d(kernel.0, taps * inputs, outputs)), windows)
    }

    pub fn rows<'a>(&'a self, x: Tensor<'a>, rows: Range<usize>) -> Tensor<'a> {
        let width = x.description().ne[0];
        let stride = x.description().nb[1];
        node!(self, ggml_view_2d(x.0, width, rows.len() as i64, stride, rows.start * stride))
    }

    pub fn picked_rows<'a>(&'a self, x: Tensor<'a>, rows: &[usize]) -> Tensor<'a> {
        let bytes = || rows.iter().flat_map(|&row| (row as i32).to_ne_bytes()).collect();
        let indexes = self.input_of(sys::GGML_TYPE_I32, &[rows.len()], bytes);
        node!(self, ggml_get_rows(x.0, indexes.0))
    }

    /// The rows of `a`, and then those of `b`.
    pub fn stacked<'a>(&'a self, a: Tensor<'a>, b: Tensor<'a>) -> Tensor<'a> {
        node!(self, ggml_concat(a.0, b.0, 1))
    }

    pub fn halved<'a>(&'a self, x: Tensor<'a>) -> Tensor<'a> {
        node!(self, ggml_cast(x.0, sys::GGML_TYPE_F16))
    }

    /// Keys and values are F16. `bias` is added to the scores, by key and query, and by head if it
    /// has a third size.
    pub fn attention<'a>(
        &'a self,
        inputs: [Tensor<'a>; 3],
        bias: Option<Tensor<'a>>,
        heads: usize,
        scale: f32,
    ) -> Tensor<'a> {
        let [width, tokens, ..] = inputs[0].description().ne;
        let [queries, keys, values] = inputs.map(|x| {
            let sys::ggml_tensor { ne, nb, .. } = x.description();
            let head = width as usize / heads;
            node!(self, ggml_view_3d(x.0, head as i64, ne[1], heads as i64, nb[1], head * nb[0], 0))
        });
        // Not every device's flash attention takes a bias for each head, or heads of any width.
        if bias.is_none_or(|bias| bias.size(2) == 1) {
            let mask = bias.map_or(null_mut(), |bias| self.halved(bias).0);
            let fused = in_single_precision(node!(
                self,
                ggml_flash_attn_ext(queries.0, keys.0, values.0, mask, scale, 0.0, 0.0)
            ));
            if self.device.computes(fused) {
                return node!(self, ggml_reshape_2d(fused.0, width, tokens));
            }
        }
        let scores = self.precise_product(keys, queries);
        let bias = bias.map_or(null_mut(), |bias| bias.0);
        let shares = node!(self, ggml_soft_max_ext(scores.0, bias, scale, 0.0));
        let mixed = self.precise_product(self.transposed(values), shares);
        let by_token = node!(self, ggml_permute(mixed.0, 0, 2, 1, 3));
        node!(self, ggml_cont_2d(by_token.0, width, tokens))
    }

    /// Writes `x` into the rows of `into` from `first` on, before whatever is added afterwards.
    pub fn store<'a>(&'a self, x: Tensor<'a>, into: Tensor<'a>, first: usize) {
        let place = self.rows(into, first..first + x.size(1));
        self.include(node!(self, ggml_cpy(x.0, place.0)));
    }

    /// Running the graph returns this.
    pub fn set_output(&self, x: Tensor) {
        // SAFETY: it is alive.
        unsafe { sys::ggml_set_output(x.0) };
        self.include(x);
        self.output.set(Some(x.0));
    }

    pub fn check_device(&self) -> Result<()> {
        // SAFETY: the graph is alive, the indexes are in range, and operations have static names.
        unsafe {
            let mut nodes = (0..sys::ggml_graph_n_nodes(self.nodes))
                .map(|at| Tensor::new(sys::ggml_graph_node(self.nodes, at)));
            if let Some(node) = nodes.find(|&node| !self.device.computes(node)) {
                let operation = CStr::from_ptr(sys::ggml_op_desc(node.0)).to_string_lossy();
                bail!("{} cannot compute this model's {operation}", self.device.name());
            }
        }
        Ok(())
    }

    fn input_of(
        &self,
        kind: sys::ggml_type,
        shape: &[usize],
        bytes: impl FnOnce() -> Vec<u8>,
    ) -> Tensor<'_> {
        let input = self.arena.tensor(kind, shape);
        // SAFETY: it is alive.
        unsafe { sys::ggml_set_input(input.0) };
        if self.reading == Reading::Whole {
            self.inputs.borrow_mut().push((input.0, bytes()));
        }
        input
    }

    fn include(&self, x: Tensor) {
        // SAFETY: both are alive.
        unsafe { sys::ggml_build_forward_expand(self.nodes, x.0) }
    }
}

fn in_single_precision(node: Tensor) -> Tensor {
    // SAFETY: it is alive.
    unsafe { sys::ggml_prec_set_acc(node.0, sys::GGML_PREC_F32) };
    node
}
