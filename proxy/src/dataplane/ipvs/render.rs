//! The mode's state as `ipvsadm -R` reads it, with all that is not IPVS's own in comments.

use std::fmt::Write;

use super::state::{LINK, Options, State};
use super::{compile, rules};
use crate::config::DataplaneSettings;
use crate::dataplane::xtables;
use crate::net::{Family, Protocol};
use crate::plan::Plan;

pub(crate) fn render(plan: &Plan, settings: &DataplaneSettings, family: Option<Family>) -> String {
    let state = compile::whole(plan, settings);
    let mut text = String::new();
    for &family in plan.families.keys().filter(|it| family.is_none_or(|only| only == **it)) {
        let _infallible = write_state(&mut text, &state, family);
        let rules = xtables::render(&rules::tables(plan, settings, family));
        text.extend(rules.lines().map(|line| format!("# {line}\n")));
    }
    text
}

fn write_state(text: &mut String, state: &State, family: Family) -> std::fmt::Result {
    for (frontend, server) in state.servers.iter().filter(|(it, _)| it.family() == family) {
        let service = match frontend.protocol {
            Protocol::Tcp => "-t",
            Protocol::Udp => "-u",
            Protocol::Sctp => "--sctp-service",
        };
        let address = frontend.address();
        let Options { scheduler, flags, timeout, .. } = &server.options;
        write!(text, "-A {service} {address} -s {scheduler}")?;
        if flags & Options::FALL_BACK != 0 {
            write!(text, " -b flag-1")?;
        }
        if flags & Options::HASH_PORT != 0 {
            write!(text, ",flag-2")?;
        }
        if flags & Options::PERSISTENT != 0 {
            write!(text, " -p {timeout}")?;
        }
        writeln!(text)?;
        for backend in server.serving.iter() {
            writeln!(text, "-a {service} {address} -r {backend} -m -w 1")?;
        }
    }
    for (ip, holding) in state.addresses.iter().filter(|(ip, _)| family.holds(**ip)) {
        match holding.local {
            true => writeln!(text, "# address {ip} on {LINK}")?,
            false => writeln!(text, "# address {ip} steered by port")?,
        }
    }
    for entry in state.entries.iter().filter(|entry| entry.set.family == family) {
        writeln!(text, "# ipset add {} {}", entry.set, entry.member)?;
    }
    Ok(())
}
