//! The Services of a run.

mod long_tail;
mod service;

use std::iter::once;
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use shunt_lab::Family;

use self::service::Kind;
pub use self::service::{POD_PORT, Service};

pub const NAMESPACES: usize = 20;
const ENDPOINTS: usize = 10;
/// The Services beside the big one.
const BYSTANDERS: usize = 20;

/// Holds every endpoint's address, and those of its replacements on either side.
pub fn endpoint_range(family: Family) -> &'static str {
    family.pick("10.128.0.0/10", "fd00:e::/64")
}

/// The address of replacement number `serial`. They sort before and after all other endpoints by
/// turns, which is the worst case for a proxy that numbers its backends.
pub fn replacement(serial: u16) -> IpAddr {
    let [high, low] = serial.to_be_bytes();
    Ipv4Addr::new(10, if serial.is_multiple_of(2) { 128 } else { 191 }, high, low).into()
}

pub fn namespace(number: usize) -> String {
    format!("team-{number:02}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
pub enum Workload {
    /// Services of 1 to 2,000 endpoints, with several ports, load balancers, both families, and
    /// affinity on a quarter
    LongTail,
    /// The same Services without affinity
    LongTailNoAffinity,
    /// ClusterIP Services of 10 endpoints
    Plain,
    /// The same, with NodePorts, load balancers, UDP, affinity, Local policies and IPv6
    Mix,
    /// One Service, whose endpoints the size counts, and twenty plain ones
    Big,
    /// As plain, with a scheduler, a split or ejection on every tenth. Changes go to the first,
    /// which has flow-hash and 100 endpoints
    Balanced,
    /// As plain, but the first shares its traffic 90 to 10 with another. Changes go to the first
    Split,
}

impl Workload {
    /// What the size counts.
    pub fn title(self) -> &'static str {
        match self {
            Workload::LongTail => "Long tail",
            Workload::LongTailNoAffinity => "Long tail without affinity",
            Workload::Plain => "Services",
            Workload::Mix => "Mixed Services",
            Workload::Big => "Endpoints of one Service",
            Workload::Balanced => "Services with a tenth annotated",
            Workload::Split => "Services with one split",
        }
    }

    pub fn largest_size(self) -> usize {
        match self {
            // The lab has a /16 of cluster IPs.
            Workload::Plain | Workload::Big | Workload::Balanced | Workload::Split => 60_000,
            // Node ports run out.
            Workload::Mix | Workload::LongTail | Workload::LongTailNoAffinity => 11_000,
        }
    }

    pub fn services(self, size: usize) -> Vec<Service> {
        let plain = |number| Service::new(number, Kind::Plain, ENDPOINTS);
        let mut services: Vec<_> = match self {
            Workload::LongTail => long_tail::services(size),
            Workload::LongTailNoAffinity => (long_tail::services(size).into_iter())
                .map(|service| Service { has_affinity: false, ..service })
                .collect(),
            Workload::Plain => (0..size).map(plain).collect(),
            Workload::Mix => (0..size)
                .map(|number| Service {
                    has_affinity: matches!(number % 20, 8 | 9),
                    ..Service::new(number, mixed_kind(number), ENDPOINTS)
                })
                .collect(),
            Workload::Big => {
                once(Service::new(0, Kind::Big, size)).chain((1..=BYSTANDERS).map(plain)).collect()
            }
            Workload::Split => {
                once(Service::new(0, Kind::Split, ENDPOINTS)).chain((1..size).map(plain)).collect()
            }
            Workload::Balanced => (0..size)
                .map(|number| match number {
                    0 => Service::new(0, Kind::Maglev, 100),
                    _ if number % 10 == 5 => Service::new(number, Kind::Annotated, ENDPOINTS),
                    _ => plain(number),
                })
                .collect(),
        };
        let mut pods = 0;
        for service in &mut services {
            service.first_pod = pods;
            pods += service.endpoints;
        }
        services
    }
}

fn mixed_kind(number: usize) -> Kind {
    match number % 20 {
        1 => Kind::NodePort { local: false },
        2 => Kind::NodePort { local: true },
        3 => Kind::LoadBalancer { local: false },
        4 => Kind::LoadBalancer { local: true },
        6 | 7 => Kind::TcpAndUdp,
        10 => Kind::InternalLocal,
        11..=13 => Kind::DualStack,
        _ => Kind::Plain,
    }
}
