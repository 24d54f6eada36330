//! What the two XDP programs share. `docs/xdp.md` says what they leave to tc, and why.

use bytemuck::{Pod, Zeroable};

use crate::packet::{Mac, Tuple, fold};

/// The places in `shunt_xdp_stages`. A link has one program, which goes on in the first of these
/// that is there. Direct forwarding goes on in the flow layer with what is for no direct frontend.
pub const STAGE_DIRECT: u32 = 0;
pub const STAGE_FLOWS: u32 = 1;

/// The length of `shunt_xdp_links`.
pub const LINK_CELLS: u32 = 1024;

/// The value of `shunt_xdp_links`: what XDP may do on a link.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct XdpLink {
    pub index: u32,
    pub mac: Mac,
    pub flags: u16,
}

impl XdpLink {
    /// XDP sees the link's frames as tc would, and skips nobody's program by taking them.
    pub const FROM: u16 = 1;
    /// The driver can hand a frame to another link.
    pub const REDIRECTS: u16 = 1 << 1;
    /// A frame may go back out by this link.
    pub const BACK: u16 = 1 << 2;
    /// A frame from another link may go out by this one.
    pub const TO: u16 = 1 << 3;

    /// Of two links that share a cell, one is left to tc.
    #[inline(always)]
    pub fn cell(index: u32) -> u32 {
        index % LINK_CELLS
    }

    #[inline(always)]
    pub fn has(&self, flags: u16) -> bool {
        self.flags & flags == flags
    }

    #[inline(always)]
    pub fn leads_to(&self, other: &XdpLink) -> bool {
        if self.index == other.index {
            self.has(XdpLink::FROM | XdpLink::BACK)
        } else {
            self.has(XdpLink::FROM | XdpLink::REDIRECTS) && other.has(XdpLink::TO)
        }
    }
}

/// Whether the sender left the checksum for a card to finish, as happens over a veth. The field
/// then holds the sum of the pseudo-header. Only tc can pass that task on. One finished checksum
/// in 65,535 looks the same.
#[inline(always)]
pub fn is_unfinished(checksum: u16, tuple: &Tuple, transport_length: u16) -> bool {
    // The prefix of a mapped IPv4 address sums to zero.
    let words = |[a, b, c, d]: [u32; 4]| u64::from(a) + u64::from(b) + u64::from(c) + u64::from(d);
    let sum = words(tuple.source.0)
        + words(tuple.destination.0)
        + u64::from(tuple.protocol.to_be())
        + u64::from(transport_length.to_be())
        + u64::from(!checksum);
    fold(((sum & 0xffff) + (sum >> 16)) as u32) == u16::MAX
}
