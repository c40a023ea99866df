//! Memory: what a model will take, what it takes now, and the sequences that fill it.

mod growth;
mod ledger;
mod models;
mod patience;
mod placement;
mod plan;
mod resize;
mod slots;

pub use models::{Assistant, Models};
pub use patience::Patience;
pub use placement::Budget;
pub use plan::Plan;
pub use slots::{Match, SlotId, Slots, Snapshot};
