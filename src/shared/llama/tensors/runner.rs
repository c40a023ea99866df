//! Computes graphs on a device, in one buffer that grows to the largest of them.

use std::ptr::{NonNull, null};

use anyhow::{Context as _, Result};
use llama_cpp_sys_2 as sys;

use super::{Device, Graph, Tensor};
use crate::shared::llama::backend::explained;
use crate::shared::llama::{OutOfMemory, shim, threads};

pub struct Runner {
    backend: NonNull<sys::ggml_backend>,
    device: Device,
    buffer: Buffer,
}

struct Buffer(sys::ggml_gallocr_t);

impl Runner {
    pub fn new(device: Device, threads: usize) -> Result<Self> {
        // SAFETY: a device lasts for good.
        let start = || NonNull::new(unsafe { sys::ggml_backend_dev_init(device.0, null()) });
        let backend =
            explained(start).with_context(|| format!("cannot start {}", device.name()))?;
        // SAFETY: it is alive, and a `Runner` cannot leave its thread.
        unsafe { shim::lw_give_threads(backend.as_ptr(), threads::up_to(threads as i32)) };
        Ok(Self { backend, device, buffer: Buffer::new(device) })
    }

    /// The buffer that a graph would need.
    pub fn bytes_for(device: Device, graph: &Graph) -> u64 {
        let buffer = Buffer::new(device);
        let mut bytes = 0;
        // SAFETY: it writes one size, for the allocator's one buffer, and allocates nothing.
        unsafe {
            sys::ggml_gallocr_reserve_n_size(buffer.0, graph.nodes, null(), null(), &mut bytes)
        };
        bytes as u64
    }

    pub fn bytes(&self) -> u64 {
        // SAFETY: the allocator is alive.
        unsafe { sys::ggml_gallocr_get_buffer_size(self.buffer.0, 0) as u64 }
    }

    pub fn reserve(&mut self, graph: &Graph) -> Result<()> {
        self.allocate(sys::ggml_gallocr_reserve, graph)
    }

    pub fn release(&mut self) {
        self.buffer = Buffer::new(self.device);
    }

    /// Returns its output, if it has one. The tensors that it was built over must still be alive.
    pub fn run(&mut self, graph: Graph) -> Result<Vec<f32>> {
        self.allocate(sys::ggml_gallocr_alloc_graph, &graph)?;
        graph.inputs.take().iter().for_each(|(input, bytes)| Tensor::new(*input).write(0, bytes));
        // SAFETY: every tensor of the graph has memory on this device.
        let compute =
            || unsafe { sys::ggml_backend_graph_compute(self.backend.as_ptr(), graph.nodes) };
        explained(|| (compute() == sys::GGML_STATUS_SUCCESS).then_some(()))?;
        let Some(output) = graph.output.get().map(Tensor::new) else { return Ok(Vec::new()) };
        let mut values = vec![0.0; output.bytes() / size_of::<f32>()];
        // SAFETY: there is room for all its bytes.
        unsafe {
            sys::ggml_backend_tensor_get(output.0, values.as_mut_ptr().cast(), 0, output.bytes())
        };
        Ok(values)
    }

    fn allocate(
        &mut self,
        how: unsafe extern "C" fn(sys::ggml_gallocr_t, *mut sys::ggml_cgraph) -> bool,
        graph: &Graph,
    ) -> Result<()> {
        // SAFETY: both are alive.
        explained(|| unsafe { how(self.buffer.0, graph.nodes) }.then_some(())).map_err(|error| {
            // An allocator that was refused would go on as if it had its buffer.
            self.release();
            OutOfMemory(error.to_string()).into()
        })
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::ggml_backend_free(self.backend.as_ptr()) }
    }
}

impl Buffer {
    fn new(device: Device) -> Self {
        // SAFETY: a device's kind of memory lasts for good.
        Self(unsafe { sys::ggml_gallocr_new(device.memory()) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::ggml_gallocr_free(self.0) }
    }
}
