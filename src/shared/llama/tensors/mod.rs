//! ggml itself, for the models whose graphs are our own: tensors on a device, and graphs over them.
//!
//! ggml aborts on shapes that do not go together, so whoever builds a graph checks its weights first.

mod graph;
mod runner;
mod storage;

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};

use llama_cpp_sys_2 as sys;

pub use self::graph::Graph;
pub use self::runner::Runner;
pub use self::storage::Tensors;
use super::Gpu;
use super::backend::backend;
use crate::shared::protocol::HOST;

#[derive(Clone, Copy)]
pub struct Device(sys::ggml_backend_dev_t);

/// One of ggml's types, such as F16 or Q8_0.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Precision(sys::ggml_type);

/// It lives as long as the `Tensors` or the `Graph` that made it. Shapes have the innermost size first.
#[derive(Clone, Copy)]
pub struct Tensor<'a>(*mut sys::ggml_tensor, PhantomData<&'a ()>);

/// Holds the descriptions of tensors, and none of their values.
struct Arena(NonNull<sys::ggml_context>);

impl Device {
    /// Without a GPU, the CPU.
    pub fn of(gpu: Option<&Gpu>) -> Self {
        backend();
        // SAFETY: the index came from ggml's own list, which only grows.
        Self(unsafe {
            match gpu {
                Some(gpu) => sys::ggml_backend_dev_get(gpu.index),
                None => sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU),
            }
        })
    }

    pub fn name(self) -> String {
        // SAFETY: a device and its name last for good.
        unsafe { CStr::from_ptr(sys::ggml_backend_dev_name(self.0)) }.to_string_lossy().into_owned()
    }

    pub fn is_host(self) -> bool {
        self.name() == HOST
    }

    fn memory(self) -> sys::ggml_backend_buffer_type_t {
        // SAFETY: a device lasts for good.
        unsafe { sys::ggml_backend_dev_buffer_type(self.0) }
    }

    fn computes(self, node: Tensor) -> bool {
        // SAFETY: both are alive.
        unsafe { sys::ggml_backend_dev_supports_op(self.0, node.0) }
    }
}

impl Precision {
    pub const F32: Self = Self(sys::GGML_TYPE_F32);
    pub const F16: Self = Self(sys::GGML_TYPE_F16);

    /// `None` unless it is a type of weights that can be read as numbers.
    pub fn with_id(id: u32) -> Option<Self> {
        let known = (id < sys::GGML_TYPE_COUNT).then_some(Self(id))?;
        (known == Self::F32 || known.traits().to_float.is_some()).then_some(known)
    }

    pub fn name(self) -> String {
        // SAFETY: every type has a static name.
        unsafe { CStr::from_ptr(self.traits().type_name) }.to_string_lossy().to_uppercase()
    }

    /// `None` unless a row of that width is made of whole blocks.
    pub fn row_bytes(self, width: usize) -> Option<usize> {
        let block = self.traits().blck_size as usize;
        let block_bytes = self.traits().type_size;
        width.is_multiple_of(block).then(|| (width / block).checked_mul(block_bytes))?
    }

    /// `stored` is whole blocks.
    pub fn widen(self, stored: &[u8]) -> Vec<f32> {
        let Some(to_float) = self.traits().to_float else {
            return stored.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect();
        };
        let blocks = stored.len() / self.traits().type_size;
        let mut values = vec![0.0; blocks * self.traits().blck_size as usize];
        // SAFETY: it reads that many blocks, and writes their values.
        unsafe { to_float(stored.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64) };
        values
    }

    pub fn narrow(self, row: &[f32]) -> Vec<u8> {
        let mut stored = vec![0; self.row_bytes(row.len()).expect("a row is whole blocks")];
        let from = row.as_ptr();
        let to = stored.as_mut_ptr().cast();
        let width = row.len() as i64;
        // SAFETY: it reads one row, and writes that row's bytes.
        unsafe { sys::ggml_quantize_chunk(self.0, from, to, 0, 1, width, std::ptr::null()) };
        stored
    }

    fn traits(self) -> &'static sys::ggml_type_traits {
        // SAFETY: the type is in range, and ggml's table of them is static.
        unsafe { &*sys::ggml_get_type_traits(self.0) }
    }
}

impl<'a> Tensor<'a> {
    fn new(pointer: *mut sys::ggml_tensor) -> Self {
        Self(pointer, PhantomData)
    }

    pub fn size(self, dimension: usize) -> usize {
        self.description().ne[dimension] as usize
    }

    fn description(self) -> &'a sys::ggml_tensor {
        // SAFETY: its arena outlives `'a`.
        unsafe { &*self.0 }
    }

    fn bytes(self) -> usize {
        // SAFETY: it is alive.
        unsafe { sys::ggml_nbytes(self.0) }
    }

    /// It must have memory.
    fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: ggml checks that the tensor has memory, and room for these bytes.
        unsafe { sys::ggml_backend_tensor_set(self.0, bytes.as_ptr().cast(), offset, bytes.len()) }
    }
}

impl Arena {
    fn new(tensors: usize, more_bytes: usize) -> Self {
        backend();
        // SAFETY: ggml allocates the arena itself, and aborts if it cannot.
        let arena = unsafe {
            let mem_size = tensors * sys::ggml_tensor_overhead() + more_bytes;
            sys::ggml_init(sys::ggml_init_params {
                mem_size,
                mem_buffer: null_mut(),
                no_alloc: true,
            })
        };
        Self(NonNull::new(arena).expect("ggml aborts rather than fail"))
    }

    fn tensor(&self, kind: sys::ggml_type, shape: &[usize]) -> Tensor<'_> {
        let sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
        // SAFETY: the arena is alive, and there are that many sizes.
        Tensor::new(unsafe {
            sys::ggml_new_tensor(self.0.as_ptr(), kind, sizes.len() as i32, sizes.as_ptr())
        })
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::ggml_free(self.0.as_ptr()) }
    }
}
