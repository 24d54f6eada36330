//! nf_tables over netlink. Attribute numbers are those of `linux/netfilter/nf_tables.h`.

mod expressions;
mod kube_proxy;
mod replies;
mod socket;
mod trace;
mod transaction;
mod user_data;

use crate::kernel::netlink::{Attributes, Batch};
use crate::net::Family;

pub(crate) use kube_proxy::read_kube_proxy;
pub(super) use socket::NftSocket;
pub(crate) use trace::NftChain;
pub(super) use trace::{NftRule, TraceMessage, TraceVerdict};
pub(super) use transaction::Transaction;

/// The first attribute of every request names the table.
const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const LIST_ELEM: u16 = 1;
const GEN_ID: u16 = 1;

mod chain {
    pub const NAME: u16 = 3;
    pub const HOOK: u16 = 4;
    pub const POLICY: u16 = 5;
    pub const TYPE: u16 = 7;
    pub const HOOK_NUMBER: u16 = 1;
    pub const HOOK_PRIORITY: u16 = 2;
}

mod rule {
    pub const CHAIN: u16 = 2;
    pub const EXPRESSIONS: u16 = 4;
    pub const USERDATA: u16 = 7;
}

mod set {
    pub const NAME: u16 = 2;
    pub const FLAGS: u16 = 3;
    pub const KEY_TYPE: u16 = 4;
    pub const KEY_LEN: u16 = 5;
    pub const DATA_TYPE: u16 = 6;
    pub const DATA_LEN: u16 = 7;
    pub const DESC: u16 = 9;
    pub const ID: u16 = 10;
    pub const USERDATA: u16 = 13;
    pub const DESC_SIZE: u16 = 1;
}

mod object {
    pub const NAME: u16 = 2;
    pub const KIND: u16 = 3;
    pub const DATA: u16 = 4;
    pub const COUNTER_PACKETS: u16 = 2;
    pub const TIMEOUTS_FAMILY: u16 = 1;
    pub const TIMEOUTS_PROTOCOL: u16 = 2;
    pub const TIMEOUTS_POLICY: u16 = 3;
    pub const POLICY_ESTABLISHED: u16 = 3;
    pub const POLICY_UNACKNOWLEDGED: u16 = 11;
}

mod element {
    pub const LIST_SET: u16 = 2;
    pub const LIST_ELEMENTS: u16 = 3;
    pub const KEY: u16 = 1;
    pub const DATA: u16 = 2;
    pub const TIMEOUT: u16 = 4;
    pub const EXPIRATION: u16 = 5;
}

mod data {
    pub const VALUE: u16 = 1;
    pub const VERDICT: u16 = 2;
    pub const VERDICT_CODE: u16 = 1;
    pub const VERDICT_CHAIN: u16 = 2;
}

fn protocol_family(family: Family) -> u8 {
    match family {
        Family::V4 => libc::NFPROTO_IPV4 as u8,
        Family::V6 => libc::NFPROTO_IPV6 as u8,
    }
}

fn message_type(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

/// A table, as requests address it.
#[derive(Clone, Copy, Debug)]
struct TableRef<'a> {
    family: Family,
    table: &'a str,
}

impl TableRef<'_> {
    fn request(
        self,
        batch: &mut Batch,
        message: i32,
        flags: i32,
        write: impl FnOnce(&mut Attributes<'_>),
    ) {
        let header = [protocol_family(self.family), 0, 0, 0];
        batch.push(message_type(message), flags as u16, &header, |request| {
            request.text(TABLE_NAME, self.table);
            write(request);
        });
    }
}

/// The kinds of attribute that nf_tables adds to netlink's own.
trait NftAttributes {
    fn number(&mut self, kind: u16, number: u32);
    fn value(&mut self, kind: u16, bytes: &[u8]);
    fn verdict(&mut self, kind: u16, code: i32, chain: Option<&str>);
}

impl NftAttributes for Attributes<'_> {
    fn number(&mut self, kind: u16, number: u32) {
        self.put(kind, &number.to_be_bytes());
    }

    fn value(&mut self, kind: u16, bytes: &[u8]) {
        self.nest(kind, |nested| nested.put(data::VALUE, bytes));
    }

    fn verdict(&mut self, kind: u16, code: i32, chain: Option<&str>) {
        self.nest(kind, |nested| {
            nested.nest(data::VERDICT, |verdict| {
                verdict.number(data::VERDICT_CODE, code as u32);
                chain.inspect(|chain| verdict.text(data::VERDICT_CHAIN, chain));
            });
        });
    }
}
