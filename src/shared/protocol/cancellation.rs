//! How a request learns that its client has left.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Set from any thread, it stops a request at the next step, or in its template.
#[derive(Debug, Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// Returns whether that is news.
    pub fn set(&self) -> bool {
        !self.0.swap(true, Ordering::Relaxed)
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Whether any other copy is left, and so any work that this could stop.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
