//! The KV of live sequences: where it lies, how it grows, and how it gets to the store and back.
//!
//! `KvManager` is the way in. It works on any `KvContext`, and knows nothing of requests.

mod checkpoints;
mod context;
mod distance;
mod downloads;
#[cfg(test)]
pub mod fake;
mod growth;
mod ledger;
mod llama;
mod manager;
pub mod oracle;
mod patience;
mod placing;
mod resize;
mod restore;
mod saver;
mod scores;
mod slots;
mod validation;

pub use context::{Devices, KvContext, SlotId, StepKind};
pub use ledger::{Rates, kv_bytes};
pub use llama::first_shape;
pub use manager::{Admitted, KvManager, Readiness, RestoreState};
pub use patience::Patience;
pub use resize::{NoRoom, Wait};
pub use restore::Reuse;
pub use saver::{Disk, Mark};
pub use scores::Scoring;
pub use slots::{Slots, Snapshot};
pub use validation::validate_stored;
