//! Looks at the kernel's tables without the tools: in microseconds, and creating nothing.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use netlink_packet_core::NLM_F_DUMP;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use rustc_hash::FxHasher;
use smol_str::SmolStr;

use super::rules::is_built_in;
use super::{IptablesTable, Variant};
use crate::kernel::conntrack;
use crate::kernel::netlink::{self, Batch, Socket};
use crate::net::Family;

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_USE: u16 = 6;
const NFTA_GEN_ID: u16 = 1;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;
const NFTA_EXPR_NAME: u16 = 1;

pub(super) fn exists(variant: Variant, family: Family, table: IptablesTable) -> Result<bool> {
    match variant {
        Variant::Legacy => Ok(legacy_info(family, table)?.is_some()),
        Variant::Nft => has_nft_table(family, table.name()),
    }
}

pub(crate) fn has_nft_table(family: Family, name: &str) -> Result<bool> {
    let mut found = false;
    ask_nftables(libc::NFT_MSG_GETTABLE, 0, family, &[(NFTA_TABLE_NAME, name)], |_| found = true)?;
    Ok(found)
}

/// The names of nftables' tables, of every family.
pub(crate) fn nft_tables() -> Result<Vec<String>> {
    let mut names = Vec::new();
    ask_nftables(libc::NFT_MSG_GETTABLE, NLM_F_DUMP, None, &[], |table| {
        names.push(text(table, NFTA_TABLE_NAME).to_owned());
    })?;
    Ok(names)
}

pub(super) fn holds_rules(variant: Variant, family: Family, table: IptablesTable) -> Result<bool> {
    match variant {
        Variant::Legacy => Ok(legacy_info(family, table)?.is_some_and(|info| !info.is_bare())),
        Variant::Nft => any_nft_chain(family, table, |_, uses| uses > 0),
    }
}

/// False only when the table has no chain that `wanted` accepts.
pub(super) fn may_hold(
    variant: Variant,
    family: Family,
    table: IptablesTable,
    wanted: impl Fn(&str) -> bool,
) -> Result<bool> {
    match variant {
        Variant::Legacy => holds_rules(variant, family, table),
        Variant::Nft => any_nft_chain(family, table, |name, _| wanted(name)),
    }
}

/// The sizes of the filter table's INPUT and FORWARD, each in some unit, if the chain exists.
pub(super) type FilterSizes = [Option<u32>; 2];

/// Costs the same however large the table is.
pub(super) fn filter_sizes(variant: Variant, family: Family) -> Result<FilterSizes> {
    if variant == Variant::Legacy {
        let info = legacy_info(family, IptablesTable::Filter)?;
        let hooks = [libc::NF_INET_LOCAL_IN, libc::NF_INET_FORWARD].map(|hook| hook as usize);
        return Ok(
            hooks.map(|hook| info.map(|it| it.underflow[hook].wrapping_sub(it.hook_entry[hook])))
        );
    }
    let mut sizes = FilterSizes::default();
    for (chain, size) in ["INPUT", "FORWARD"].into_iter().zip(&mut sizes) {
        let names = [(NFTA_CHAIN_TABLE, IptablesTable::Filter.name()), (NFTA_CHAIN_NAME, chain)];
        ask_nftables(libc::NFT_MSG_GETCHAIN, 0, family, &names, |chain| {
            *size = Some(number(chain, NFTA_CHAIN_USE));
        })?;
    }
    Ok(sizes)
}

/// Whether the kernel has this match, or can load it.
pub(crate) fn has_match(family: Family, name: &str) -> bool {
    has_extension(family, name, false)
}

pub(super) fn has_target(family: Family, name: &str) -> bool {
    has_extension(family, name, true)
}

fn has_extension(family: Family, name: &str, is_target: bool) -> bool {
    const GET_EXTENSION: u16 = (libc::NFNL_SUBSYS_NFT_COMPAT as u16) << 8;
    const NFTA_COMPAT_NAME: u16 = 1;
    const NFTA_COMPAT_REV: u16 = 2;
    const NFTA_COMPAT_TYPE: u16 = 3;
    let mut request = Batch::default();
    request.push(GET_EXTENSION, 0, &conntrack::header(family), |attributes| {
        attributes.text(NFTA_COMPAT_NAME, name);
        attributes.put(NFTA_COMPAT_REV, &0u32.to_be_bytes());
        attributes.put(NFTA_COMPAT_TYPE, &u32::from(is_target).to_be_bytes());
    });
    let mut found = false;
    // The kernel flags the reply as the first of many, so the query always ends in an error.
    let _ =
        Socket::open(NETLINK_NETFILTER).and_then(|mut it| it.query(&request, |_, _| found = true));
    found
}

/// Grows by one with each nftables transaction in this network namespace.
pub(crate) fn nft_generation() -> Result<u32> {
    let mut generation = 0;
    ask_nftables(libc::NFT_MSG_GETGEN, 0, Family::V4, &[], |reply| {
        generation = number(reply, NFTA_GEN_ID);
    })?;
    Ok(generation)
}

fn any_nft_chain(
    family: Family,
    table: IptablesTable,
    test: impl Fn(&str, u32) -> bool,
) -> Result<bool> {
    let mut found = false;
    nft_chains(family, table, |name, uses| found |= test(name, uses))?;
    Ok(found)
}

/// Visits each chain's name, with the number of its rules and of the jumps to it.
pub(super) fn nft_chains(
    family: Family,
    table: IptablesTable,
    mut visit: impl FnMut(&str, u32),
) -> Result<()> {
    if !has_nft_table(family, table.name())? {
        return Ok(());
    }
    ask_nftables(libc::NFT_MSG_GETCHAIN, NLM_F_DUMP, family, &[], |chain| {
        if text(chain, NFTA_CHAIN_TABLE) == table.name() {
            visit(text(chain, NFTA_CHAIN_NAME), number(chain, NFTA_CHAIN_USE));
        }
    })
}

/// A chain, with a hash that changes with its rules but not with their counters.
pub(super) struct ChainPrint {
    pub name: SmolStr,
    pub hash: u64,
    pub rules: usize,
}

/// Of each chain that the tools can list.
pub(super) fn nft_chain_prints(family: Family, table: IptablesTable) -> Result<Vec<ChainPrint>> {
    if !has_nft_table(family, table.name())? {
        return Ok(Vec::new());
    }
    let mut socket = Socket::open(NETLINK_NETFILTER).context(CANNOT_ASK)?;
    let names = listable_chains(&mut socket, family, table).context(CANNOT_ASK)?;
    let prints = names.into_iter().map(|name| {
        let (mut hasher, mut rules) = (FxHasher::default(), 0);
        // A dump of the whole table would walk it from the start for each datagram.
        let of_chain = [(NFTA_RULE_TABLE, table.name()), (NFTA_RULE_CHAIN, &*name)];
        let dumped =
            query(&mut socket, libc::NFT_MSG_GETRULE, NLM_F_DUMP, family, &of_chain, |rule| {
                hash_rule(rule, &mut hasher);
                rules += 1;
            });
        tolerate(dumped).map(|()| ChainPrint { name, hash: hasher.finish(), rules })
    });
    prints.collect()
}

fn listable_chains(
    socket: &mut Socket,
    family: Family,
    table: IptablesTable,
) -> io::Result<BTreeSet<SmolStr>> {
    // A dump skips a chain if an earlier one is deleted meanwhile. Several will not skip the same.
    const DUMPS: usize = 3;
    let mut in_any_dump = BTreeSet::new();
    for _ in 0..DUMPS {
        let mut names = BTreeSet::new();
        let dumped = query(socket, libc::NFT_MSG_GETCHAIN, NLM_F_DUMP, family, &[], |chain| {
            let name = text(chain, NFTA_CHAIN_NAME);
            let has_hook = netlink::attribute(chain, NFTA_CHAIN_HOOK).is_some();
            if text(chain, NFTA_CHAIN_TABLE) == table.name()
                && has_hook == is_built_in(name)
                && is_chain_name(name)
            {
                names.insert(SmolStr::from(name));
            }
        });
        match dumped {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                in_any_dump.append(&mut names)
            }
            dumped => return dumped.map(|()| names),
        }
    }
    Ok(in_any_dump)
}

/// `nft` can give a chain a name that would not be one word to the tools.
fn is_chain_name(name: &str) -> bool {
    let is_plain = |letter: char| !letter.is_whitespace() && !"\"\\".contains(letter);
    (1..=28).contains(&name.len()) && !name.starts_with(['-', '!']) && name.chars().all(is_plain)
}

fn hash_rule(rule: &[u8], hasher: &mut FxHasher) {
    let expressions = netlink::attribute(rule, NFTA_RULE_EXPRESSIONS).unwrap_or_default();
    for (_, expression) in netlink::attributes(expressions) {
        if netlink::attribute(expression, NFTA_EXPR_NAME) != Some(b"counter\0") {
            expression.hash(hasher);
        }
    }
    netlink::attribute(rule, NFTA_RULE_USERDATA).hash(hasher);
}

const CANNOT_ASK: &str = "cannot ask the kernel about iptables' tables";

/// Visits nothing when the object is missing, or nftables itself is.
fn ask_nftables(
    message: libc::c_int,
    flags: u16,
    family: impl Into<Option<Family>>,
    names: &[(u16, &str)],
    visit: impl FnMut(&[u8]),
) -> Result<()> {
    let socket = Socket::open(NETLINK_NETFILTER);
    tolerate(socket.and_then(|mut it| query(&mut it, message, flags, family, names, visit)))
}

fn query(
    socket: &mut Socket,
    message: libc::c_int,
    flags: u16,
    family: impl Into<Option<Family>>,
    names: &[(u16, &str)],
    mut visit: impl FnMut(&[u8]),
) -> io::Result<()> {
    let family = match family.into() {
        Some(Family::V4) => libc::NFPROTO_IPV4,
        Some(Family::V6) => libc::NFPROTO_IPV6,
        None => libc::NFPROTO_UNSPEC,
    };
    let header = [family as u8, 0, 0, 0];
    let mut request = Batch::default();
    request.push(
        (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16,
        flags,
        &header,
        |attributes| {
            names.iter().for_each(|(kind, name)| attributes.text(*kind, name));
        },
    );
    socket.query(&request, |_, reply| visit(reply.get(header.len()..).unwrap_or_default()))
}

fn tolerate(outcome: io::Result<()>) -> Result<()> {
    const ABSENT: [i32; 4] = [libc::ENOENT, libc::EINVAL, libc::EOPNOTSUPP, libc::EPROTONOSUPPORT];
    match outcome {
        Err(error) if error.raw_os_error().is_some_and(|code| ABSENT.contains(&code)) => Ok(()),
        // A dump that ran beside a transaction still shows the chains that it did not touch.
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        outcome => outcome.context(CANNOT_ASK),
    }
}

fn text(attributes: &[u8], kind: u16) -> &str {
    let value = netlink::attribute(attributes, kind).unwrap_or_default();
    str::from_utf8(value).unwrap_or_default().trim_end_matches('\0')
}

fn number(attributes: &[u8], kind: u16) -> u32 {
    let value = netlink::attribute(attributes, kind).and_then(<[u8]>::first_chunk);
    value.map_or(0, |bytes| u32::from_be_bytes(*bytes))
}

/// `struct ipt_getinfo`. It changes with any rule or chain that is added or deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct LegacyInfo {
    name: [u8; 32],
    valid_hooks: u32,
    hook_entry: [u32; 5],
    underflow: [u32; 5],
    entries: u32,
    size: u32,
}

impl LegacyInfo {
    /// A new table has a policy for each hook, and an end marker.
    fn is_bare(&self) -> bool {
        self.entries <= self.valid_hooks.count_ones() + 1
    }
}

/// The names of the legacy tables that exist.
pub(crate) fn legacy_tables(family: Family) -> Result<Vec<String>> {
    let list = if family == Family::V4 { "ip_tables_names" } else { "ip6_tables_names" };
    match std::fs::read_to_string(format!("/proc/thread-self/net/{list}")) {
        Ok(names) => Ok(names.lines().map(String::from).collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error).with_context(|| format!("cannot read /proc/net/{list}")),
    }
}

pub(super) fn legacy_info(family: Family, table: IptablesTable) -> Result<Option<LegacyInfo>> {
    const SO_GET_INFO: libc::c_int = 64;
    let (domain, level) = match family {
        Family::V4 => (AddressFamily::Inet, libc::SOL_IP),
        Family::V6 => (AddressFamily::Inet6, libc::SOL_IPV6),
    };
    // Asking about a table creates it, so check the list of existing tables first.
    if !legacy_tables(family)?.iter().any(|name| name == table.name()) {
        return Ok(None);
    }
    let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut info = LegacyInfo::default();
    info.name[..table.name().len()].copy_from_slice(table.name().as_bytes());
    let mut length = size_of::<LegacyInfo>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `info`, for which any bytes are valid.
    let status = unsafe {
        let info = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), level, SO_GET_INFO, info, &raw mut length)
    };
    nix::errno::Errno::result(status)
        .with_context(|| format!("cannot ask about the legacy {family} {table} table"))?;
    Ok(Some(info))
}
