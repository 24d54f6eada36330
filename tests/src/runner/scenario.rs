//! A scenario, and what it needs of its lab.

use anyhow::Result;

use crate::guest::Kernel;
use crate::{Family, Lab, Mode, Source};

/// What the real kube-proxy makes of a scenario.
#[derive(Clone, Debug)]
pub(super) enum Peer {
    Agrees,
    /// It fails in these modes, for a deliberate difference.
    Differs(Vec<Mode>, &'static str),
    /// The scenario is about shunt alone.
    NotAsked,
}

#[derive(Clone)]
pub struct Scenario {
    pub(super) name: String,
    pub(super) body: fn(&Lab) -> Result<()>,
    pub(super) modes: Vec<Mode>,
    pub(super) families: Vec<Family>,
    pub(super) flags: Vec<String>,
    pub(super) source: Option<Source>,
    pub(super) proxies: usize,
    pub(super) is_fresh: bool,
    pub(super) is_single_stack: bool,
    pub(super) needs_guest: bool,
    pub(super) kernels: Vec<Kernel>,
    pub(super) peer: Peer,
}

/// Makes a [`Scenario`] of a function, named after it and its module.
#[macro_export]
macro_rules! scenario {
    ($body:ident) => {
        $crate::Scenario::new(concat!(module_path!(), "::", stringify!($body)), $body)
    };
}

impl Scenario {
    /// Runs in every mode and both families. `path` begins with a crate's name, which is dropped.
    pub fn new(path: &str, body: fn(&Lab) -> Result<()>) -> Scenario {
        Scenario {
            name: path.split_once("::").map_or(path, |(_, name)| name).into(),
            body,
            modes: Mode::ALL.into(),
            families: Family::BOTH.into(),
            flags: Vec::new(),
            source: None,
            proxies: 1,
            is_fresh: false,
            is_single_stack: false,
            needs_guest: false,
            kernels: Vec::new(),
            peer: Peer::Agrees,
        }
    }

    pub fn modes(self, modes: &[Mode]) -> Scenario {
        Scenario { modes: modes.into(), ..self }
    }

    /// Runs once a mode, with this as the lab's family.
    pub fn family(self, family: Family) -> Scenario {
        Scenario { families: vec![family], ..self }
    }

    /// More flags for the proxy, as `--name=value`.
    pub fn flags(self, flags: &[&str]) -> Scenario {
        Scenario { flags: flags.iter().map(|&flag| flag.into()).collect(), ..self }
    }

    /// Needs this source, whichever the run prefers.
    pub fn source(self, source: Source) -> Scenario {
        Scenario { source: Some(source), ..self }
    }

    /// Needs a lab that no scenario has used.
    pub fn fresh(self) -> Scenario {
        Scenario { is_fresh: true, ..self }
    }

    /// Starts the proxy by itself, in a fresh lab.
    pub fn unstarted(self) -> Scenario {
        Scenario { proxies: 0, ..self.fresh() }
    }

    /// Needs a proxy on `node_b` too.
    pub fn on_both_nodes(self) -> Scenario {
        Scenario { proxies: 2, ..self }
    }

    /// The hosts have addresses of the lab's family only. Without IPv6, the nodes have it disabled.
    pub fn single_stack(self) -> Scenario {
        Scenario { is_single_stack: true, ..self }
    }

    /// Runs in the guest in every mode, as ipvs mode always does.
    pub fn in_guest(self) -> Scenario {
        Scenario { needs_guest: true, ..self }
    }

    /// Runs in the guest, once on each of `kernels`.
    pub fn on_kernels(self, kernels: &[Kernel]) -> Scenario {
        Scenario { kernels: kernels.into(), ..self }
    }

    /// kube-proxy fails this in `modes`, and `difference` says why shunt does otherwise.
    pub fn kube_proxy_fails(self, modes: &[Mode], difference: &'static str) -> Scenario {
        Scenario { peer: Peer::Differs(modes.into(), difference), ..self }
    }

    /// Is about something that kube-proxy does not have, such as shunt's own flags or counters.
    pub fn shunt_only(self) -> Scenario {
        Scenario { peer: Peer::NotAsked, ..self }
    }
}
