//! What more than one kind of process uses. The server opens the store and reads models' headers
//! with it, but computes nothing: `llama`'s contexts and `kernels` run only where an engine does.

pub mod cache;
pub mod cores;
pub mod device;
pub mod files;
#[allow(unsafe_code)]
mod kernels;
pub mod llama;
pub mod log;
pub mod models;
pub mod paths;
pub mod progress;
pub mod protocol;
pub mod report;
pub mod signals;
#[cfg(test)]
pub mod testing;
