//! A small LRU cache, keyed by the values of the named sizes.

use std::collections::VecDeque;

use crate::tensor::Sizes;

/// The entry that was used last is at the back.
pub(super) struct Recent<V, const CAPACITY: usize>(VecDeque<(Sizes, V)>);

impl<V, const CAPACITY: usize> Default for Recent<V, CAPACITY> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<V, const CAPACITY: usize> Recent<V, CAPACITY> {
    /// The value for `sizes`, which counts as a use.
    pub fn get(&mut self, sizes: &Sizes) -> Option<&mut V> {
        let place = self.0.iter().rposition(|(key, _)| key == sizes)?;
        let entry = self.0.remove(place)?;
        self.0.push_back(entry);
        self.latest()
    }

    pub fn latest(&mut self) -> Option<&mut V> {
        self.0.back_mut().map(|(_, value)| value)
    }

    /// Adds a value, unless `sizes` have one. The least recently used makes room for it.
    pub fn insert(&mut self, sizes: &Sizes, value: V) {
        if self.get(sizes).is_none() {
            if self.0.len() == CAPACITY {
                self.0.pop_front();
            }
            self.0.push_back((sizes.clone(), value));
        }
    }
}
