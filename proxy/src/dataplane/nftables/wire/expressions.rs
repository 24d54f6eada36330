//! Compiles a rule for the kernel's register machine.
//!
//! Each method of [`Program`] that emits an instruction lists its attributes in the header's
//! order, under the header's names.

use ipnet::IpNet;

use super::{LIST_ELEM, NftAttributes, protocol_family};
use crate::dataplane::nftables::model::{
    Address, Expr, Mark, Object, ObjectId, PackedFields, Rule, Statement, Verdict, address_length,
};
use crate::kernel::netlink::Attributes;
use crate::net::Family;

pub(super) fn compile(rule: &Rule, family: Family, list: &mut Attributes<'_>) {
    let mut program = Program { list, family };
    for statement in &rule.0 {
        program.statement(statement);
    }
}

/// A place in the registers, counted in words of four bytes.
#[derive(Clone, Copy)]
struct Register(usize);

impl Register {
    const FIRST: Register = Register(0);

    fn after(self, bytes: usize) -> Register {
        Register(self.0 + bytes.div_ceil(4))
    }

    fn number(self) -> u32 {
        libc::NFT_REG32_00 as u32 + self.0 as u32
    }
}

const FIRST: u32 = libc::NFT_REG32_00 as u32;
const VERDICT_REGISTER: u32 = libc::NFT_REG_VERDICT as u32;

struct Program<'a, 'b> {
    list: &'a mut Attributes<'b>,
    family: Family,
}

impl Program<'_, '_> {
    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::In(key, set) => {
                self.load(key, Register::FIRST);
                self.lookup(set, Register::FIRST, None);
            }
            Statement::SourceNotIn(range) => self.in_range(Address::Source, *range, false),
            Statement::DestinationIn(range) => self.in_range(Address::Destination, *range, true),
            Statement::LinkIsNot(name) => {
                let padded = name.bytes().chain(std::iter::repeat(0)).take(libc::IFNAMSIZ);
                self.meta(libc::NFT_META_IIFNAME, Register::FIRST);
                self.compare(false, &padded.collect::<Vec<u8>>());
            }
            Statement::LinkLacksPrefix(prefix) => {
                self.meta(libc::NFT_META_IIFNAME, Register::FIRST);
                self.compare(false, prefix.as_bytes());
            }
            Statement::FromNode(wanted) => {
                self.source_route_type();
                self.compare(*wanted, &u32::from(libc::RTN_LOCAL).to_ne_bytes());
            }
            Statement::HasPriorityClass { class, mask } => {
                let upper_half = |half: &u16| (u32::from(*half) << 16).to_ne_bytes();
                self.meta(libc::NFT_META_PRIORITY, Register::FIRST);
                self.bitwise(Register::FIRST, &upper_half(mask), &[0; 4]);
                self.compare(true, &upper_half(class));
            }
            Statement::WithinRate(rate) => self.limit(*rate),
            Statement::OneIn(interval) => {
                self.numgen(libc::NFT_NG_RANDOM, *interval, 0, Register::FIRST);
                self.compare(true, &[0; 4]);
            }
            // GROUP
            Statement::Log(group) => self.emit("log", &[], |log| log.put(1, &group.to_be_bytes())),
            Statement::Use(object) => self.use_object(object),
            Statement::Trace => self.trace(),
            Statement::ClearPriority => self.clear_priority(),
            Statement::SetPriority(value) => {
                self.load(value, Register::FIRST);
                self.store_priority();
            }
            Statement::HasBit(mark, bit) => {
                self.load_mark(*mark, *bit, 0);
                self.compare(false, &[0; 4]);
            }
            Statement::SetBit(mark, bit) => {
                self.load_mark(*mark, !bit, *bit);
                self.store_mark(*mark);
            }
            Statement::ClearBit(mark, bit) => {
                self.load_mark(*mark, !bit, 0);
                self.store_mark(*mark);
            }
            Statement::Rewrite(address, value) => {
                self.load(value, Register::FIRST);
                self.store_address(*address);
            }
            Statement::UpdateMember { set, key, seconds } => {
                self.dynset(set, key, None, Some(*seconds));
            }
            Statement::UpdateEntry { map, key, value, seconds } => {
                self.dynset(map, key, Some(value), Some(*seconds));
            }
            Statement::DeleteEntry { map, key, value } => self.dynset(map, key, Some(value), None),
            Statement::Dnat(backend) => {
                self.load(backend, Register::FIRST);
                self.dnat();
            }
            // The counter stands after the lookup, which nft's syntax cannot show.
            Statement::CountedDnat(backend, counter) => {
                self.load(backend, Register::FIRST);
                self.use_object(counter);
                self.dnat();
            }
            Statement::Masquerade => self.masquerade(),
            Statement::Reject => self.reject(),
            Statement::VerdictMap(key, map) => {
                self.load(key, Register::FIRST);
                self.lookup(map, Register::FIRST, Some(VERDICT_REGISTER));
            }
            Statement::Verdict(verdict) => self.verdict(verdict),
        }
    }

    /// Puts the value of `expr` at `to`, and returns the place after it. Later places may be
    /// overwritten.
    fn load(&mut self, expr: &Expr, to: Register) -> Register {
        let address_length = address_length(self.family);
        match expr {
            Expr::Header(address) => {
                let offset = self.offset(*address);
                self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, address_length, to);
                return to.after(address_length);
            }
            Expr::Original(address) => {
                self.original(*address, to);
                return to.after(address_length);
            }
            Expr::Masked(address, mask) => {
                let end = self.load(&Expr::Header(*address), to);
                self.bitwise(
                    to,
                    PackedFields::EMPTY.address(*mask).bytes(),
                    &[0; 16][..address_length],
                );
                return end;
            }
            Expr::Concat(fields) => {
                return fields.iter().fold(to, |to, field| self.load(field, to));
            }
            Expr::Lookup(key, map) => {
                let end = self.load(key, to);
                self.lookup(map, to, Some(to.number()));
                // Only the map knows the data's length, but nothing is ever placed after it.
                return end;
            }
            Expr::SourcePort => self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2, to),
            Expr::OriginalSourcePort => self.of_original(libc::NFT_CT_PROTO_SRC, to),
            Expr::Protocol => self.meta(libc::NFT_META_L4PROTO, to),
            Expr::Port => self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2, to),
            Expr::Counter { modulus, offset } => {
                self.numgen(libc::NFT_NG_INCREMENTAL, *modulus, *offset, to);
            }
            Expr::Random(modulus) => self.numgen(libc::NFT_NG_RANDOM, *modulus, 0, to),
            Expr::Constant(value) => self.numgen(libc::NFT_NG_RANDOM, 1, *value, to),
            Expr::Priority => self.meta(libc::NFT_META_PRIORITY, to),
            Expr::PriorityMinor => {
                self.meta(libc::NFT_META_PRIORITY, to);
                self.bitwise(to, &u32::from(u16::MAX).to_ne_bytes(), &[0; 4]);
            }
            Expr::Hash { of, modulus, seed } => self.hash(of, *modulus, *seed, to),
        }
        to.after(4)
    }

    fn in_range(&mut self, address: Address, range: IpNet, wanted: bool) {
        let network = match range.prefix_len() == range.max_prefix_len() {
            true => Expr::Header(address),
            false => Expr::Masked(address, range.netmask()),
        };
        self.load(&network, Register::FIRST);
        self.compare(wanted, PackedFields::EMPTY.address(range.network()).bytes());
    }

    fn offset(&self, address: Address) -> u32 {
        match (self.family, address) {
            (Family::V4, Address::Source) => 12,
            (Family::V4, Address::Destination) => 16,
            (Family::V6, Address::Source) => 8,
            (Family::V6, Address::Destination) => 24,
        }
    }

    fn payload(&mut self, base: i32, offset: u32, length: usize, to: Register) {
        // DREG, BASE, OFFSET, LEN
        self.plain(
            "payload",
            &[(1, to.number()), (2, base as u32), (3, offset), (4, length as u32)],
        );
    }

    fn store_address(&mut self, address: Address) {
        const MEND_PSEUDO_HEADER: u32 = 1;
        let base = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
        let (offset, length) = (self.offset(address), address_length(self.family) as u32);
        let (checksum, checksum_offset) = match self.family {
            Family::V4 => (libc::NFT_PAYLOAD_CSUM_INET as u32, 10),
            Family::V6 => (libc::NFT_PAYLOAD_CSUM_NONE as u32, 0),
        };
        // BASE, OFFSET, LEN, SREG; CSUM_TYPE, CSUM_OFFSET, CSUM_FLAGS
        let place = [(2, base), (3, offset), (4, length), (5, FIRST)];
        let mend = [(6, checksum), (7, checksum_offset), (8, MEND_PSEUDO_HEADER)];
        self.plain("payload", &[&place[..], &mend].concat());
    }

    fn meta(&mut self, key: i32, to: Register) {
        // DREG, KEY
        self.plain("meta", &[(1, to.number()), (2, key as u32)]);
    }

    fn original(&mut self, address: Address, to: Register) {
        let key = match (self.family, address) {
            (Family::V4, Address::Source) => libc::NFT_CT_SRC_IP,
            (Family::V4, Address::Destination) => libc::NFT_CT_DST_IP,
            (Family::V6, Address::Source) => libc::NFT_CT_SRC_IP6,
            (Family::V6, Address::Destination) => libc::NFT_CT_DST_IP6,
        };
        self.of_original(key, to);
    }

    fn of_original(&mut self, key: i32, to: Register) {
        // DREG, KEY; DIRECTION
        self.emit("ct", &[(1, to.number()), (2, key as u32)], |more| more.put(3, &[0]));
    }

    fn load_mark(&mut self, mark: Mark, mask: u32, xor: u32) {
        match mark {
            Mark::Packet => self.meta(libc::NFT_META_MARK, Register::FIRST),
            // DREG, KEY
            Mark::Connection => self.plain("ct", &[(1, FIRST), (2, libc::NFT_CT_MARK as u32)]),
        }
        self.bitwise(Register::FIRST, &mask.to_ne_bytes(), &xor.to_ne_bytes());
    }

    fn store_mark(&mut self, mark: Mark) {
        // KEY, SREG
        match mark {
            Mark::Packet => self.plain("meta", &[(2, libc::NFT_META_MARK as u32), (3, FIRST)]),
            Mark::Connection => self.plain("ct", &[(2, libc::NFT_CT_MARK as u32), (4, FIRST)]),
        }
    }

    fn use_object(&mut self, object: &Object) {
        let ObjectId { kind, name } = object.id();
        // IMM_TYPE; IMM_NAME
        self.emit("objref", &[(1, kind.0)], |more| more.text(2, &name));
    }

    fn limit(&mut self, per_second: u32) {
        // BURST; RATE, UNIT
        self.emit("limit", &[(3, per_second)], |more| {
            more.put(1, &u64::from(per_second).to_be_bytes());
            more.put(2, &1u64.to_be_bytes());
        });
    }

    fn trace(&mut self) {
        // DREG; DATA
        self.emit("immediate", &[(1, FIRST)], |more| more.value(2, &[1]));
        // KEY, SREG
        self.plain("meta", &[(2, libc::NFT_META_NFTRACE as u32), (3, FIRST)]);
    }

    fn clear_priority(&mut self) {
        // DREG; DATA
        self.emit("immediate", &[(1, FIRST)], |more| more.value(2, &[0; 4]));
        self.store_priority();
    }

    fn store_priority(&mut self) {
        // KEY, SREG
        self.plain("meta", &[(2, libc::NFT_META_PRIORITY as u32), (3, FIRST)]);
    }

    fn bitwise(&mut self, at: Register, mask: &[u8], xor: &[u8]) {
        // SREG, DREG, LEN; MASK, XOR
        self.emit(
            "bitwise",
            &[(1, at.number()), (2, at.number()), (3, mask.len() as u32)],
            |more| {
                more.value(4, mask);
                more.value(5, xor);
            },
        );
    }

    fn compare(&mut self, equal: bool, value: &[u8]) {
        let operation = if equal { libc::NFT_CMP_EQ } else { libc::NFT_CMP_NEQ };
        // SREG, OP; DATA
        self.emit("cmp", &[(1, FIRST), (2, operation as u32)], |more| more.value(3, value));
    }

    fn source_route_type(&mut self) {
        const RESULT_ADDRESS_TYPE: u32 = 3;
        const OF_SOURCE: u32 = 1;
        // DREG, RESULT, FLAGS
        self.plain("fib", &[(1, FIRST), (2, RESULT_ADDRESS_TYPE), (3, OF_SOURCE)]);
    }

    fn numgen(&mut self, kind: i32, modulus: u32, offset: u32, to: Register) {
        // DREG, MODULUS, TYPE, OFFSET
        self.plain("numgen", &[(1, to.number()), (2, modulus), (3, kind as u32), (4, offset)]);
    }

    fn hash(&mut self, of: &Expr, modulus: u32, seed: u32, to: Register) {
        let from = to.after(4);
        let length = 4 * (self.load(of, from).0 - from.0) as u32;
        // SREG, DREG, LEN, MODULUS, SEED
        let numbers = [(1, from.number()), (2, to.number()), (3, length), (4, modulus), (5, seed)];
        self.plain("hash", &numbers);
    }

    fn lookup(&mut self, set: &str, key: Register, result: Option<u32>) {
        // SREG; SET, DREG
        self.emit("lookup", &[(2, key.number())], |more| {
            more.text(1, set);
            result.inspect(|register| more.number(3, *register));
        });
    }

    /// Updates an entry for so many seconds, or with none deletes it.
    fn dynset(&mut self, map: &str, key: &Expr, value: Option<&Expr>, seconds: Option<u32>) {
        const DELETE: u32 = 2;
        let operation = if seconds.is_some() { libc::NFT_DYNSET_OP_UPDATE as u32 } else { DELETE };
        let after_key = self.load(key, Register::FIRST);
        let value_at = value.map(|value| {
            self.load(value, after_key);
            after_key.number()
        });
        // OP, SREG_KEY; SET_NAME, SREG_DATA, TIMEOUT
        self.emit("dynset", &[(3, operation), (4, FIRST)], |more| {
            more.text(1, map);
            value_at.inspect(|register| more.number(5, *register));
            seconds.inspect(|seconds| more.put(6, &(u64::from(*seconds) * 1000).to_be_bytes()));
        });
    }

    fn dnat(&mut self) {
        let (kind, family) = (libc::NFT_NAT_DNAT as u32, protocol_family(self.family).into());
        let port = Register::FIRST.after(address_length(self.family)).number();
        // TYPE, FAMILY, REG_ADDR_MIN, REG_PROTO_MIN
        self.plain("nat", &[(1, kind), (2, family), (3, FIRST), (5, port)]);
    }

    fn masquerade(&mut self) {
        const FULLY_RANDOM: u32 = 1 << 4;
        // FLAGS
        self.plain("masq", &[(1, FULLY_RANDOM)]);
    }

    fn reject(&mut self) {
        let port_unreachable = match self.family {
            Family::V4 => 3,
            Family::V6 => 4,
        };
        // TYPE; ICMP_CODE
        let unreachable = libc::NFT_REJECT_ICMP_UNREACH as u32;
        self.emit("reject", &[(1, unreachable)], |more| more.put(2, &[port_unreachable]));
    }

    fn verdict(&mut self, verdict: &Verdict) {
        let (code, chain) = match verdict {
            Verdict::Jump(chain) => (libc::NFT_JUMP, Some(chain.as_str())),
            Verdict::Goto(chain) => (libc::NFT_GOTO, Some(chain.as_str())),
            Verdict::Return => (libc::NFT_RETURN, None),
            Verdict::Drop => (libc::NF_DROP, None),
        };
        // DREG; DATA
        self.emit("immediate", &[(1, VERDICT_REGISTER)], |more| more.verdict(2, code, chain));
    }

    fn plain(&mut self, name: &str, numbers: &[(u16, u32)]) {
        self.emit(name, numbers, |_| {});
    }

    fn emit(&mut self, name: &str, numbers: &[(u16, u32)], more: impl FnOnce(&mut Attributes<'_>)) {
        const NAME: u16 = 1;
        const DATA: u16 = 2;
        self.list.nest(LIST_ELEM, |expression| {
            expression.text(NAME, name);
            expression.nest(DATA, |data| {
                numbers.iter().for_each(|(kind, number)| data.number(*kind, *number));
                more(data);
            });
        });
    }
}
