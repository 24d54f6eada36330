//! Small XDP programs: another owner's, and the two that the benchmark of a node's cost needs.
//! Each stays attached until its result is dropped.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;

use super::size_filter::{Instruction, LINK_CREATE, bpf, load_code};
use crate::{Family, Host};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE: u32 = 2;
const HASH_MAP: u32 = 1;
const XDP_PROGRAM: u32 = 6;
const XDP_HOOK: u32 = 37;
const XDP_DROP: u32 = 1;
const XDP_PASS: u32 = 2;
const LOOKUP: u32 = 1;
const REDIRECT: u32 = 23;
const EXIT: Instruction = Instruction(0x95, 0, 0, 0);
const PASS: [Instruction; 2] = [Instruction(0xb7, 0, 0, XDP_PASS), EXIT];

impl Host {
    pub fn attach_passing_xdp(&self, link: &'static str) -> Result<OwnedFd> {
        self.enter(move || attach(link, &PASS))
    }

    /// Drops small UDP packets, which [`Host::sunk`] counts.
    pub fn attach_xdp_sink(&self, link: &'static str, family: Family) -> Result<OwnedFd> {
        let code = for_small_udp(family, vec![Instruction(0xb7, 0, 0, XDP_DROP), EXIT]);
        self.enter(move || attach(link, &code))
    }

    pub fn sunk(&self, link: &str) -> Result<u64> {
        let counters = self.inspect(&format!("ethtool -S {link}"))?;
        let drops = counters.lines().filter_map(|line| line.split_once("_xdp_drops:"));
        drops.map(|(_, count)| Ok(count.trim().parse::<u64>()?)).sum()
    }

    /// The least that a balancer does: looks a small UDP packet's source port up in a hash map
    /// that holds `ports`, overwrites the end of its destination, and sends it out by `to`.
    pub fn attach_bare_rewrite(
        &self,
        [from, to]: [&'static str; 2],
        family: Family,
        ports: std::ops::Range<u16>,
    ) -> Result<OwnedFd> {
        let port = family.pick(34, 54);
        self.enter(move || {
            let map = bpf(MAP_CREATE, &[HASH_MAP, 2, 4, 1 << 16])?;
            let fd = map.as_raw_fd() as u32;
            for key in ports.map(u16::to_be) {
                let value = u32::from(key);
                let request = [fd.into(), (&raw const key) as u64, (&raw const value) as u64, 0];
                // SAFETY: the kernel reads the request, and a key and a value of the map's sizes.
                let status =
                    unsafe { libc::syscall(libc::SYS_bpf, MAP_UPDATE, &raw const request, 32) };
                nix::errno::Errno::result(status)?;
            }
            let rewrite = vec![
                Instruction(0x69, 0x62, port, 0),             // r2 = the source port
                Instruction(0x6b, 0x2a, -8, 0),               // put it on the stack
                Instruction(0xbf, 0xa2, 0, 0),                // r2 = the stack
                Instruction(0x07, 2, 0, -8_i32 as u32),       // r2 -= 8
                Instruction(0x18, 0x11, 0, fd),               // r1 = the map
                Instruction(0, 0, 0, 0),                      // the upper half of that
                Instruction(0x85, 0, 0, LOOKUP),              // r0 = its value
                Instruction(0x15, 0, 2, 0),                   // if there is none, skip two
                Instruction(0x61, 0x01, 0, 0),                // r1 = *r0
                Instruction(0x63, 0x16, port - 4, 0),         // the end of the destination = r1
                Instruction(0xb7, 1, 0, if_nametoindex(to)?), // r1 = the link
                Instruction(0xb7, 2, 0, 0),                   // r2 = no flags
                Instruction(0x85, 0, 0, REDIRECT),
                EXIT,
            ];
            attach(from, &for_small_udp(family, rewrite))
        })
    }
}

/// Runs `code` with the frame in r6 for UDP frames of 64 to 199 bytes, and passes the rest.
fn for_small_udp(family: Family, code: Vec<Instruction>) -> Vec<Instruction> {
    let (ethertype, protocol) = family.pick((0x0800_u16, 23), (0x86dd, 20));
    let pass = |after: i16| after + code.len() as i16;
    let checks = [
        Instruction(0x61, 0x16, 0, 0),       // r6 = the start
        Instruction(0x61, 0x13, 4, 0),       // r3 = the end
        Instruction(0xbf, 0x62, 0, 0),       // r2 = r6
        Instruction(0x07, 2, 0, 64),         // r2 += 64
        Instruction(0x2d, 0x32, pass(6), 0), // if r2 > r3, pass
        Instruction(0x07, 2, 0, 136),        // r2 += 136
        Instruction(0xbd, 0x32, pass(4), 0), // if r2 <= r3, pass
        Instruction(0x69, 0x62, 12, 0),      // r2 = the ethertype
        Instruction(0x55, 2, pass(2), ethertype.to_be().into()), // if it is another, pass
        Instruction(0x71, 0x62, protocol, 0), // r2 = the protocol
        Instruction(0x55, 2, pass(0), 17),   // if it is not UDP, pass
    ];
    checks.into_iter().chain(code).chain(PASS).collect()
}

fn attach(link: &str, code: &[Instruction]) -> Result<OwnedFd> {
    let program = load_code(XDP_PROGRAM, code)?;
    bpf(LINK_CREATE, &[program.as_raw_fd() as u32, if_nametoindex(link)?, XDP_HOOK, 0])
        .with_context(|| format!("attaching XDP to {link}"))
}
