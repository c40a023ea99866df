//! The KV of live sequences: where it lies, how it grows, and how it gets to the store and back.
//!
//! `KvManager` is the way in. It works on any `KvContext`, and knows nothing of requests.

mod context;
#[cfg(test)]
pub mod fake;
mod growth;
mod ledger;
mod llama;
mod manager;
mod patience;
mod resize;
mod restore;
mod saver;
mod slots;

#[cfg(test)]
pub use context::Allocation;
pub use context::{Allocator, KvContext, SlotId};
pub use growth::Growth;
pub use ledger::{Rates, kv_bytes};
pub use llama::{LlamaAllocator, first_shape};
pub use manager::{Admitted, KvManager, Progress};
pub use patience::Patience;
pub use resize::{NoContext, NoRoom};
pub use restore::Reuse;
pub use saver::{Disk, Mark};
pub use slots::{Slots, Snapshot};
