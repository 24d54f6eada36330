//! Parses the kernel's replies. Each function takes the attributes of one message.

use std::ffi::CStr;
use std::time::Duration;

use smol_str::SmolStr;

use super::{GEN_ID, TABLE_FLAGS, TABLE_NAME, chain, data, element, object, rule, set, user_data};
use crate::dataplane::nftables::model::{
    ChainSummary, Data, Element, Hook, HookPoint, ObjectId, ObjectKind, PackedFields, SetShape,
    TableSummary,
};
use crate::kernel::netlink::{attribute, attributes};

pub(super) fn generation(reply: &[u8]) -> Option<u32> {
    number(reply, GEN_ID)
}

pub(super) fn is_of_table(reply: &[u8], table: &str) -> bool {
    text(reply, TABLE_NAME) == Some(table)
}

pub(super) fn add_table(summary: &mut TableSummary, reply: &[u8]) {
    summary.foreign |= number(reply, TABLE_FLAGS).is_some_and(|flags| flags != 0);
}

pub(super) fn add_chain(summary: &mut TableSummary, reply: &[u8]) {
    let attached = attribute(reply, chain::HOOK);
    let hook = attached.and_then(|attached| {
        let accepts = number(reply, chain::POLICY) == Some(libc::NF_ACCEPT as u32);
        let point = number(attached, chain::HOOK_NUMBER)?;
        let hook = Hook {
            point: HookPoint::ALL.into_iter().find(|it| it.number() == point)?,
            priority: number(attached, chain::HOOK_PRIORITY)? as i32,
            is_nat: text(reply, chain::TYPE) == Some("nat"),
        };
        (accepts && text(reply, chain::TYPE) == Some(hook.chain_type())).then_some(hook)
    });
    match text(reply, chain::NAME) {
        Some(name) if attached.is_some() == hook.is_some() => {
            summary.chains.insert(name.into(), ChainSummary { hook, rules: Vec::new() });
        }
        _ => summary.foreign = true,
    }
}

/// Rules come in their order. Someone else's has a fingerprint of zeros.
pub(super) fn add_rule(summary: &mut TableSummary, reply: &[u8]) {
    if let Some(chain) = text(reply, rule::CHAIN).and_then(|name| summary.chains.get_mut(name)) {
        let fingerprint = attribute(reply, rule::USERDATA).and_then(user_data::fingerprint);
        chain.rules.push(fingerprint.unwrap_or_default());
    }
}

pub(super) fn add_set(summary: &mut TableSummary, reply: &[u8]) {
    let number = |kind| number(reply, kind).unwrap_or(0);
    let data_type = number(set::DATA_TYPE);
    let shape = SetShape {
        flags: number(set::FLAGS),
        key_type: number(set::KEY_TYPE),
        key_length: number(set::KEY_LEN),
        data_type,
        data_length: if data_type == libc::NFT_DATA_VERDICT { 0 } else { number(set::DATA_LEN) },
    };
    match text(reply, set::NAME) {
        // An anonymous set goes with its rule.
        _ if shape.flags & libc::NFT_SET_ANONYMOUS as u32 != 0 => {}
        Some(name) => drop(summary.sets.insert(name.into(), shape)),
        None => summary.foreign = true,
    }
}

pub(super) fn add_object(summary: &mut TableSummary, reply: &[u8]) {
    summary.objects.extend(object_id(reply));
}

pub(super) fn object_id(reply: &[u8]) -> Option<ObjectId> {
    let kind = ObjectKind(number(reply, object::KIND)?);
    Some(ObjectId { kind, name: text(reply, object::NAME)?.into() })
}

pub(super) fn counted_packets(reply: &[u8]) -> Option<u64> {
    let packets = attribute(attribute(reply, object::DATA)?, object::COUNTER_PACKETS)?;
    Some(u64::from_be_bytes(packets.try_into().ok()?))
}

/// `None` stands for an element that this mode cannot represent, such as a catch-all.
pub(super) fn elements(reply: &[u8]) -> impl Iterator<Item = Option<Element>> {
    items(reply).map(parse_element)
}

/// The elements that have a timeout, each with the time that it has left.
pub(super) fn expiring(reply: &[u8]) -> impl Iterator<Item = (Element, Duration)> {
    items(reply).filter_map(|item| {
        let left = u64::from_be_bytes(attribute(item, element::EXPIRATION)?.try_into().ok()?);
        Some((parse_element(item)?, Duration::from_millis(left)))
    })
}

fn items(reply: &[u8]) -> impl Iterator<Item = &[u8]> {
    attributes(attribute(reply, element::LIST_ELEMENTS).unwrap_or_default()).map(|(_, item)| item)
}

fn parse_element(item: &[u8]) -> Option<Element> {
    let words = |nested| PackedFields::from_bytes(attribute(nested, data::VALUE)?);
    let data = attribute(item, element::DATA)
        .and_then(|nested| words(nested).map(Data::Value).or_else(|| jump(nested).map(Data::Jump)));
    Some(Element { key: words(attribute(item, element::KEY)?)?, data: data.unwrap_or(Data::None) })
}

fn jump(nested: &[u8]) -> Option<SmolStr> {
    let verdict = attribute(nested, data::VERDICT)?;
    let is_jump = number(verdict, data::VERDICT_CODE)? == libc::NFT_JUMP as u32;
    text(verdict, data::VERDICT_CHAIN).filter(|_| is_jump).map(SmolStr::from)
}

pub(super) fn number(reply: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(attribute(reply, kind)?.try_into().ok()?))
}

pub(super) fn text(reply: &[u8], kind: u16) -> Option<&str> {
    CStr::from_bytes_until_nul(attribute(reply, kind)?).ok()?.to_str().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::dataplane::nftables::model::{DataType, Field, Set};
    use crate::net::Family;

    /// Attributes of the kinds that the parsers know, nested at random around random bytes.
    fn replies() -> impl Strategy<Value = Vec<u8>> {
        let bytes = prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..48);
        bytes.prop_recursive(4, 64, 6, |inner| {
            prop::collection::vec((1..8u16, inner), 0..6).prop_map(|items| {
                let mut reply = Vec::new();
                for (kind, value) in items {
                    reply.extend((value.len() as u16 + 4).to_ne_bytes());
                    reply.extend(kind.to_ne_bytes());
                    reply.extend(value);
                    reply.resize(reply.len().next_multiple_of(4), 0);
                }
                reply
            })
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(1024))]

        #[test]
        fn any_reply_yields_no_more_than_it_holds(reply in replies()) {
            let mut summary = TableSummary::default();
            for add in [add_table, add_chain, add_rule, add_set, add_object] {
                add(&mut summary, &reply);
            }
            prop_assert!(summary.chains.len() <= 1 && summary.sets.len() <= 1);
            prop_assert!(generation(&reply).is_none() || reply.len() >= 8);
            prop_assert!(elements(&reply).count() <= reply.len() / 4);
        }

        #[test]
        fn any_element_can_be_shown(key in prop::collection::vec(any::<u8>(), 0..48)) {
            let fields = &[Field::Address, Field::Protocol, Field::Port, Field::Number];
            let data = DataType::Fields(fields);
            let set = Set { name: "any".into(), key: fields.into(), data, dynamic_size: None };
            let words = PackedFields::from_bytes(&key);
            prop_assert_eq!(words.is_some(), key.len() <= 40);
            for (key, family) in words.into_iter().flat_map(|key| Family::ALL.map(|f| (key, f))) {
                let element = Element { key, data: Data::Value(key) };
                prop_assert!(set.element_text(&element, family).to_string().contains(" : "));
            }
        }
    }
}
