//! The two variants of iptables, and the names of their programs.

use std::fmt;

use crate::net::Family;

/// The kernel keeps a separate set of tables for each, and a packet passes through both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Variant {
    Nft,
    Legacy,
}

impl Variant {
    pub(crate) const ALL: [Variant; 2] = [Variant::Nft, Variant::Legacy];

    #[cfg(test)]
    pub(super) fn other(self) -> Variant {
        match self {
            Variant::Nft => Variant::Legacy,
            Variant::Legacy => Variant::Nft,
        }
    }

    pub(crate) fn program(self, family: Family) -> String {
        format!("{}-{self}", plain_program(family))
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Variant::Nft => "nft",
            Variant::Legacy => "legacy",
        })
    }
}

pub(super) fn plain_program(family: Family) -> &'static str {
    match family {
        Family::V4 => "iptables",
        Family::V6 => "ip6tables",
    }
}
