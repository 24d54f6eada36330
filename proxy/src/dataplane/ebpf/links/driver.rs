//! What a link's driver says of itself that matters to XDP, over generic netlink.

use std::io;

use netlink_sys::protocols::NETLINK_GENERIC;

use crate::kernel::netlink::{Attributes, Batch, GENERIC_HEADER, Socket, attribute, attributes};

/// From `linux/netdev.h`.
mod netdev {
    pub const GET: u8 = 1;
    pub const INDEX: u16 = 1;
    pub const XDP_FEATURES: u16 = 3;
    pub const REDIRECT: u64 = 1 << 1;
    pub const TRANSMIT: u64 = 1 << 2;
}

/// From `linux/ethtool_netlink.h`.
mod ethtool {
    pub const GET_FEATURES: u8 = 11;
    pub const HEADER: u16 = 1;
    pub const INDEX: u16 = 1;
    pub const ACTIVE: u16 = 4;
    pub const BITS: u16 = 3;
    pub const NAME: u16 = 2;
}

/// Before Linux 6.3 the kernel does not tell, and both are false.
#[derive(Clone, Copy, Debug)]
pub(super) struct XdpFeatures {
    pub redirects: bool,
    /// It takes frames that XDP redirects. A veth does if its peer has GRO on, or an XDP program.
    pub transmits: bool,
}

pub(super) struct Drivers {
    socket: Socket,
    netdev: Option<u16>,
    ethtool: Option<u16>,
}

impl Drivers {
    pub(super) fn open() -> io::Result<Drivers> {
        let mut socket = Socket::open(NETLINK_GENERIC)?;
        let (netdev, ethtool) =
            (socket.generic_family("netdev")?, socket.generic_family("ethtool")?);
        Ok(Drivers { socket, netdev, ethtool })
    }

    pub(super) fn xdp_features(&mut self, link: u32) -> io::Result<XdpFeatures> {
        let ask = |request: &mut Attributes<'_>| request.put(netdev::INDEX, &link.to_ne_bytes());
        let found = self.get(self.netdev, netdev::GET, ask, netdev::XDP_FEATURES)?;
        let bits = found.and_then(|it| it.try_into().ok()).map_or(0, u64::from_ne_bytes);
        let [redirects, transmits] = [netdev::REDIRECT, netdev::TRANSMIT].map(|it| bits & it != 0);
        Ok(XdpFeatures { redirects, transmits })
    }

    /// Whether the card may take a frame's VLAN tag off before XDP sees the frame.
    pub(super) fn hides_vlan_tags(&mut self, link: u32) -> io::Result<bool> {
        const FEATURES: [&[u8]; 2] = [b"rx-vlan-hw-parse\0", b"rx-vlan-stag-hw-parse\0"];
        let ask = |request: &mut Attributes<'_>| {
            request.nest(ethtool::HEADER, |it| it.put(ethtool::INDEX, &link.to_ne_bytes()));
        };
        let active = self.get(self.ethtool, ethtool::GET_FEATURES, ask, ethtool::ACTIVE)?;
        Ok(active.as_deref().and_then(|it| attribute(it, ethtool::BITS)).is_none_or(|bits| {
            let mut names = attributes(bits).filter_map(|(_, bit)| attribute(bit, ethtool::NAME));
            names.any(|name| FEATURES.contains(&name))
        }))
    }

    /// One attribute of the answer. `None` if the kernel lacks the family.
    fn get(
        &mut self,
        family: Option<u16>,
        command: u8,
        ask: impl FnOnce(&mut Attributes<'_>),
        wanted: u16,
    ) -> io::Result<Option<Vec<u8>>> {
        let Some(family) = family else { return Ok(None) };
        let (mut request, mut found) = (Batch::default(), None);
        request.push(family, 0, &[command, 1, 0, 0], ask);
        self.socket.query(&request, |_, reply| {
            found = reply.get(GENERIC_HEADER..).and_then(|it| attribute(it, wanted)).map(Vec::from);
        })?;
        Ok(found)
    }
}
