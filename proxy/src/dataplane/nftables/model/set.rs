//! Sets, maps and their elements, and their text.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use itertools::Itertools;
use smol_str::SmolStr;

use super::{address_length, keyword};
use crate::net::{Family, Protocol};

/// A set, or with `data` a map. Always a hash table that the kernel resizes as it fills: a
/// change to any other kind costs in proportion to its size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Set {
    pub name: SmolStr,
    pub key: Vec<Field>,
    pub data: DataType,
    /// Set when packets fill it, with up to this many entries that expire.
    pub dynamic_size: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DataType {
    None,
    Fields(&'static [Field]),
    Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Address,
    Protocol,
    Port,
    Number,
    Priority,
}

/// A set's definition, in the numbers that the kernel holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SetShape {
    pub flags: u32,
    pub key_type: u32,
    pub key_length: u32,
    pub data_type: u32,
    /// Zero for a verdict, whose length the kernel chooses.
    pub data_length: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Element {
    pub key: PackedFields,
    pub data: Data,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Data {
    None,
    Value(PackedFields),
    Jump(SmolStr),
}

/// Fields one after another, each padded to four bytes, as they lie in the kernel's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PackedFields {
    bytes: [u8; PackedFields::CAPACITY],
    length: u8,
}

impl PackedFields {
    /// The longest key: an IPv6 frontend and an address.
    const CAPACITY: usize = 40;
    pub(crate) const EMPTY: PackedFields =
        PackedFields { bytes: [0; PackedFields::CAPACITY], length: 0 };

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<PackedFields> {
        (bytes.len() <= PackedFields::CAPACITY).then(|| PackedFields::EMPTY.with(bytes))
    }

    pub(crate) fn address(self, address: IpAddr) -> PackedFields {
        match address {
            IpAddr::V4(address) => self.with(&address.octets()),
            IpAddr::V6(address) => self.with(&address.octets()),
        }
    }

    pub(crate) fn protocol(self, protocol: Protocol) -> PackedFields {
        self.with(&[protocol.number()])
    }

    pub(crate) fn port(self, port: u16) -> PackedFields {
        self.with(&port.to_be_bytes())
    }

    pub(crate) fn number(self, number: u32) -> PackedFields {
        self.with(&number.to_ne_bytes())
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }

    fn with(mut self, field: &[u8]) -> PackedFields {
        self.bytes[usize::from(self.length)..][..field.len()].copy_from_slice(field);
        self.length += field.len().next_multiple_of(4) as u8;
        self
    }

    fn text(&self, fields: &[Field], family: Family) -> String {
        let mut rest = self.bytes();
        let mut texts = fields.iter().map_while(|field| {
            let (bytes, after) = rest.split_at_checked(field.length(family))?;
            rest = after;
            field.value_text(bytes, family)
        });
        texts.join(" . ")
    }
}

impl Field {
    fn length(self, family: Family) -> usize {
        if self == Field::Address { address_length(family) } else { 4 }
    }

    /// nft's number and name for the type. The kernel only stores the number.
    fn nft_type(self, family: Family) -> (u32, &'static str) {
        match (self, family) {
            // Not "integer", which has no length: an nft that cannot read the example aborts on it.
            (Field::Number, _) => (19, "mark"),
            (Field::Address, Family::V4) => (7, "ipv4_addr"),
            (Field::Address, Family::V6) => (8, "ipv6_addr"),
            (Field::Protocol, _) => (12, "inet_proto"),
            (Field::Port, _) => (13, "inet_service"),
            (Field::Priority, _) => (23, "classid"),
        }
    }

    /// An expression of this type.
    fn example(self, family: Family) -> String {
        match self {
            Field::Address => format!("{} daddr", keyword(family)),
            Field::Protocol => "meta l4proto".into(),
            Field::Port => "th dport".into(),
            Field::Priority => "meta priority".into(),
            Field::Number => "numgen random mod 1".into(),
        }
    }

    fn value_text(self, bytes: &[u8], family: Family) -> Option<String> {
        Some(match (self, family) {
            (Field::Address, Family::V4) => {
                Ipv4Addr::from_octets(*bytes.first_chunk()?).to_string()
            }
            (Field::Address, Family::V6) => {
                Ipv6Addr::from_octets(*bytes.first_chunk()?).to_string()
            }
            (Field::Protocol, _) => {
                let number = *bytes.first()?;
                Protocol::from_number(number).map_or(number.to_string(), |known| known.to_string())
            }
            (Field::Port, _) => u16::from_be_bytes(*bytes.first_chunk()?).to_string(),
            (Field::Priority, _) => {
                let priority = u32::from_ne_bytes(*bytes.first_chunk()?);
                format!("{:x}:{:x}", priority >> 16, priority & 0xffff)
            }
            (Field::Number, _) => u32::from_ne_bytes(*bytes.first_chunk()?).to_string(),
        })
    }
}

impl Set {
    pub(crate) fn shape(&self, family: Family) -> SetShape {
        let type_and_length = |fields: &[Field]| {
            fields.iter().fold((0, 0), |(kind, length), field| {
                (kind << 6 | field.nft_type(family).0, length + field.length(family) as u32)
            })
        };
        let (key_type, key_length) = type_and_length(&self.key);
        let (map, (data_type, data_length)) = match self.data {
            DataType::None => (0, (0, 0)),
            DataType::Fields(fields) => (libc::NFT_SET_MAP, type_and_length(fields)),
            DataType::Verdict => (libc::NFT_SET_MAP, (libc::NFT_DATA_VERDICT, 0)),
        };
        let dynamic = self.dynamic_size.map_or(0, |_| libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT);
        SetShape { flags: (map | dynamic) as u32, key_type, key_length, data_type, data_length }
    }

    /// nft lets a rule look a plain number up only in a set whose type is such an expression.
    pub(crate) fn is_typed_by_example(&self) -> bool {
        self.key.contains(&Field::Number)
    }

    /// The line that gives the types of key and data.
    pub(crate) fn type_text(&self, family: Family) -> String {
        let by_example = self.is_typed_by_example();
        let list = |fields: &[Field]| {
            let name = |field: &Field| match by_example {
                true => field.example(family),
                false => field.nft_type(family).1.to_owned(),
            };
            fields.iter().map(name).join(" . ")
        };
        let key = format!("{} {}", if by_example { "typeof" } else { "type" }, list(&self.key));
        match self.data {
            DataType::None => key,
            DataType::Fields(fields) => format!("{key} : {}", list(fields)),
            DataType::Verdict => format!("{key} : verdict"),
        }
    }

    pub(crate) fn element_text(&self, element: &Element, family: Family) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            f.write_str(&element.key.text(&self.key, family))?;
            match (&element.data, self.data) {
                (Data::Value(value), DataType::Fields(fields)) => {
                    write!(f, " : {}", value.text(fields, family))
                }
                (Data::Jump(chain), _) => write!(f, " : jump {chain}"),
                _ => Ok(()),
            }
        })
    }
}
