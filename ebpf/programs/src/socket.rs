//! The socket layer. A network namespace earns a lease on a frontend when the SYN of one of its
//! connections reaches this node's slow path untouched. While that holds, `connect` picks the
//! backend itself. A namespace that routes elsewhere, or translates for itself, never earns one.

use shunt_maps::{
    Address, Control, Endpoint, Link, Slot, TRANSLATED_PRIORITY, Ticks, Tuple, ticks,
};

use crate::kernel::{self, Call, Packet, Socket};
use crate::{maps, same};

const CLIENT_LEASE: Ticks = ticks(2_000_000_000);
/// Where the sidecars of Istio and Linkerd take a pod's outbound connections.
const MESH_PORTS: [u16; 2] = [15001, 4140];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ClientKey {
    network: u64,
    frontend: Endpoint,
    padding: u32,
}

#[repr(C)]
pub struct Client {
    source: Address,
    granted: Ticks,
    /// One of the client bits of a [`Slot`], or zero for a client that is itself a backend.
    kind: u32,
}

/// Kept with a socket whose `connect` named a frontend.
#[repr(C)]
pub struct Connection {
    client: ClientKey,
    /// All zero for a probe, which was left to the slow path.
    backend: Endpoint,
}

impl Connection {
    #[inline(always)]
    fn is_probe(&self) -> bool {
        self.backend.protocol == 0
    }
}

#[inline(always)]
pub fn connect<const V6: bool>(call: Call<V6>) -> Option<()> {
    if !call.is_tcp() {
        return None;
    }
    let frontend = call.peer();
    let first = maps::slot(frontend, 0)?;
    let (control, network, now) = (maps::control()?, call.network(), kernel::now());
    let on_node = network == control.node_network;
    let kinds = if on_node { Slot::NODE } else { Slot::POD | Slot::OUTSIDE };
    let current = control.services_current != 0 && now < control.attended_until;
    if first.clients & kinds == 0 || !current || call.is_steered() {
        return None;
    }

    let key = ClientKey { network, frontend, padding: 0 };
    let Some(client) = maps::client(&key) else { return probe(call, &key) };
    if client.kind == 0 {
        return None;
    }
    if control.age(client.granted, ticks(now)).is_none_or(|age| age >= CLIENT_LEASE) {
        return probe(call, &key);
    }
    if client.kind & u32::from(first.clients) == 0 {
        return None;
    }
    let backend = pick(frontend, first)?;
    if same(&backend.address, &client.source) {
        // A hairpin needs masquerade. Declining only these picks would skew the spread.
        client.kind = 0;
        return None;
    }
    let connection = maps::new_connection(call.socket())?;
    if on_node {
        // Nothing tags the node's own SYN, so the slow path would translate it once more.
        if maps::may_be_frontend(backend) {
            return None;
        }
        // The route to the backend may suggest another source than the route to the frontend.
        call.bind(&client.source)?;
    }
    *connection = Connection { client: key, backend };
    call.set_peer(&backend);
    maps::cpu()?.connects += 1;
    Some(())
}

#[inline(always)]
fn pick(frontend: Endpoint, first: &Slot) -> Option<Endpoint> {
    let slot = match kernel::random().checked_rem(first.count)? {
        0 => first,
        slot => maps::slot(frontend, slot)?,
    };
    Some(Endpoint { address: slot.backend, port: slot.port, protocol: frontend.protocol })
}

/// Leaves the connection to the slow path, and has its SYN watched for.
#[inline(always)]
fn probe<const V6: bool>(call: Call<V6>, key: &ClientKey) -> Option<()> {
    let v4 = !V6 || key.frontend.address.is_v4();
    let [istio, linkerd] = MESH_PORTS;
    if call.has_listener(v4, istio) || call.has_listener(v4, linkerd) {
        return None;
    }
    let backend = bytemuck::Zeroable::zeroed();
    *maps::new_connection(call.socket())? = Connection { client: *key, backend };
    Some(())
}

/// Shows the caller the address that it asked for.
#[inline(always)]
pub fn name_peer<const V6: bool>(call: Call<V6>) -> Option<()> {
    let connection = maps::connection(call.socket())?;
    // The socket may have been connected elsewhere since.
    same(&connection.backend, &call.peer()).then(|| call.set_peer(&connection.client.frontend))
}

#[inline(always)]
pub fn was_translated(packet: Packet) -> bool {
    packet.socket().and_then(maps::connection).is_some_and(|connection| !connection.is_probe())
}

/// At ingress, for a SYN that came straight from a socket in another namespace.
#[inline(always)]
pub fn see_pod_syn(packet: Packet, socket: Socket, tuple: &Tuple) -> Option<()> {
    let connection = maps::connection(socket)?;
    if same(&tuple.target(), &connection.backend) {
        packet.set_priority(TRANSLATED_PRIORITY);
    } else if same(&tuple.target(), &connection.client.frontend) {
        let link = maps::link(packet.link()).filter(|link| link.allows(Link::UNWATCHED))?;
        let is_pod = link.allows(Link::PODS) || is_pod_source(maps::control()?, tuple);
        grant(connection, tuple.source, if is_pod { Slot::POD } else { Slot::OUTSIDE });
    }
    Some(())
}

/// At egress, for any packet that was not forwarded.
#[inline(always)]
pub fn see_node_syn(packet: Packet) -> Option<()> {
    let socket = packet.socket().filter(|socket| socket.is_connecting())?;
    let connection = maps::connection(socket).filter(|connection| connection.is_probe())?;
    if connection.client.network == maps::control()?.node_network {
        grant(connection, socket.source(connection.client.frontend.address.is_v4()), Slot::NODE);
    }
    Some(())
}

#[inline(always)]
fn is_pod_source(control: &Control, tuple: &Tuple) -> bool {
    let pods = &control.pods[usize::from(tuple.version == 6)];
    let masked = core::array::from_fn(|word| tuple.source.0[word] & pods.mask.0[word]);
    same(&Address(masked), &pods.network)
}

#[inline(always)]
fn grant(connection: &Connection, source: Address, kind: u16) {
    let client = Client { source, granted: ticks(kernel::now()), kind: kind.into() };
    maps::remember_client(&connection.client, &client);
}
