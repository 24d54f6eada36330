//! The maps as the proxy uses them, on top of aya's typed ones.

mod control;
mod resizable;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use anyhow::Result;
use aya::maps::{HashMap, MapData, MapError};
use shunt_maps::{Address, Endpoint};

pub(super) use self::control::{Controls, LONGEST_LEASE, clock, in_ticks, now};
pub(super) use self::resizable::Resizable;
use super::sys;
use crate::plan::Frontend;

pub(super) type Hash<K, V> = HashMap<MapData, K, V>;

pub(super) trait Stored: aya::Pod + bytemuck::Pod {}

impl<T: aya::Pod + bytemuck::Pod> Stored for T {}

pub(super) fn get<K: Stored, V: Stored>(map: &Hash<K, V>, key: &K) -> Result<Option<V>> {
    match map.get(key, 0) {
        Err(MapError::KeyNotFound) => Ok(None),
        value => Ok(Some(value?)),
    }
}

/// A key that is already gone is no error: the programs delete entries too.
pub(super) fn remove<K: Stored, V: Stored>(map: &mut Hash<K, V>, key: &K) -> Result<()> {
    match map.remove(key) {
        Err(error) if error_number(&error) == Some(libc::ENOENT) => Ok(()),
        removed => Ok(removed?),
    }
}

/// False when the map is full.
pub(super) fn insert<K: Stored, V: Stored>(
    map: &mut Hash<K, V>,
    key: &K,
    value: &V,
) -> Result<bool> {
    match map.insert(key, value, 0) {
        Err(error) if error_number(&error) == Some(libc::E2BIG) => Ok(false),
        inserted => Ok(inserted.map(|()| true)?),
    }
}

/// Visits every entry, and goes on past errors. Returns the first of them.
pub(super) fn try_each<K: Stored, V: Stored>(
    map: &mut Hash<K, V>,
    mut visit: impl FnMut(&mut Hash<K, V>, &K, &V) -> Result<()>,
) -> Result<()> {
    let mut first_error = None;
    sys::for_each(map, |map, key, value| {
        let error = visit(map, key, value).err();
        first_error = first_error.take().or(error);
    })?;
    first_error.map_or(Ok(()), Err)
}

pub(super) fn clear<K: Stored, V: Stored>(map: &mut Hash<K, V>) -> Result<()> {
    try_each(map, |map, key, _| remove(map, key))
}

fn error_number(error: &MapError) -> Option<i32> {
    let MapError::SyscallError(error) = error else { return None };
    error.io_error.raw_os_error()
}

pub(super) fn address(ip: IpAddr) -> Address {
    bytemuck::cast(match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    })
}

pub(super) fn frontend_key(frontend: &Frontend) -> Endpoint {
    let protocol = frontend.protocol.number().into();
    Endpoint { address: address(frontend.ip), port: frontend.port.to_be(), protocol }
}

/// An IPv4 address stays mapped into an IPv6 one unless `is_v4`.
pub(super) fn socket_address(address: Address, port: u16, is_v4: bool) -> SocketAddr {
    let ip = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address));
    SocketAddr::new(if is_v4 { ip.to_canonical() } else { ip.into() }, u16::from_be(port))
}
