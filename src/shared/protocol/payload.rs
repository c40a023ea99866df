//! Saved state, as it passes between a context, the RAM and the disk.

use std::ops::Deref;
use std::sync::Arc;

/// Bytes that may still be on their way from a card. Their size is known at once, and whoever
/// looks at them waits for the rest.
#[derive(Clone)]
pub struct Payload(Arc<dyn Source>);

pub trait Source: Send + Sync {
    fn bytes(&self) -> &[u8];

    fn size(&self) -> usize {
        self.bytes().len()
    }

    /// Whether the memory that they are copied from may change by now.
    fn is_read(&self) -> bool {
        true
    }

    fn wait_until_read(&self) {}

    /// Whether `bytes` would return at once.
    fn is_finished(&self) -> bool {
        self.is_read()
    }
}

impl Payload {
    pub fn new(source: impl Source + 'static) -> Self {
        Self(Arc::new(source))
    }

    /// Unlike a slice's, this does not wait.
    pub fn len(&self) -> usize {
        self.0.size()
    }

    pub fn source(&self) -> &dyn Source {
        &*self.0
    }

    /// The same for all its clones.
    pub fn identity(&self) -> *const () {
        Arc::as_ptr(&self.0).cast()
    }
}

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Source for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}
