//! A proxy's start, restart and clean-up, and what it holds once it has started.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use shunt_lab::Mode;

use super::Trial;
use crate::scale::background::longest_stall;
use crate::scale::cluster::Replacement;
use crate::scale::measure;
use crate::usage;

impl Trial<'_> {
    pub fn start(&mut self) -> Result<()> {
        // Loading the program from disk is no part of the comparison.
        self.node.proxy.bare_command(&self.how_to_launch()?)?.arg("--version").output()?;
        let kernel_before = usage::kernel_memory()?;
        let started = longest_stall(|| {
            self.start_to_traffic()?;
            self.settle()
        });
        // The kernel frees a transaction's scaffolding some time after the commit.
        usage::let_machine_rest(self.conditions.budget.rest / 4)?;
        let kernel = usage::kernel_memory()?.saturating_sub(kernel_before) as f64;
        let (own, children) =
            (usage::peak_memory(self.pid()?)? as f64, self.children_memory as f64);
        let (cpu, stall) = started.inspect_err(|error| {
            if error.is::<super::OutOfTime>() {
                self.record_unfinished(measure::ALL_MEMORY, own + children + kernel);
            }
        })?;
        self.record(measure::START_CPU, cpu.total());
        self.record(measure::START_CHILD_CPU, cpu.children);
        self.record(measure::START_STALL, stall);
        self.record(measure::MEMORY, own);
        self.record(measure::CHILD_MEMORY, children);
        self.record(measure::KERNEL_MEMORY, kernel);
        self.record(measure::ALL_MEMORY, own + children + kernel);
        Ok(())
    }

    pub fn start_to_traffic(&mut self) -> Result<()> {
        let (mut waiting, started) = (self.sampled(), self.launch(None)?);
        let took = self.until(measure::START, started, |trial| {
            while let Some(service) = waiting.last() {
                if trial.node.pod.connect(service.frontend(), &trial.node.backend)?.is_none() {
                    return Ok(false);
                }
                waiting.pop();
            }
            Ok(true)
        })?;
        self.record(measure::START, took);
        Ok(())
    }

    pub fn count_rules(&mut self) -> Result<()> {
        if matches!(self.contender.mode, Mode::Nftables | Mode::Ebpf) && !self.contender.is_peer() {
            let ruleset = self.node.proxy.node().run("nft --terse --handle list ruleset")?;
            // Tables, chains and sets have their handle behind an opening brace.
            let is_rule = |line: &&str| line.contains("# handle") && !line.contains("{ # handle");
            self.record(measure::RULES, ruleset.lines().filter(is_rule).count() as f64);
        }
        Ok(())
    }

    pub fn restart(&mut self) -> Result<()> {
        let took = self.restart_with(None)?;
        self.record(measure::RESTART, took);
        Ok(())
    }

    /// The old rules carry traffic throughout, so this times a change made while the proxy is down.
    pub(super) fn restart_with(&mut self, flag: Option<&str>) -> Result<f64> {
        self.node.proxy.stop()?;
        let (change, write) = self.replace_endpoint(self.changeable(1))?;
        write.wait()?;
        let change = Replacement { sent: self.launch(flag)?, ..change };
        let took = self.await_arrival(measure::RESTART, &change)?;
        self.settle()?;
        Ok(took)
    }

    pub fn clean_up(&mut self) -> Result<()> {
        let proxy = self.node.proxy;
        proxy.stop()?;
        let mut command = proxy.bare_command(&self.how_to_launch()?)?;
        command.arg("--cleanup").stdin(Stdio::null());
        let (took, stall) = longest_stall(|| {
            let (began, output) = (Instant::now(), proxy.node().output(command)?);
            ensure!(output.status.success(), "{output:?}");
            let took = began.elapsed().as_secs_f64();
            // The kernel frees the rules after the command has ended.
            usage::let_machine_rest(self.conditions.budget.rest)?;
            Ok(took)
        })?;
        for service in self.sampled() {
            let arrival = self.node.pod.connect(service.frontend(), &self.node.backend)?;
            ensure!(arrival.is_none(), "{} answers after the clean-up", service.frontend());
        }
        self.record(measure::CLEAN_UP, took);
        self.record(measure::CLEAN_UP_STALL, stall);
        Ok(())
    }

    /// Makes shunt check its rules now, which `shunt explain` does.
    pub fn ask_for_a_check(&self) -> Result<()> {
        let Some(service) = self.sampled().pop().filter(|_| !self.contender.is_peer()) else {
            return Ok(());
        };
        let mut command = self.node.proxy.bare_command(&self.how_to_launch()?)?;
        command.args(["explain", &service.frontend().to_string()]);
        let output = self.node.proxy.node().output(command)?;
        ensure!(output.status.success(), "{output:?}");
        Ok(())
    }
}
