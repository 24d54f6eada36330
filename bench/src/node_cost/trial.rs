//! One contender under one load.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use nix::time::ClockId;

use super::Options;
use super::case::{Contender, Load};
use super::sender::Frame;
use super::testbed::{FIRST_PORT, Testbed};
use crate::report::quantile;

/// A turn sends to one in so many of the flows. It must be short, since the speed of a virtual
/// machine's core can change many times a second.
const TURNS_A_PASS: usize = 100;
const TURNS_A_ROUND: usize = 10;

pub fn turns(load: Load, options: &Options) -> usize {
    let most = if load == Load::NewFlows { TURNS_A_PASS } else { usize::MAX };
    most.min(usize::from(options.rounds) * TURNS_A_ROUND)
}

pub struct Trial<'a> {
    pub testbed: &'a Testbed,
    load: Load,
    clock: ClockId,
    first_client: SocketAddr,
    frames: Vec<Frame>,
    turn_length: usize,
    /// The packets that were sunk and carried before the first turn.
    counts: [u64; 2],
    times: Vec<f64>,
    _sink: OwnedFd,
}

impl<'a> Trial<'a> {
    pub fn open(testbed: &'a Testbed, load: Load, options: &Options) -> Result<Trial<'a>> {
        let Testbed { lab, sender, contender, frontend, .. } = testbed;
        let source = lab.outside_sources(lab.family)[load as usize];
        let port = |flow| FIRST_PORT + if load == Load::OneFlow { 0 } else { flow };
        let frame = |flow| sender.frame((source, port(flow)).into(), *frontend);
        let frames = (0..options.flows).map(frame).collect::<Result<Vec<_>>>()?;
        let clock = match options.cpu_time {
            true => ClockId::CLOCK_THREAD_CPUTIME_ID,
            false => ClockId::CLOCK_MONOTONIC,
        };
        if contender.translates() {
            // Masquerade would run out of ports.
            lab.node_a.run("conntrack -F")?;
        }
        if contender.translates() && load != Load::NewFlows {
            testbed.establish(if load == Load::OneFlow { &frames[..1] } else { &frames })?;
        }
        let (sink, link) = testbed.sink();
        Ok(Trial {
            testbed,
            load,
            clock,
            first_client: (source, FIRST_PORT).into(),
            turn_length: frames.len() / TURNS_A_PASS,
            frames,
            counts: [0; 2],
            times: Vec::new(),
            _sink: sink.attach_xdp_sink(link, lab.family)?,
        })
    }

    /// Sends each frame once, if there is a flow layer to admit the flows. False if that does not
    /// carry them yet.
    pub fn warm_up(&self) -> Result<bool> {
        let testbed = self.testbed;
        if !(testbed.contender.has_flow_layer() && self.is_fast()) {
            return Ok(true);
        }
        let before = testbed.carried()?;
        testbed.sender.time(&self.frames, self.clock)?;
        Ok((testbed.carried()? - before) * 100 >= self.frames.len() as u64 * 95)
    }

    pub fn take_turn(&mut self) -> Result<()> {
        if self.times.is_empty() {
            self.counts = [self.testbed.sunk()?, self.testbed.carried()?];
        }
        let frames = &self.frames[self.times.len() % TURNS_A_PASS * self.turn_length..];
        self.times.push(self.testbed.sender.time(&frames[..self.turn_length], self.clock)?);
        Ok(())
    }

    /// The seconds for a packet in each round. Fails unless the packets went the intended way.
    pub fn finish(self) -> Result<Vec<f64>> {
        let (testbed, sent) = (self.testbed, (self.times.len() * self.turn_length) as u64);
        let sunk = testbed.sunk()? - self.counts[0];
        ensure!(sunk * 100 >= sent * 98, "only {sunk} of {sent} packets arrived");
        if self.is_fast() {
            // Flows that wait for the other contenders' turns renew their leases more often.
            let percent = if testbed.contender.has_flow_layer() { 60 } else { 98 };
            let carried = testbed.carried()? - self.counts[1];
            ensure!(carried * 100 >= sent * percent, "only {carried} of {sent} took its path");
        }
        if testbed.contender.translates() {
            testbed.check_translation(self.first_client)?;
        }
        Ok(self.times.chunks(TURNS_A_ROUND).map(|turns| quantile(turns, 0.25)).collect())
    }

    /// Whether the packets should skip netfilter.
    fn is_fast(&self) -> bool {
        let contender = self.testbed.contender;
        contender != Contender::KubeProxy
            && !(contender.translates() && self.load == Load::NewFlows)
    }
}
