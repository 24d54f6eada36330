//! Adds what took the shortcut, which conntrack never sees, to the figures on traffic.

use rustc_hash::FxHashMap;
use shunt_maps::{Meter, Tuple};

use crate::dataplane::ebpf::maps::socket_address;
use crate::net::Protocol;
use crate::plan::{Backend, Frontend};
use crate::traffic::{self, Volume};

/// How much of each meter has been counted, so that reading one twice does no harm.
pub(super) struct Meters {
    counted: FxHashMap<u32, Volume>,
    /// Those that were not read since the last sweep. A last report may still come for them.
    unread: FxHashMap<u32, Volume>,
    last_serial: u32,
}

impl Meters {
    pub(super) fn new() -> Meters {
        // At random, because an earlier start's meters are still in the map.
        let (counted, unread) = Default::default();
        Meters { counted, unread, last_serial: fastrand::u32(..) }
    }

    /// For the two directions of a connection.
    pub(super) fn pair(&mut self, original: &Tuple, reply: &Tuple) -> [Meter; 2] {
        if !traffic::is_on() {
            return bytemuck::Zeroable::zeroed();
        }
        self.last_serial = self.last_serial.wrapping_add(1);
        let id = self.last_serial << Meter::FLAG_BITS | Meter::ON;
        let id = if original.is_tcp() { id | Meter::TCP } else { id };
        [id, id | Meter::REPLY].map(|id| Meter {
            bytes: 0,
            packets: 0,
            id,
            frontend: original.destination,
            backend: reply.source,
            frontend_port: original.destination_port,
            backend_port: reply.source_port,
        })
    }

    /// Takes the meter's reading as counted, and returns what it has gained.
    pub(super) fn read(&mut self, meter: &Meter) -> Volume {
        if meter.packets == 0 {
            return Volume::default();
        }
        let earlier = || self.unread.remove(&meter.id).unwrap_or_default();
        let counted = self.counted.entry(meter.id).or_insert_with(earlier);
        let gain = Volume { bytes: meter.bytes, packets: meter.packets } - *counted;
        *counted += gain;
        gain
    }

    pub(super) fn count(&mut self, meter: &Meter) {
        let (gain, none) = (self.read(meter), Volume::default());
        if gain == none {
            return;
        }
        let protocol = if meter.id & Meter::TCP == 0 { Protocol::Udp } else { Protocol::Tcp };
        let dialled = socket_address(meter.frontend, meter.frontend_port, true);
        let backend = socket_address(meter.backend, meter.backend_port, true);
        let (sent, received) =
            if meter.id & Meter::REPLY == 0 { (gain, none) } else { (none, gain) };
        traffic::add_volume(
            Frontend { ip: dialled.ip(), port: dialled.port(), protocol },
            Backend { ip: backend.ip(), port: backend.port() },
            sent,
            received,
        );
    }

    /// Call before each pass over the whole map.
    pub(super) fn forget_unread(&mut self) {
        self.unread = std::mem::take(&mut self.counted);
    }
}
