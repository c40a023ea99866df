//! Tests of the real binary. They are one program, so that it is linked once.

mod api;
mod batching;
mod cache;
mod cache_faults;
mod conversion;
mod downloads;
mod guards;
mod memory;
mod placement;
mod smollm2;
mod speculation;
mod support;
mod sweep;
