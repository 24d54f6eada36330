//! The few rules that this mode keeps in iptables.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;

use super::audit::{Audit, lock};
use super::gate::IptablesGate;
use super::localhost::LocalhostRouting;
use crate::config::DataplaneSettings;
use crate::dataplane::Drift;
use crate::dataplane::xtables::{FilterAccepts, IptablesTools};
use crate::plan::{Change, Plan};

pub(super) struct IptablesRules {
    /// An audit holds the lock while it runs the tools, which may list thousands of others' rules.
    writers: Arc<Mutex<Writers>>,
    audit: Option<Audit>,
}

pub(super) struct Writers {
    pub forward: FilterAccepts,
    pub gate: IptablesGate,
    pub localhost: LocalhostRouting,
}

impl Writers {
    pub(super) fn drift(&mut self, plan: &Plan) -> Result<Drift> {
        let mut drift = self.forward.drift(plan)?;
        drift.absorb(self.localhost.drift()?);
        drift.absorb(self.gate.drift(plan));
        Ok(drift)
    }
}

impl IptablesRules {
    pub(super) fn new(settings: &DataplaneSettings) -> IptablesRules {
        let tools = IptablesTools::default();
        let writers = Writers {
            forward: FilterAccepts::new(&tools, settings.marks(), None),
            gate: IptablesGate::new(&tools, settings.connection_mark),
            localhost: LocalhostRouting::new(&tools),
        };
        IptablesRules { writers: Arc::new(writers.into()), audit: None }
    }

    /// Waits for a running audit.
    pub(super) fn writers(&self) -> MutexGuard<'_, Writers> {
        lock(&self.writers)
    }

    pub(super) fn apply(&self, change: &Change, plan: &Plan) -> Result<()> {
        match change.health_ports.is_empty() {
            true => Ok(()),
            false => self.writers().forward.apply(change, plan),
        }
    }

    pub(super) fn follow_firewall(&self, plan: &Plan) -> Result<Drift> {
        match self.audit.as_ref().is_none_or(Audit::is_finished) {
            true => self.writers().forward.follow_changes(plan),
            false => Ok(Drift::default()),
        }
    }

    pub(super) fn start_audit(&mut self, plan: &Plan) -> Result<()> {
        if self.audit.is_none() {
            let (families, health_ports) = (plan.families.clone(), plan.health_ports.clone());
            let plan = Plan { families, health_ports, ..Plan::default() };
            let writers = Arc::clone(&self.writers);
            let passes = move || lock(&writers).drift(&plan).is_ok_and(|drift| drift.is_empty());
            self.audit = Some(Audit::start(passes)?);
        }
        Ok(())
    }

    /// The plan may have changed since the audit began, so what it found is looked at again.
    pub(super) fn finish_check(&mut self, plan: &Plan) -> Result<Drift> {
        match self.audit.take_if(|audit| audit.is_finished()).is_none_or(Audit::passes) {
            true => Ok(Drift::default()),
            false => self.writers().drift(plan),
        }
    }
}
