//! Memory: what a model will take, what it takes now, and the sequences that fill it.

mod growth;
mod ledger;
mod models;
mod placement;
mod plan;
mod slots;

pub use models::{Assistant, Models};
pub use placement::Budget;
pub use plan::Plan;
pub use slots::{Match, SlotId, Slots, Snapshot};
