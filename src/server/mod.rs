//! The server process. It answers HTTP and looks after the workers, and computes nothing itself.

pub mod http;
pub mod pool;
