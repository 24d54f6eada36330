//! The virtual servers as `ipvsadm -R` reads them. That form has no room for anything else, not
//! even a comment.

use std::fmt::Write;

use super::compile;
use super::state::{ServerOptions, State};
use crate::config::DataplaneSettings;
use crate::net::{Family, Protocol};
use crate::plan::Plan;

pub(crate) fn render(plan: &Plan, settings: &DataplaneSettings, family: Option<Family>) -> String {
    let mut text = String::new();
    let _infallible = write_servers(&mut text, &compile::full_state(plan, settings), family);
    text
}

fn write_servers(text: &mut String, state: &State, family: Option<Family>) -> std::fmt::Result {
    let is_asked_for = |ip| family.is_none_or(|family| family.holds(ip));
    for (frontend, server) in state.servers.iter().filter(|(it, _)| is_asked_for(it.ip)) {
        let service = match frontend.protocol {
            Protocol::Tcp => "-t",
            Protocol::Udp => "-u",
            Protocol::Sctp => "--sctp-service",
        };
        let address = frontend.address();
        let ServerOptions { scheduler, flags, timeout, .. } = &server.options;
        write!(text, "-A {service} {address} -s {scheduler}")?;
        if flags & ServerOptions::FALL_BACK != 0 {
            write!(text, " -b flag-1")?;
        }
        if flags & ServerOptions::HASH_PORT != 0 {
            write!(text, ",flag-2")?;
        }
        if flags & ServerOptions::PERSISTENT != 0 {
            write!(text, " -p {timeout}")?;
        }
        writeln!(text)?;
        for (backend, weight) in server.weighted() {
            writeln!(text, "-a {service} {address} -r {backend} -m -w {weight}")?;
        }
    }
    Ok(())
}
