//! What the server, the workers and the commands all use.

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
