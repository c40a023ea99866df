//! Generates replies: many sequences at once, a batch at each step.
//!
//! The engine waits only for its devices. It is generic over the model, so the simulation runs this
//! same code on a fake one.

mod batch;
mod driver;
mod reuse;
mod scheduler;
mod scores;
mod seq2seq;
mod sequence;
#[cfg(test)]
mod simulation;
mod stopwatch;

pub use self::batch::Limits;
pub use self::driver::{Engine, Pace};
pub use self::seq2seq::{Job, Seq2Seq};
pub use self::sequence::{Generated, Generator, Origin, Sequence};
