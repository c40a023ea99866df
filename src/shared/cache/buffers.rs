//! The memory that one fetch reads its blocks into. New memory costs more in page faults or in
//! pinning than it does to fill, so each buffer is used again once the engine has loaded it.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use crate::shared::protocol::{Payload, Source};

pub trait Memory: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + Sync> Memory for T {}

/// Gives memory of a size that a device copies from faster than from the heap, if there is such.
pub type Allocator = Arc<dyn Fn(usize) -> Option<Box<dyn Memory>> + Send + Sync>;

pub struct Buffers {
    allocator: Allocator,
    free: Mutex<Receiver<Box<dyn Memory>>>,
    returns: Sender<Box<dyn Memory>>,
}

struct Lent {
    memory: Box<dyn Memory>,
    size: usize,
    returns: Sender<Box<dyn Memory>>,
}

impl Buffers {
    pub fn new(allocator: Allocator) -> Self {
        let (returns, free) = mpsc::channel();
        Self { allocator, free: Mutex::new(free), returns }
    }

    /// Readies so many, if the allocator has memory of its own.
    pub fn prepare(&self, count: usize, size: usize) {
        for memory in (0..count).map_while(|_| (self.allocator)(size)) {
            _ = self.returns.send(memory);
        }
    }

    #[cfg(test)]
    pub fn on_the_heap() -> Self {
        Self::new(Arc::new(|_| None))
    }

    /// A payload of `size` bytes, which `fill` writes.
    pub fn fill<E>(
        &self,
        size: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Payload, E> {
        let free = self.free.lock().expect("nothing panics while holding the buffers");
        let used = free.try_iter().find(|memory| (**memory).as_ref().len() >= size);
        drop(free);
        let new = || (self.allocator)(size).unwrap_or_else(|| Box::new(vec![0; size]));
        let mut memory = used.unwrap_or_else(new);
        fill(&mut (*memory).as_mut()[..size])?;
        Ok(Payload::new(Lent { memory, size, returns: self.returns.clone() }))
    }

    /// Waits for all its buffers to come back, so that it is not the engine that frees them.
    pub fn close(self) {
        drop(self.returns);
        self.free.into_inner().into_iter().flatten().for_each(drop);
    }
}

impl Source for Lent {
    fn bytes(&self) -> &[u8] {
        &(*self.memory).as_ref()[..self.size]
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        _ = self.returns.send(std::mem::replace(&mut self.memory, Box::new([])));
    }
}
