//! Follows the node's links, routes and neighbours: attaches the programs, and ends leases.

mod attacher;
mod changes;
mod driver;
mod facts;
mod rtnetlink;
mod tc;
mod watcher;
mod xdp;
mod xdp_hook;

use std::sync::{Arc, Mutex, PoisonError, mpsc};

use anyhow::Result;
use smol_str::SmolStr;

use self::attacher::Attacher;
use self::facts::LinkReader;
use self::watcher::Watcher;
use self::xdp::XdpLinks;
use super::maps::Controls;
use super::object::{BRIDGED, Object, PROGRAMS};
use super::pins::Pins;
use super::worker::Worker;
use crate::dataplane::Drift;

/// Dropping it ends its threads, and leaves the kernel as it is.
pub(super) struct Links {
    /// The attacher ends with the watcher, which must therefore be dropped first.
    _watcher: Worker,
    _attacher: Worker,
    repairs: Arc<Mutex<Drift>>,
}

impl Links {
    pub(super) fn start(
        object: &mut Object,
        controls: &Arc<Controls>,
        pins: Option<Pins>,
        xdp_links: &[SmolStr],
    ) -> Result<Links> {
        let (repairs, (sender, changes)) = (Arc::default(), mpsc::channel());
        let xdp = XdpLinks::new(object, pins, xdp_links)?;
        let attacher = Attacher::new(object, xdp, Arc::clone(controls), Arc::clone(&repairs))?;
        let watcher =
            Watcher::subscribe(object.map(BRIDGED)?.try_into()?, Arc::clone(controls), sender)?;
        let _watcher = Worker::spawn("leases", |stop| watcher.run(&stop))?;
        let _attacher = Worker::spawn("links", move |_| attacher.run(&changes))?;
        Ok(Links { _watcher, _attacher, repairs })
    }

    /// What was found amiss, and has already been mended, since the last call.
    pub(super) fn take_repairs(&self) -> Drift {
        std::mem::take(&mut self.repairs.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Takes shunt's programs off every link, going on past errors. True if there were any.
pub(super) fn detach_all() -> Result<bool> {
    let (mut reader, mut outcome) = (LinkReader::open()?, Ok(false));
    for index in reader.indexes()? {
        // A link that cannot be read never got the programs.
        let Ok(Some(facts)) = reader.read(index) else { continue };
        for ((_, direction), attached) in PROGRAMS.into_iter().zip(&facts.attached) {
            if attached.ours.is_some() {
                outcome = outcome.and(reader.tc.detach(facts.hook(direction)).map(|()| true));
            }
        }
    }
    outcome
}
