//! The store of objects.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use super::{Node, Notice, ObjectKey, Service, Slice, Subject, Updates};
use crate::input::limits;
use crate::net::Family;

#[derive(Debug, Default)]
pub(crate) struct Cluster {
    services: FxHashMap<ObjectKey, Arc<Service>>,
    slices: FxHashMap<ObjectKey, Arc<Slice>>,
    /// By Service, whether or not that has arrived.
    slices_of: FxHashMap<ObjectKey, Vec<Arc<Slice>>>,
    /// The Services whose split names a Service, whether or not that has arrived.
    splits_naming: FxHashMap<ObjectKey, BTreeSet<ObjectKey>>,
    /// The last one seen. Routing goes on as before when the Node is deleted.
    node: Node,
    services_listed: bool,
    slices_listed: bool,
    node_listed: bool,
    objects_with_problems: usize,
}

/// What an update really changed.
#[derive(Debug, Default)]
pub(crate) struct ClusterChanges {
    /// The Services that changed, or whose slices did, and those whose split names one of these.
    pub services: BTreeSet<ObjectKey>,
    /// The new trigger times among the slices.
    pub triggers: Vec<(Family, Timestamp)>,
    /// One for each object whose problems are new.
    pub warnings: Vec<String>,
    /// One for each annotation that is newly bad.
    pub notices: Vec<Notice>,
}

/// A Service whose endpoints take a share of some Service's connections.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backing<'a> {
    pub service: &'a SmolStr,
    /// Above 0.
    pub share: u16,
    pub slices: &'a [Arc<Slice>],
}

impl Cluster {
    /// Whether the first list of every kind has arrived. Until then, a missing object may exist.
    pub(crate) fn is_complete(&self) -> bool {
        self.services_listed && self.slices_listed && self.node_listed
    }

    pub(crate) fn node(&self) -> &Node {
        &self.node
    }

    pub(crate) fn service(&self, key: &ObjectKey) -> Option<&Service> {
        self.services.get(key).map(Arc::as_ref)
    }

    pub(crate) fn services(&self) -> impl Iterator<Item = (&ObjectKey, &Service)> {
        self.services.iter().map(|(key, service)| (key, service.as_ref()))
    }

    pub(crate) fn slices_of(&self, service: &ObjectKey) -> &[Arc<Slice>] {
        self.slices_of.get(service).map_or(&[], Vec::as_slice)
    }

    /// The Service itself, or those to which its split gives a share. A split of theirs is not
    /// followed, so there can be no loop.
    pub(crate) fn backings<'a>(&'a self, key: &'a ObjectKey) -> Vec<Backing<'a>> {
        let split = self.service(key).map_or(&[][..], Service::split);
        if split.is_empty() {
            return vec![self.own_backing(key)];
        }
        let backings = split.iter().filter(|it| it.share > 0).filter_map(|it| {
            let named = key.sibling(&it.service);
            self.service(&named).filter(|service| service.unproxied.is_none())?;
            Some(Backing { service: &it.service, share: it.share, slices: self.slices_of(&named) })
        });
        backings.collect()
    }

    pub(crate) fn own_backing<'a>(&'a self, key: &'a ObjectKey) -> Backing<'a> {
        Backing { service: &key.name, share: 1, slices: self.slices_of(key) }
    }

    /// The slices of each Service to which its split gives a share of zero.
    pub(crate) fn slices_without_share(&self, key: &ObjectKey) -> Vec<&[Arc<Slice>]> {
        let split = self.service(key).map_or(&[][..], Service::split);
        let without_share = split.iter().filter(|it| it.share == 0);
        without_share.map(|it| self.slices_of(&key.sibling(&it.service))).collect()
    }

    /// The slices of all [`Cluster::backings`].
    pub(crate) fn backing_slices(&self, key: &ObjectKey) -> Vec<Arc<Slice>> {
        self.backings(key).iter().flat_map(|backing| backing.slices).cloned().collect()
    }

    pub(crate) fn objects_with_problems(&self) -> usize {
        self.objects_with_problems
    }

    pub(crate) fn update(&mut self, updates: Updates) -> ClusterChanges {
        let mut touched = ClusterChanges::default();
        self.services_listed |= updates.services.is_complete_list;
        self.slices_listed |= updates.slices.is_complete_list;
        self.node_listed |= updates.node.is_some();
        if let Some(Some(node)) = updates.node {
            self.node = node;
        }

        let mut services = Vec::from_iter(updates.services.with_deletions(self.services.keys()));
        // Deletions first and then by age, so that the limit refuses the newest.
        services.sort_unstable_by_key(|(_, service)| service.as_ref().map(|new| new.created));
        let mut refused = Vec::new();
        for (key, service) in services {
            let is_full = self.services.len() >= limits::SERVICES;
            if is_full && service.is_some() && !self.services.contains_key(&key) {
                refused.push(key);
            } else {
                self.set_service(key, service, &mut touched);
            }
        }
        if let Some(first) = refused.first() {
            touched.warnings.push(format!(
                "skipped {} Services, among them {first}: over the limit of {} Services",
                refused.len(),
                limits::SERVICES
            ));
        }

        for (key, slice) in updates.slices.with_deletions(self.slices.keys()) {
            self.set_slice(key, slice, &mut touched);
        }
        let splits = touched.services.iter().filter_map(|key| self.splits_naming.get(key));
        let splits = Vec::from_iter(splits.flatten().cloned());
        touched.services.extend(splits);
        touched
    }

    fn set_service(
        &mut self,
        key: ObjectKey,
        new: Option<Arc<Service>>,
        touched: &mut ClusterChanges,
    ) {
        if self.services.get(&key) == new.as_ref() {
            return;
        }
        let old = replace(&mut self.services, &key, new.clone());
        let (old, new) = (old.as_deref(), new.as_deref());
        self.index_split(&key, old, new);
        touched.notices.extend(newly_bad_annotations(&key, old, new));
        let [old, new] = [old, new]
            .map(|it| Vec::from_iter(it.into_iter().flat_map(Service::all_problems).cloned()));
        self.note_problems("Service", &key, &old, &new, touched);
        touched.services.insert(key);
    }

    fn index_split(&mut self, key: &ObjectKey, old: Option<&Service>, new: Option<&Service>) {
        let [old, new] = [old, new]
            .map(|it| it.into_iter().flat_map(Service::split).map(|it| key.sibling(&it.service)));
        for named in old {
            if let Entry::Occupied(mut splits) = self.splits_naming.entry(named) {
                splits.get_mut().remove(key);
                if splits.get().is_empty() {
                    splits.remove();
                }
            }
        }
        for named in new {
            self.splits_naming.entry(named).or_default().insert(key.clone());
        }
    }

    fn set_slice(&mut self, key: ObjectKey, new: Option<Arc<Slice>>, touched: &mut ClusterChanges) {
        if self.slices.get(&key) == new.as_ref() {
            return;
        }
        let old = replace(&mut self.slices, &key, new.clone());
        let owner = |slice: &Slice| ObjectKey {
            namespace: key.namespace.clone(),
            name: slice.service.clone(),
        };
        if let Some(old) = &old {
            let service = owner(old);
            if let Some(slices) = self.slices_of.get_mut(&service) {
                slices.retain(|slice| !Arc::ptr_eq(slice, old));
                if slices.is_empty() {
                    self.slices_of.remove(&service);
                }
            }
            touched.services.insert(service);
        }
        if let Some(new) = &new {
            let service = owner(new);
            self.slices_of.entry(service.clone()).or_default().push(Arc::clone(new));
            touched.services.insert(service);
            if old.as_ref().is_none_or(|old| old.triggered != new.triggered) {
                touched.triggers.extend(new.triggered.map(|time| (new.family, time)));
            }
        }
        let [old, new] = [&old, &new].map(|it| it.as_ref().map_or(&[][..], |it| &it.problems));
        self.note_problems("EndpointSlice", &key, old, new, touched);
    }

    fn note_problems(
        &mut self,
        kind: &str,
        key: &ObjectKey,
        old: &[String],
        new: &[String],
        touched: &mut ClusterChanges,
    ) {
        self.objects_with_problems += usize::from(!new.is_empty());
        self.objects_with_problems -= usize::from(!old.is_empty());
        if !new.is_empty() && old != new {
            touched.warnings.push(format!("{kind} {key}: skipped {}", new.join("; ")));
        }
    }
}

fn newly_bad_annotations(
    key: &ObjectKey,
    old: Option<&Service>,
    new: Option<&Service>,
) -> Vec<Notice> {
    let [old, new] = [old, new].map(|service| service?.annotations.as_deref());
    let Some(new) = new else { return Vec::new() };
    let known = old.filter(|old| old.uid == new.uid).map_or(&[][..], |old| &old.problems);
    let notices = new.problems.iter().filter(|it| !known.contains(it)).map(|problem| Notice {
        about: Subject::Service { key: key.clone(), uid: new.uid.clone() },
        reason: "InvalidAnnotation",
        note: format!("shunt skipped {problem}"),
    });
    notices.collect()
}

fn replace<T>(map: &mut FxHashMap<ObjectKey, T>, key: &ObjectKey, new: Option<T>) -> Option<T> {
    match new {
        Some(new) => map.insert(key.clone(), new),
        None => map.remove(key),
    }
}
