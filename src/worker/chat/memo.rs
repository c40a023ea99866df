//! Results that are slow to make, and that an agent needs again at every turn.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;

use serde::Serialize;

use crate::shared::cache::Key;

/// It forgets all when it has `CAPACITY`.
pub struct Memo<T, const CAPACITY: usize>(Mutex<HashMap<Key, T>>);

impl<T, const CAPACITY: usize> Default for Memo<T, CAPACITY> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone, const CAPACITY: usize> Memo<T, CAPACITY> {
    /// `source` is all that the result depends on.
    pub fn get(&self, source: &impl Serialize, make: impl FnOnce() -> T) -> T {
        let Ok(made) = self.try_get(source, || Ok::<_, Infallible>(make()));
        made
    }

    pub fn try_get<E>(
        &self,
        source: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let known = || self.0.lock().expect("nothing panics while holding the results");
        let key = Key::of(&[&serde_json::to_vec(source).expect("a source is plain data")]);
        if let Some(made) = known().get(&key) {
            return Ok(made.clone());
        }
        let made = make()?;
        let mut known = known();
        if known.len() >= CAPACITY {
            known.clear();
        }
        known.insert(key, made.clone());
        Ok(made)
    }
}
