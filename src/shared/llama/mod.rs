//! The only code that names llama.cpp types or calls C.
//!
//! Models and vocabularies come from the safe crate. It hides its context's pointer, which the
//! thread pool and the shim need, so `Context` owns that handle through the sys crate.
//! llama.cpp aborts on bad arguments; the wrappers here check what they can and panic instead.
#![allow(unsafe_code)]

mod adapter;
mod attachments;
mod backend;
mod bandwidth;
mod context;
mod devices;
mod dna;
mod drafts;
mod embedder;
mod experts;
mod filters;
mod gguf;
mod grammar;
mod handle;
mod head;
mod header;
mod host_memory;
mod layout;
mod loading;
mod model;
mod modules;
mod operations;
mod placement;
mod projector;
mod quantize;
mod resize;
mod saved_rows;
mod sequences;
mod shim;
mod sight;
mod state;
mod tensors;
mod threads;
mod tier;
mod tiles;
mod times;
mod untouched;
mod usage;
mod vocab;
mod weights_file;
mod whisper_cpp;

pub use backend::{BINDINGS_VERSION, OutOfMemory, features, on_abort, operations_done};
pub use bandwidth::measure_bandwidth;
pub use context::{Context, Shape};
pub use devices::{Gpu, add_node, gpu, gpus, imagine_gpu, serve_node};
pub use dna::{KMER_LENGTH_KEY, kmers};
pub use embedder::{Embedder, Passage, Pooled};
pub use grammar::{Symbol, parse_gbnf};
pub use handle::Batch;
pub use head::{Head, HeadKind};
pub use header::{EVO2, Header, WHISPER, has_whole_header};
pub use host_memory::Pinned;
pub use layout::Layout;
pub use model::{Model, SPARE_LOGIT_ROWS};
pub use modules::{load_module, modules};
pub use operations::{check_cpu_kernels, cpu_kernels};
pub use placement::{ExpertCaching, Placement, Reading};
pub use projector::Projector;
pub use quantize::quantize;
pub use resize::{Allocation, device_copies};
pub use saved_rows::without_last_rows;
pub use sequences::SavedSequence;
pub use state::{KV_EPOCH, is_kv_rotation_off};
pub use tensors::{Device, Graph, Precision, Runner, Tensor, Tensors};
pub use threads::default_threads;
pub use tiles::Picture;
pub use times::{DeviceTime, with_idle_time};
pub use untouched::Untouched;
pub use vocab::{SpecialToken, Vocab};
pub use weights_file::{Stored, WeightsFile};
