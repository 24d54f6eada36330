//! shunt in XDP, on `node_a`'s links `wan0` and `eth0`.

use anyhow::{Context, Result, ensure};

use crate::{Flow, Host, Lab, Proxy, eventually};

const EXCHANGES: u64 = 20;

impl Lab {
    /// The far ends finish their checksums and take frames from XDP. The near ends receive as
    /// cards do, and have a queue, which prevents a redirect straight into the peer.
    pub fn make_links_like_cards(&self) -> Result<()> {
        let links = [("wan0", &self.outside, "eth0"), ("eth0", &self.gateway, "to-node-a")];
        links.into_iter().try_for_each(|(link, peer, peers_link)| {
            let features = "gro on rx-vlan-hw-parse off rx-vlan-stag-hw-parse off";
            self.node_a.run(&format!("tc qdisc add dev {link} root pfifo"))?;
            self.node_a.run(&format!("ethtool --offload {link} {features}"))?;
            peer.run(&format!("ethtool --offload {peers_link} gro on tx off")).map(drop)
        })
    }

    pub fn restart_with_xdp(&self) -> Result<()> {
        self.restart(&self.launch().flags(["--ebpf-xdp-links=wan0,eth0"]))
    }
}

impl Host {
    /// Its id.
    pub fn xdp_program(&self, link: &str) -> Result<Option<u64>> {
        let shown = self.inspect(&format!("ip -json link show {link}"))?;
        Ok(serde_json::from_str::<serde_json::Value>(&shown)?[0]["xdp"]["prog"]["id"].as_u64())
    }
}

impl Proxy {
    /// The packets that the flow layer has carried in XDP.
    pub fn xdp_packets(&self) -> Result<u64> {
        Ok(self.metric("shunt_fast_path_xdp_packets_total")? as u64)
    }

    /// Waits until XDP is attached to so many links, receives on so many, and sends on so many.
    pub fn await_xdp(&self, links: [u8; 3]) -> Result<()> {
        eventually(|| {
            for (state, wanted) in ["attached", "receiving", "sending"].into_iter().zip(links) {
                let found = self.metric(&format!(r#"shunt_xdp_links{{state="{state}"}}"#))?;
                ensure!(found as u8 == wanted, "XDP is {state} on {found} links, not {wanted}");
            }
            Ok(())
        })
    }

    /// Uses `flow` until both its directions take the shortcut, and just so many do so in XDP. No
    /// request may go unanswered meanwhile.
    pub fn shortcuts_in_xdp(&self, flow: &mut Flow, ways: u64, size: usize) -> Result<()> {
        eventually(|| {
            let before = self.xdp_packets()?;
            let talk = || (0..EXCHANGES).try_for_each(|_| flow.transfer(size, size).map(drop));
            let carried = match self.carried(talk) {
                Ok(carried) => carried,
                Err(lost) => return Ok(Err(lost)),
            };
            // Renewing a lease leaves two packets each way to tc.
            let in_xdp = self.xdp_packets()? - before;
            let is_right = carried + 2 >= 2 * EXCHANGES && (in_xdp + 4) / EXCHANGES == ways;
            ensure!(is_right, "{carried} packets took the shortcut, {in_xdp} of them in XDP");
            Ok(Ok(()))
        })
        .with_context(|| format!("{flow}: {ways} directions should run in XDP"))?
    }
}
