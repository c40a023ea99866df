//! The thread that changes the store, so that the disk stays off the decode path.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use anyhow::Result;
use tracing::{info, warn};

use super::file::Header;
use super::key::Key;
use super::store::Store;

/// The queue takes nothing more once it holds this much.
const QUEUE_BYTES: usize = 256 << 20;

pub enum Task {
    Put(Header, Arc<Vec<u8>>),
    CountReuse(Vec<Key>),
    Note(Key, Vec<u8>),
    Discard(Key),
    Repair,
}

/// A task's place in the order of all tasks.
pub type Ticket = u64;

pub struct Writer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    bytes: usize,
    submitted: Ticket,
    done: Ticket,
    /// The last entry could not be stored.
    losing: bool,
    closed: bool,
}

impl Writer {
    pub fn spawn(store: Store) -> Self {
        let shared = Arc::new(Shared::default());
        let writer = Self(Arc::clone(&shared));
        thread::spawn(move || shared.work(&store));
        writer
    }

    pub fn submit(&self, task: Task) -> Ticket {
        let mut queue = self.0.when(|_| true);
        queue.bytes += task.bytes();
        queue.tasks.push_back(task);
        queue.submitted += 1;
        self.0.changed.notify_all();
        queue.submitted
    }

    /// Whether the queue takes another entry. With `wait`, it blocks until it does.
    pub fn has_room(&self, wait: bool) -> bool {
        self.0.when(|queue| !wait || queue.bytes < QUEUE_BYTES).bytes < QUEUE_BYTES
    }

    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.0.when(|_| true).done >= ticket
    }

    pub fn wait_for(&self, ticket: Ticket) {
        drop(self.0.when(|queue| queue.done >= ticket));
    }

    /// Waits for every task so far.
    pub fn flush(&self) {
        drop(self.0.when(|queue| queue.done == queue.submitted));
    }

    pub fn is_losing_entries(&self) -> bool {
        self.0.when(|_| true).losing
    }
}

/// The thread finishes every task first.
impl Drop for Writer {
    fn drop(&mut self) {
        self.0.when(|_| true).closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn when(&self, ready: impl Fn(&Queue) -> bool) -> MutexGuard<'_, Queue> {
        let queue = self.queue.lock().expect("nothing panics while holding the queue");
        self.changed.wait_while(queue, |queue| !ready(queue)).expect("as above")
    }

    fn work(&self, store: &Store) {
        let mut failure: Option<String> = None;
        loop {
            let next = self.when(|queue| queue.closed || !queue.tasks.is_empty()).tasks.pop_front();
            let Some(task) = next else { return };
            let outcome = task.run(store).or_else(|error| match error.is::<std::io::Error>() {
                true => Err(error),
                false => store.repair().and_then(|_| task.run(store)),
            });
            let is_put = matches!(task, Task::Put(..));
            match &outcome {
                Err(error) if failure.as_ref() != Some(&error.to_string()) => {
                    warn!("cannot write the prompt cache in {}: {error}", store.folder.display());
                    failure = Some(error.to_string());
                }
                Ok(true) if is_put && failure.take().is_some() => {
                    info!("the prompt cache can be written again")
                }
                _ => {}
            }
            let mut queue = self.when(|_| true);
            queue.bytes -= task.bytes();
            queue.done += 1;
            if is_put {
                queue.losing = !outcome.unwrap_or(false);
            }
            self.changed.notify_all();
        }
    }
}

impl Task {
    fn bytes(&self) -> usize {
        if let Self::Put(_, payload) = self { payload.len() } else { 0 }
    }

    fn run(&self, store: &Store) -> Result<bool> {
        match self {
            Self::Put(header, payload) => return store.put(header, payload),
            Self::CountReuse(keys) => store.count_reuse(keys)?,
            Self::Note(key, value) => _ = store.put_notes(&[(*key, value.clone())])?,
            Self::Discard(key) => store.discard(*key)?,
            Self::Repair => drop(store.repair()?),
        }
        Ok(true)
    }
}
