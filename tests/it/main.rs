//! Tests of the real binary. They are one program, so that it is linked once.

mod agents;
mod api;
mod batching;
mod cache;
mod cache_faults;
mod card;
mod conversion;
mod dialects;
mod downloads;
mod embeddings;
mod fuzz;
mod gpu_check;
mod guards;
mod measuring;
mod memory;
mod placement;
mod several_models;
mod smollm2;
mod smollm3;
mod soak;
mod speculation;
mod support;
mod sweep;
mod tool_support;
mod tools;
