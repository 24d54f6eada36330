//! Who is measured, under which loads, and against which targets.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Contender {
    /// The sink is on the node's first link. This time is taken off all others.
    #[value(skip)]
    Nothing,
    KubeProxy,
    NatInTc,
    NatInXdp,
    DirectInTc,
    DirectInXdp,
    BareRewrite,
}

impl Contender {
    pub fn is_direct(self) -> bool {
        matches!(self, Contender::DirectInTc | Contender::DirectInXdp)
    }

    pub fn has_flow_layer(self) -> bool {
        matches!(self, Contender::NatInTc | Contender::NatInXdp)
    }

    pub fn translates(self) -> bool {
        self == Contender::KubeProxy || self.has_flow_layer()
    }

    /// How many times as fast as kube-proxy it should be.
    pub fn target(self, load: Load) -> Option<f64> {
        match (self, load) {
            (Contender::DirectInXdp | Contender::NatInXdp, Load::OneFlow) => Some(3.2),
            (Contender::NatInXdp, Load::ManyFlows) => Some(2.4),
            (Contender::DirectInXdp, Load::ManyFlows) => Some(3.0),
            (Contender::DirectInXdp, Load::NewFlows) => Some(6.0),
            _ => None,
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Contender::Nothing => "sender and sink alone",
            Contender::KubeProxy => "kube-proxy nftables",
            Contender::NatInTc => "shunt, NAT in tc",
            Contender::NatInXdp => "shunt, NAT in XDP",
            Contender::DirectInTc => "shunt, direct in tc",
            Contender::DirectInXdp => "shunt, direct in XDP",
            Contender::BareRewrite => "bare XDP rewrite",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Load {
    #[value(name = "one")]
    OneFlow,
    #[value(name = "many")]
    ManyFlows,
    #[value(name = "new")]
    NewFlows,
}

impl Load {
    pub fn title(self, flows: usize) -> String {
        match self {
            Load::OneFlow => "One flow".into(),
            Load::ManyFlows => format!("{flows} flows"),
            Load::NewFlows => "Each packet a new flow".into(),
        }
    }
}
