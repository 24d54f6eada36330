//! Where base chains are attached.

/// A NAT chain sees only the first packet of a connection. The kernel runs all NAT chains of a
/// hook together, by priority, until one translates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hook {
    pub point: HookPoint,
    pub priority: i32,
    /// Otherwise it is a filter chain, which sees every packet.
    pub is_nat: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HookPoint {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    pub(crate) const SNAT: Hook = Hook::nat(HookPoint::Postrouting, libc::NF_IP_PRI_NAT_SRC);
    /// The lowest priority that a NAT chain may have.
    pub(crate) const BEFORE_SNAT: Hook =
        Hook::nat(HookPoint::Postrouting, libc::NF_IP_PRI_CONNTRACK + 1);
    /// A filter chain just after the NAT chains of prerouting.
    pub(crate) const AFTER_DNAT: Hook =
        Hook { is_nat: false, ..Hook::dnat(HookPoint::Prerouting, 1) };

    /// A NAT chain `offset` places after iptables' nat table and kube-proxy's chains.
    pub(crate) const fn dnat(point: HookPoint, offset: i32) -> Hook {
        Hook::nat(point, libc::NF_IP_PRI_NAT_DST + offset)
    }

    const fn nat(point: HookPoint, priority: i32) -> Hook {
        Hook { point, priority, is_nat: true }
    }

    pub(crate) fn chain_type(self) -> &'static str {
        if self.is_nat { "nat" } else { "filter" }
    }
}

impl HookPoint {
    pub(crate) const ALL: [HookPoint; 5] = [
        HookPoint::Prerouting,
        HookPoint::Input,
        HookPoint::Forward,
        HookPoint::Output,
        HookPoint::Postrouting,
    ];
    /// Where a destination can be translated.
    pub(crate) const DNAT: [HookPoint; 2] = [HookPoint::Prerouting, HookPoint::Output];

    pub(crate) fn name(self) -> &'static str {
        match self {
            HookPoint::Prerouting => "prerouting",
            HookPoint::Input => "input",
            HookPoint::Forward => "forward",
            HookPoint::Output => "output",
            HookPoint::Postrouting => "postrouting",
        }
    }

    pub(crate) fn number(self) -> u32 {
        (match self {
            HookPoint::Prerouting => libc::NF_INET_PRE_ROUTING,
            HookPoint::Input => libc::NF_INET_LOCAL_IN,
            HookPoint::Forward => libc::NF_INET_FORWARD,
            HookPoint::Output => libc::NF_INET_LOCAL_OUT,
            HookPoint::Postrouting => libc::NF_INET_POST_ROUTING,
        }) as u32
    }
}
