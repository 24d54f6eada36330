//! A cluster of a few huge Services and very many small ones.

use itertools::Itertools;

use super::mixed_kind;
use super::service::{Kind, Service};

const SEED: u64 = 1;
const FULL_SIZE: usize = 5000;
const MOST_ENDPOINTS: f64 = 2000.0;
/// The parameters of a Zipf-Mandelbrot law that gives the full size about 70,000 endpoints.
const PLATEAU: f64 = 13.3;
const EXPONENT: f64 = 1.35;

/// Any other size takes evenly spaced samples of the full size's endpoint counts.
pub(super) fn services(size: usize) -> Vec<Service> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut ranks = (0..size).collect_vec();
    random.shuffle(&mut ranks);
    let service = |(number, rank): (usize, usize)| {
        let kind = mixed_kind(number);
        let ports = match (kind, random.u8(..10)) {
            (Kind::NodePort { .. }, _) | (_, 0..7) => 1,
            (_, 7 | 8) => 2,
            _ => 3,
        };
        let endpoints = endpoints_at(((rank + 1) * FULL_SIZE).div_ceil(size) - 1);
        // By rank, so that about a quarter of the endpoints have it too.
        Service { ports, has_affinity: rank % 4 == 1, ..Service::new(number, kind, endpoints) }
    };
    ranks.into_iter().enumerate().map(service).collect()
}

fn endpoints_at(rank: usize) -> usize {
    (MOST_ENDPOINTS * (PLATEAU / (PLATEAU + rank as f64)).powf(EXPONENT)).ceil() as usize
}

#[cfg(test)]
mod tests {
    use super::super::Workload;
    use super::*;

    #[test]
    fn the_full_size_has_the_shape_that_the_manual_gives() {
        let all = Workload::LongTail.services(5000);
        let counts = all.iter().map(|service| service.endpoints).collect_vec();
        assert_eq!(counts.iter().minmax().into_option(), Some((&1, &2000)));
        assert!((69_000..71_000).contains(&counts.iter().sum::<usize>()));
        assert!(counts.iter().unique().count() > 200);
        assert!(!counts.iter().rev().is_sorted());

        let count = |has: fn(&&Service) -> bool| all.iter().filter(has).count();
        assert_eq!(count(|it| it.object()["spec"]["sessionAffinity"] == "ClientIP"), 1250);
        assert_eq!(count(|it| matches!(it.kind, Kind::LoadBalancer { .. })), 500);
        assert_eq!(count(|it| it.frontend().is_ipv6()), 750);
        assert!((1200..1500).contains(&count(|it| it.ports > 1)));
        assert!(all.iter().tuple_windows().all(|(a, b)| a.first_pod + a.endpoints == b.first_pod));
    }

    #[test]
    fn without_affinity_nothing_else_differs() {
        let with = Workload::LongTail.services(5000).into_iter();
        let stripped = with.map(|service| Service { has_affinity: false, ..service });
        assert!(stripped.eq(Workload::LongTailNoAffinity.services(5000)));
    }
}
