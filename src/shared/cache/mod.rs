//! The prompt cache: KV on disk, found again by its tokens.

mod buffers;
mod conversations;
mod erasure;
mod eviction;
#[cfg(test)]
pub mod fake;
mod fetch;
mod file;
mod fingerprint;
mod forest;
mod index;
mod key;
mod lookup;
mod notes;
mod owners;
mod prompt_cache;
mod provenance;
mod queue;
mod removals;
mod responses;
mod schema;
mod scores;
mod storage;
mod store;
#[cfg(test)]
mod tests;
mod thinning;
mod upkeep;
mod writer;

pub use self::buffers::Memory;
pub use self::conversations::Listed;
pub use self::fetch::{Fetch, Fetched, Fetcher, Resumes, on_threads};
pub use self::file::Record;
pub use self::fingerprint::{KvFormat, content_hash, hash_file};
pub use self::key::{Chain, GRID, Key};
pub use self::lookup::{Hit, StoredPrefix};
pub use self::notes::Notes;
pub use self::owners::Owners;
pub use self::prompt_cache::PromptCache;
pub use self::provenance::{Provenance, Sample};
pub use self::queue::Urgency;
pub use self::responses::NewResponse;
pub use self::scores::{BlockScores, Score};
pub use self::storage::CheckpointPart;
pub use self::store::Store;
pub use self::writer::StoreWriter;
