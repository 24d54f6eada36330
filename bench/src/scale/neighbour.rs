//! Another program on the node that keeps changing its own rules, as a CNI plugin or a firewall does.
//!
//! It speaks netlink itself: `nft` and `iptables` read the proxy's chains before each commit, and
//! would neither keep the pace nor leave the proxy a core.

use std::io::Read;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::libc::{
    AF_NETLINK, NETLINK_NETFILTER, NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END, NFNL_SUBSYS_NFTABLES,
    NFPROTO_IPV4, NFT_MSG_DELCHAIN, NFT_MSG_NEWCHAIN, NFT_MSG_NEWTABLE, NLM_F_ACK, NLM_F_CREATE,
    NLM_F_REQUEST,
};
use shunt_lab::Host;
use socket2::{Socket, Type};

/// The attribute that names the table, in a message about a table or a chain. iptables mode shares
/// this table.
const TABLE: (u16, &str) = (1, "filter");
const CHAIN: (u16, &str) = (3, "NEIGHBOUR");
const HEADER_LENGTH: usize = 16;

pub struct Neighbour {
    socket: Socket,
    has_chain: bool,
}

impl Neighbour {
    pub const PERIOD: Duration = Duration::from_millis(200);

    /// Makes its table at once. Call it before the proxy starts, which has to add its accepts there.
    pub fn on(node: &Host) -> Result<Neighbour> {
        let socket = node.any_socket(AF_NETLINK.into(), Type::RAW, NETLINK_NETFILTER.into())?;
        let mut neighbour = Neighbour { socket, has_chain: false };
        neighbour.commit()?;
        Ok(neighbour)
    }

    /// Adds its chain, or deletes it.
    pub fn commit(&mut self) -> Result<()> {
        let nftables = |kind| NFNL_SUBSYS_NFTABLES << 8 | kind;
        let edit = if self.has_chain { NFT_MSG_DELCHAIN } else { NFT_MSG_NEWCHAIN };
        let batch = [
            message(NFNL_MSG_BATCH_BEGIN, 0, &[]),
            message(nftables(NFT_MSG_NEWTABLE), NLM_F_CREATE, &[TABLE]),
            message(nftables(edit), NLM_F_ACK, &[TABLE, CHAIN]),
            message(NFNL_MSG_BATCH_END, 0, &[]),
        ];
        self.socket.send(&batch.concat())?;
        let mut reply = [0; HEADER_LENGTH + 4];
        self.socket.read_exact(&mut reply)?;
        let error = i32::from_ne_bytes(reply[HEADER_LENGTH..].try_into()?);
        ensure!(error == 0, "the neighbour cannot commit: {}", nix::Error::from_raw(-error));
        self.has_chain = !self.has_chain;
        Ok(())
    }
}

fn message(kind: i32, flags: i32, names: &[(u16, &str)]) -> Vec<u8> {
    let mut body = vec![NFPROTO_IPV4 as u8, 0, 0, NFNL_SUBSYS_NFTABLES as u8];
    for (attribute, name) in names {
        body.extend((4 + name.len() as u16 + 1).to_ne_bytes());
        body.extend(attribute.to_ne_bytes());
        body.extend(name.bytes());
        body.resize((body.len() + 1).next_multiple_of(4), 0);
    }
    let length = ((HEADER_LENGTH + body.len()) as u32).to_ne_bytes();
    let [kind, flags] = [kind, flags | NLM_F_REQUEST].map(|it| (it as u16).to_ne_bytes());
    [&length[..], &kind, &flags, &[0; 8], &body].concat()
}
