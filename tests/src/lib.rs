//! A two-node cluster in network namespaces, in which shunt or kube-proxy carries real packets.
//! `README.md` beside this crate shows the network and how to write a scenario.

mod cluster;
mod conntrack;
mod container;
mod direct;
mod family;
mod fast_path;
pub mod guest;
mod inspect;
mod kubeadm;
mod lab;
mod metrics;
mod network;
mod proxy;
pub mod real_cluster;
pub mod runner;
pub mod sandbox;
mod terminal;
pub mod tools;
mod traffic;
mod wait;
mod xdp;

pub use cluster::{
    ApiServer, EndlessReply, Endpoint, HttpProxy, ListRequest, MockApi, Objects, Outage, Service,
    Source, StaleCache,
};
pub use conntrack::Tracked;
pub use container::{Pod, Volume};
pub use direct::{Edge, ThirdNode};
pub use family::{Addresses, Family};
pub use inspect::Usage;
pub use lab::{Lab, Setup};
pub use network::{AttachPoint, Direction, Host, Monitor, Network, SizeFilter, no_dad, subnet};
pub use proxy::{Launch, Mode, Program, Proxy};
pub use runner::Scenario;
pub use terminal::Terminal;
pub use traffic::{
    Answer, Answers, CROWD_PORT, End, Flow, Listener, Load, Outcome, Pair, Probe, Protocol,
    Response, Server, Tally, Traffic,
};
pub use wait::{eventually, patience, within};
