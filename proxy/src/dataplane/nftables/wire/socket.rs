//! The netlink socket that reads tables and commits transactions.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use libc::NLM_F_DUMP;

use super::{TableRef, Transaction, element, message_type, object, replies, set};
use crate::dataplane::nftables::model::{Element, ObjectKind, TableSummary};
use crate::kernel::netlink::{Batch, Socket};
use crate::net::Family;

/// A commit by another program interrupts a dump, which must then start again.
const DUMP_ATTEMPTS: usize = 20;
const NETFILTER_HEADER: usize = 4;

pub(crate) struct NftSocket(Socket);

impl NftSocket {
    /// Fails where the kernel has no nf_tables, or we may not use it.
    pub(crate) fn open() -> io::Result<NftSocket> {
        let mut socket = NftSocket(Socket::open(netlink_sys::protocols::NETLINK_NETFILTER)?);
        socket.generation()?;
        Ok(socket)
    }

    /// `None` on a kernel without nf_tables, which holds no table.
    pub(crate) fn open_if_present() -> io::Result<Option<NftSocket>> {
        match NftSocket::open() {
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EPROTONOSUPPORT)) =>
            {
                Ok(None)
            }
            socket => socket.map(Some),
        }
    }

    /// Counts the commits of all programs in this network namespace.
    pub(crate) fn generation(&mut self) -> io::Result<u32> {
        let mut request = Batch::default();
        request.push(message_type(libc::NFT_MSG_GETGEN), 0, &[0; NETFILTER_HEADER], |_| {});
        let read = |generation: &mut Option<u32>, reply: &[u8]| {
            *generation = replies::generation(reply);
        };
        self.fold(&request, None, read)?.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub(crate) fn has_table(&mut self, family: Family, table: &str) -> Result<bool> {
        Ok(self.bare_table(TableRef { family, table })?.is_some())
    }

    pub(crate) fn summary(&mut self, family: Family, table: &str) -> Result<Option<TableSummary>> {
        let table_ref = TableRef { family, table };
        let Some(mut summary) = self.bare_table(table_ref)? else { return Ok(None) };
        for (message, add) in [
            (libc::NFT_MSG_GETCHAIN, replies::add_chain as fn(&mut TableSummary, &[u8])),
            (libc::NFT_MSG_GETRULE, replies::add_rule),
            (libc::NFT_MSG_GETSET, replies::add_set),
            (libc::NFT_MSG_GETOBJ, replies::add_object),
        ] {
            let mut request = Batch::default();
            table_ref.request(&mut request, message, NLM_F_DUMP, |_| {});
            let read = |summary: &mut TableSummary, reply: &[u8]| {
                if replies::is_of_table(reply, table) {
                    add(summary, reply);
                }
            };
            summary =
                self.fold(&request, summary, read).context("cannot read the nftables rules")?;
        }
        Ok(Some(summary))
    }

    /// Reads the attributes of each of a table's rules into `start`.
    pub(super) fn fold_rules<T: Clone>(
        &mut self,
        family: Family,
        table: &str,
        start: T,
        read: impl Fn(&mut T, &[u8]),
    ) -> Result<T> {
        let mut request = Batch::default();
        TableRef { family, table }.request(&mut request, libc::NFT_MSG_GETRULE, NLM_F_DUMP, |_| {});
        self.fold(&request, start, read).context("cannot read the nftables rules")
    }

    pub(super) fn has_set(&mut self, family: Family, table: &str, name: &str) -> io::Result<bool> {
        let mut request = Batch::default();
        TableRef { family, table }
            .request(&mut request, libc::NFT_MSG_GETSET, 0, |of| of.text(set::NAME, name));
        match self.fold(&request, false, |found, _| *found = true) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            found => found,
        }
    }

    /// The elements of a set, perhaps some of them twice. `None` if it holds one that this mode
    /// cannot represent.
    pub(crate) fn elements(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
    ) -> Result<Option<Vec<Element>>> {
        let mut elements = Vec::new();
        self.each_element(family, table, set, |element| elements.push(element))?;
        Ok(elements.into_iter().collect())
    }

    /// Visits those elements one by one, with `None` for one that cannot be represented.
    pub(crate) fn each_element(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
        mut visit: impl FnMut(Option<Element>),
    ) -> Result<()> {
        let read = |reply: &[u8]| replies::elements(reply).for_each(&mut visit);
        self.list_set(TableRef { family, table }, set, read)
    }

    /// The elements of a set that packets fill, each with the time that it has left.
    pub(crate) fn expiring(
        &mut self,
        family: Family,
        table: &str,
        set: &str,
    ) -> Result<Vec<(Element, Duration)>> {
        let mut all = Vec::new();
        self.list_set(TableRef { family, table }, set, |reply| {
            all.extend(replies::expiring(reply))
        })?;
        Ok(all)
    }

    /// A set that is gone is empty. A commit to any table marks the listing as interrupted, so
    /// beside a busy program a large set would never be read if that counted. Whoever changes this
    /// set meanwhile raises the generation, and the next check finds it.
    fn list_set(
        &mut self,
        table: TableRef<'_>,
        set: &str,
        mut read: impl FnMut(&[u8]),
    ) -> Result<()> {
        let mut request = Batch::default();
        table.request(&mut request, libc::NFT_MSG_GETSETELEM, NLM_F_DUMP, |of| {
            of.text(element::LIST_SET, set);
        });
        let read = |_, reply: &[u8]| read(reply.get(NETFILTER_HEADER..).unwrap_or_default());
        let outcome = self.0.query(&request, read).or_else(|error| match error.kind() {
            io::ErrorKind::Interrupted | io::ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        });
        outcome.with_context(|| format!("cannot read the nftables set {set}"))
    }

    /// The packets that a counter has counted. Zero if there is no such counter.
    pub(crate) fn counter(&mut self, family: Family, table: &str, name: &str) -> io::Result<u64> {
        let mut request = Batch::default();
        TableRef { family, table }.request(&mut request, libc::NFT_MSG_GETOBJ, 0, |of| {
            of.text(object::NAME, name);
            of.put(object::KIND, &ObjectKind::COUNTER.0.to_be_bytes());
        });
        let read =
            |sum: &mut u64, reply: &[u8]| *sum += replies::counted_packets(reply).unwrap_or(0);
        match self.fold(&request, 0, read) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            packets => packets,
        }
    }

    /// Whether anyone has a conntrack timeout policy outside `table`: in another table of any
    /// family, or made with `nfct` for iptables' CT target.
    pub(crate) fn has_timeouts_outside(&mut self, table: &str) -> io::Result<bool> {
        const GET_CT_TIMEOUT: u16 = (libc::NFNL_SUBSYS_CTNETLINK_TIMEOUT << 8 | 1) as u16;
        let dump_of = |message| {
            let mut request = Batch::default();
            request.push(message, NLM_F_DUMP as u16, &[0; NETFILTER_HEADER], |_| {});
            request
        };
        let read = |found: &mut bool, reply: &[u8]| {
            let is_policy =
                replies::object_id(reply).is_some_and(|id| id.kind == ObjectKind::TIMEOUTS);
            *found |= is_policy && !replies::is_of_table(reply, table);
        };
        let in_tables = self.fold(&dump_of(message_type(libc::NFT_MSG_GETOBJ)), false, read)?;
        // A kernel without that interface refuses, and has no such policy.
        let by_nfct = self.fold(&dump_of(GET_CT_TIMEOUT), false, |found, _| *found = true);
        Ok(in_tables || by_nfct.unwrap_or(false))
    }

    pub(crate) fn commit(&mut self, transaction: Transaction) -> Result<()> {
        let (batch, purposes) = transaction.finish();
        let refusals = self.0.execute(&batch).context("cannot send the nftables transaction")?;
        let Some(first) = refusals.into_iter().next() else { return Ok(()) };
        let purpose = purposes.get(first.index).map_or("carry out a request", String::as_str);
        let hint = match first.error.raw_os_error() {
            Some(libc::ENOENT | libc::EOPNOTSUPP) => {
                " (either another program changed the table, or the kernel lacks one of the \
                 modules nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_numgen, nft_hash, \
                 nft_fib_ipv4, nft_fib_ipv6, nft_reject_ipv4 and nft_reject_ipv6)"
            }
            _ => "",
        };
        Err(anyhow!(first.error).context(format!("the kernel refused to {purpose}{hint}")))
    }

    /// The table without its chains and sets.
    fn bare_table(&mut self, table_ref: TableRef<'_>) -> Result<Option<TableSummary>> {
        let mut request = Batch::default();
        table_ref.request(&mut request, libc::NFT_MSG_GETTABLE, 0, |_| {});
        match self.fold(&request, TableSummary::default(), replies::add_table) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            summary => Ok(Some(summary.context("cannot read the nftables table")?)),
        }
    }

    /// Reads the attributes of each reply into `start`, from the beginning if it must ask again.
    pub(super) fn fold<T: Clone>(
        &mut self,
        request: &Batch,
        start: T,
        read: impl Fn(&mut T, &[u8]),
    ) -> io::Result<T> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut state = start.clone();
            let outcome = self.0.query(request, |_, reply| {
                read(&mut state, reply.get(NETFILTER_HEADER..).unwrap_or_default());
            });
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(|()| state),
            }
        }
        Err(io::Error::other("other programs keep changing the ruleset"))
    }
}
