//! Keeps the XDP program on the links of `--ebpf-xdp-links`, and `shunt_xdp_links` true. Whatever
//! XDP may not do on a link, tc does.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use aya::maps::{Array, MapData, ProgramArray};
use aya::programs::Xdp;
use aya_obj::programs::XdpAttachType;
use bytemuck::Zeroable;
use shunt_maps::Link;
use shunt_maps::xdp::{STAGE_FLOWS, XdpLink};
use smol_str::SmolStr;

use super::driver::Drivers;
use super::facts::{LinkFacts, LinkReader};
use super::xdp_hook::XdpHooks;
use crate::dataplane::ebpf::object::{Object, XDP_ENTRY, XDP_FLOWS, XDP_LINKS, XDP_STAGES};
use crate::dataplane::ebpf::pins::Pins;
use crate::dataplane::ebpf::{metrics, warn_once};

pub(super) struct XdpLinks {
    names: Vec<SmolStr>,
    /// `None` if no link is named, or the kernel refuses the programs.
    loaded: Option<Loaded>,
    hooks: XdpHooks,
    map: Array<MapData, XdpLink>,
    /// By cell.
    written: BTreeMap<u32, XdpLink>,
    /// Each is tried again once it has changed.
    refused: BTreeMap<u32, (LinkFacts, String)>,
    warned: BTreeSet<(SmolStr, String)>,
}

struct Loaded {
    program: Xdp,
    id: u32,
    drivers: Drivers,
    /// The kernel empties it once it has neither a pin nor a descriptor.
    _stages: ProgramArray<MapData>,
}

impl Loaded {
    fn new(object: &mut Object) -> Result<Loaded> {
        let mut stages = ProgramArray::try_from(object.map(XDP_STAGES)?)?;
        stages.set(STAGE_FLOWS, object.xdp_program(XDP_FLOWS)?.fd()?, 0)?;
        let info = object.xdp_program(XDP_ENTRY)?.info()?;
        let (id, drivers) = (info.id(), Drivers::open()?);
        let program = Xdp::from_program_info(info, XDP_ENTRY.into(), XdpAttachType::Interface)?;
        Ok(Loaded { program, id, drivers, _stages: stages })
    }
}

impl XdpLinks {
    pub(super) fn new(object: &mut Object, pins: Option<Pins>, names: &[SmolStr]) -> Result<Self> {
        let loaded = (!names.is_empty()).then(|| Loaded::new(object)).transpose();
        let loaded = loaded.inspect_err(|error| {
            warn_once("everything runs in tc, not in XDP", format_args!("{error:#}"));
        });
        let map: Array<_, XdpLink> = object.map(XDP_LINKS)?.try_into()?;
        let adopted = map.iter().flatten().filter(|link| link.index != 0);
        let mut links = XdpLinks {
            names: names.to_vec(),
            loaded: loaded.unwrap_or_default(),
            hooks: XdpHooks::new(pins),
            written: adopted.map(|link| (XdpLink::cell(link.index), link)).collect(),
            map,
            refused: BTreeMap::new(),
            warned: BTreeSet::new(),
        };
        if links.loaded.is_none() {
            links.write(&[])?;
        }
        Ok(links)
    }

    pub(super) fn is_named(&self, facts: &LinkFacts) -> bool {
        self.loaded.is_some() && self.names.iter().any(|name| *name == facts.name)
    }

    /// Takes the named links that exist, with what tc may do on each. Returns the links on which
    /// XDP may now do more or less than before.
    pub(super) fn follow(
        &mut self,
        named: &[(LinkFacts, Option<Link>)],
        reader: &mut LinkReader,
    ) -> Result<Vec<u32>> {
        if self.loaded.is_none() {
            return Ok(Vec::new());
        }
        let (mut links, mut warnings) = (Vec::new(), BTreeSet::new());
        for name in self.names.clone() {
            let mut warn = |cause: &str| warnings.extend([(name.clone(), cause.to_owned())]);
            let Some((facts, in_tc)) = named.iter().find(|(facts, _)| facts.name == name) else {
                warn("the node lacks this link");
                continue;
            };
            let mut link = XdpLink { index: facts.index, ..XdpLink::zeroed() };
            let allowed = self.attach(facts.index, *in_tc, reader).and_then(|(facts, in_tc)| {
                link.mac = bytemuck::try_pod_read_unaligned(facts.mac()).unwrap_or_default();
                self.allowed(&facts, in_tc, reader, &mut warn)
            });
            link.flags = allowed.inspect_err(|error| warn(&format!("{error:#}"))).unwrap_or(0);
            links.push(link);
        }
        for (link, cause) in warnings.difference(&self.warned) {
            tracing::warn!(?link, cause, "XDP leaves packets to tc");
        }
        self.warned = warnings;
        self.refused.retain(|index, _| links.iter().any(|link| link.index == *index));
        self.write(&links)
    }

    /// The kernel does not announce a change of the program, so the link is read afresh.
    fn attach(
        &mut self,
        index: u32,
        in_tc: Option<Link>,
        reader: &mut LinkReader,
    ) -> Result<(LinkFacts, Link)> {
        let (Some(loaded), Some(in_tc), Some(facts)) =
            (&mut self.loaded, in_tc, reader.read(index)?)
        else {
            bail!("the fast path does not run on such a link");
        };
        if facts.xdp_program == Some(loaded.id) {
            return Ok((facts, in_tc));
        }
        if let Some((_, cause)) = self.refused.get(&index).filter(|(then, _)| *then == facts) {
            bail!("{cause}");
        }
        let attached = self.hooks.attach(&mut loaded.program, index, facts.xdp_program.is_some());
        match &attached {
            Ok(()) => self.refused.remove(&index),
            Err(error) => self.refused.insert(index, (facts.clone(), format!("{error:#}"))),
        };
        attached.map(|()| (facts, in_tc))
    }

    /// The flags of a link that has the program. `warn` gets the cause of each that it lacks.
    fn allowed(
        &mut self,
        facts: &LinkFacts,
        in_tc: Link,
        reader: &mut LinkReader,
        warn: &mut impl FnMut(&str),
    ) -> Result<u16> {
        let Some(Loaded { drivers, .. }) = &mut self.loaded else { return Ok(0) };
        let (driver, [ingress, egress]) = (drivers.xdp_features(facts.index)?, &facts.attached);
        let (from, out) = (XdpLink::FROM, XdpLink::BACK | XdpLink::TO);
        let obstacles = [
            (
                from,
                ingress.others || !in_tc.has(Link::FROM),
                "another owner's program or queue must see what arrives",
            ),
            (
                from,
                drivers.hides_vlan_tags(facts.index)?,
                "the card hides VLAN tags: turn off rx-vlan-hw-parse and rx-vlan-stag-hw-parse",
            ),
            (
                out,
                egress.others
                    || !in_tc.has(Link::TO)
                    || reader.tc.has_shaping_queue(facts.index)?,
                "another owner's program or queue must see what leaves",
            ),
            (XdpLink::REDIRECTS, !driver.redirects, "the driver is not known to redirect frames"),
            // Every card can send a frame back, but a veth does both through its peer.
            (
                if facts.is_veth() { out } else { XdpLink::TO },
                !driver.transmits,
                "the driver is not known to take frames from XDP",
            ),
        ];
        let mut flags = from | XdpLink::REDIRECTS | out;
        for (lost, _, cause) in obstacles.into_iter().filter(|(_, holds, _)| *holds) {
            flags &= !lost;
            warn(cause);
        }
        Ok(flags)
    }

    /// Takes the program off all other links. Returns those whose entries changed.
    fn write(&mut self, links: &[XdpLink]) -> Result<Vec<u32>> {
        let wanted = BTreeMap::from_iter(links.iter().map(|it| (XdpLink::cell(it.index), *it)));
        let mut changed = Vec::new();
        for cell in BTreeSet::from_iter(wanted.keys().chain(self.written.keys())) {
            let (old, new) = (self.written.get(cell), wanted.get(cell));
            if old != new {
                self.map.set(*cell, new.copied().unwrap_or(XdpLink::zeroed()), 0)?;
                changed.extend(old.into_iter().chain(new).map(|link| link.index));
            }
        }
        self.hooks.retain(|index| links.iter().any(|link| link.index == index));
        let count = |flag| wanted.values().filter(|link| link.has(flag)).count();
        if !self.names.is_empty() {
            let attached = wanted.values().filter(|link| link.mac != [0; 3]).count();
            metrics::set_xdp_links([attached, count(XdpLink::FROM), count(XdpLink::BACK)]);
        }
        self.written = wanted;
        Ok(changed)
    }
}
