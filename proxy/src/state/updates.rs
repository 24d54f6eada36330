//! News from a source that the sync loop has not taken yet. Later news replaces earlier, so a
//! slow sync costs no more memory than one copy of the cluster.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Node, ObjectKey, Service, Slice};

#[derive(Clone, Debug, Default)]
pub(crate) struct Updates {
    pub services: Pending<Service>,
    pub slices: Pending<Slice>,
    /// `Some(None)` when the Node is known not to exist.
    pub node: Option<Option<Node>>,
}

impl Updates {
    pub(crate) fn absorb(&mut self, later: Updates) {
        self.services.absorb(later.services);
        self.slices.absorb(later.slices);
        self.node = later.node.or(self.node.take());
    }
}

/// The news of one kind of object.
#[derive(Clone, Debug)]
pub(crate) struct Pending<T> {
    /// Any object that `objects` does not name is gone.
    pub is_complete_list: bool,
    /// `None` for a deleted object.
    pub objects: FxHashMap<ObjectKey, Option<Arc<T>>>,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Pending { is_complete_list: false, objects: FxHashMap::default() }
    }
}

impl<T> Pending<T> {
    pub(crate) fn list(objects: impl IntoIterator<Item = (ObjectKey, Arc<T>)>) -> Self {
        let objects = objects.into_iter().map(|(key, object)| (key, Some(object)));
        Pending { is_complete_list: true, objects: objects.collect() }
    }

    pub(crate) fn one(key: ObjectKey, object: Option<T>) -> Self {
        let objects = FxHashMap::from_iter([(key, object.map(Arc::new))]);
        Pending { is_complete_list: false, objects }
    }

    fn absorb(&mut self, later: Pending<T>) {
        if later.is_complete_list {
            *self = later;
        } else if self.is_complete_list {
            for (key, object) in later.objects {
                match object {
                    Some(_) => self.objects.insert(key, object),
                    None => self.objects.remove(&key),
                };
            }
        } else {
            self.objects.extend(later.objects);
        }
    }

    /// Spells out the deletions that a complete list implies.
    pub(super) fn against<'a>(
        mut self,
        known: impl Iterator<Item = &'a ObjectKey>,
    ) -> FxHashMap<ObjectKey, Option<Arc<T>>> {
        if self.is_complete_list {
            for key in known {
                self.objects.entry(key.clone()).or_default();
            }
        }
        self.objects
    }
}
