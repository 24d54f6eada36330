//! Edits as netlink requests, which the kernel carries out all together or not at all.

use std::time::Duration;

use libc::{NLM_F_APPEND, NLM_F_CREATE};

use super::{
    LIST_ELEM, NftAttributes, TableRef, chain, element, expressions, object, protocol_family, rule,
    set, user_data,
};
use crate::dataplane::nftables::edit::{Edit, Edits};
use crate::dataplane::nftables::model::{Chain, Data, Element, Object, ObjectId, Set, keyword};
use crate::kernel::netlink::{Attributes, Batch};
use crate::net::Family;

/// An attribute's length has 16 bits, which is enough for this many of the largest elements.
const ELEMENTS_PER_REQUEST: usize = 512;

pub(crate) struct Transaction {
    table: &'static str,
    batch: Batch,
    /// What each request does, for the error if the kernel refuses it.
    purposes: Vec<String>,
}

impl Transaction {
    pub(crate) fn on(table: &'static str) -> Transaction {
        let mut transaction = Transaction { table, batch: Batch::default(), purposes: Vec::new() };
        transaction.batch_marker(libc::NFNL_MSG_BATCH_BEGIN);
        transaction
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.batch.len() == 1
    }

    pub(crate) fn size(&self) -> usize {
        self.batch.bytes().len()
    }

    /// The kernel deletes such a table when the socket that commits it closes. Since Linux 5.12.
    pub(crate) fn add_owned_table(&mut self, family: Family) {
        const OWNER: u32 = 2;
        let message = (libc::NFT_MSG_NEWTABLE, NLM_F_CREATE);
        self.request(family, message, format_args!("add"), |request| {
            request.number(super::TABLE_FLAGS, OWNER);
        });
    }

    pub(super) fn finish(mut self) -> (Batch, Vec<String>) {
        self.batch_marker(libc::NFNL_MSG_BATCH_END);
        (self.batch, self.purposes)
    }

    fn batch_marker(&mut self, message: i32) {
        let header = [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
        self.batch.push(message as u16, 0, &header, |_| {});
        self.purposes.push("commit the transaction".into());
    }

    fn request(
        &mut self,
        family: Family,
        (message, flags): (i32, i32),
        purpose: std::fmt::Arguments<'_>,
        write: impl FnOnce(&mut Attributes<'_>),
    ) {
        TableRef { family, table: self.table }.request(&mut self.batch, message, flags, write);
        self.purposes.push(format!("{purpose} table {} {}", keyword(family), self.table));
    }

    fn elements<T>(
        &mut self,
        family: Family,
        (set, elements): (&Set, &[T]),
        add: bool,
        write: impl Fn(&mut Attributes<'_>, &T),
    ) {
        let (message, verb) = match add {
            true => ((libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE), "add elements to"),
            false => ((libc::NFT_MSG_DELSETELEM, 0), "delete elements from"),
        };
        for chunk in elements.chunks(ELEMENTS_PER_REQUEST) {
            self.request(family, message, format_args!("{verb} {} in", set.name), |request| {
                request.text(element::LIST_SET, &set.name);
                request.nest(element::LIST_ELEMENTS, |list| {
                    for element in chunk {
                        list.nest(LIST_ELEM, |item| write(item, element));
                    }
                });
            });
        }
    }

    fn rules(&mut self, family: Family, chain: &Chain) {
        let message = (libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND);
        for one in &chain.rules {
            let purpose = format_args!("add `{}` to {} in", one.text(family), chain.name);
            self.request(family, message, purpose, |request| {
                request.text(rule::CHAIN, &chain.name);
                request.nest(rule::EXPRESSIONS, |list| expressions::compile(one, family, list));
                request.put(rule::USERDATA, &user_data::of_rule(one.fingerprint(family)));
            });
        }
    }
}

impl Edits for Transaction {
    fn push(&mut self, family: Family, edit: Edit<'_>) {
        let mut delete = |message, purpose, kind, name| {
            let purpose = format_args!("{purpose} {name} in");
            self.request(family, (message, 0), purpose, |request| request.text(kind, name));
        };
        match edit {
            Edit::FlushChain(name) => delete(libc::NFT_MSG_DELRULE, "flush", rule::CHAIN, name),
            Edit::DeleteChain(name) => delete(libc::NFT_MSG_DELCHAIN, "delete", chain::NAME, name),
            Edit::FlushSet(name) => {
                delete(libc::NFT_MSG_DELSETELEM, "flush", element::LIST_SET, name)
            }
            Edit::DeleteSet(name) => delete(libc::NFT_MSG_DELSET, "delete", set::NAME, name),
            Edit::DeleteTable => {
                self.request(family, (libc::NFT_MSG_DELTABLE, 0), format_args!("delete"), |_| {});
            }
            Edit::AddTable => {
                let message = (libc::NFT_MSG_NEWTABLE, NLM_F_CREATE);
                self.request(family, message, format_args!("add"), |_| {});
            }
            Edit::AddChain(chain) => {
                let message = (libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE);
                let purpose = format_args!("add chain {} to", chain.name);
                self.request(family, message, purpose, |request| write_chain(request, chain));
            }
            Edit::AddSet(set) => {
                let (message, id) = ((libc::NFT_MSG_NEWSET, NLM_F_CREATE), self.batch.len() as u32);
                let purpose = format_args!("add set {} to", set.name);
                self.request(family, message, purpose, |request| {
                    write_set(request, set, id, family)
                });
            }
            Edit::AddObject(object) => {
                let (message, name) = ((libc::NFT_MSG_NEWOBJ, NLM_F_CREATE), object.id().name);
                self.request(family, message, format_args!("add object {name} to"), |request| {
                    write_object(request, object, family)
                });
            }
            Edit::DeleteObject(id) => {
                let purpose = format_args!("delete object {} in", id.name);
                let message = (libc::NFT_MSG_DELOBJ, 0);
                self.request(family, message, purpose, |request| write_object_id(request, id));
            }
            Edit::AddRules(chain) => self.rules(family, chain),
            Edit::AddElements(set, elements) => {
                self.elements(family, (set, elements), true, |to, it| write_element(to, it, true));
            }
            Edit::AddExpiring(set, elements) => {
                self.elements(family, (set, elements), true, write_expiring);
            }
            Edit::DeleteElements(set, elements) => {
                self.elements(family, (set, elements), false, |to, it| {
                    write_element(to, it, false)
                });
            }
        }
    }
}

fn write_chain(request: &mut Attributes<'_>, chain: &Chain) {
    request.text(chain::NAME, &chain.name);
    if let Some(hook) = chain.hook {
        request.nest(chain::HOOK, |nested| {
            nested.number(chain::HOOK_NUMBER, hook.point.number());
            nested.number(chain::HOOK_PRIORITY, hook.priority as u32);
        });
        request.number(chain::POLICY, libc::NF_ACCEPT as u32);
        request.text(chain::TYPE, hook.chain_type());
    }
}

fn write_set(request: &mut Attributes<'_>, definition: &Set, id: u32, family: Family) {
    let shape = definition.shape(family);
    request.text(set::NAME, &definition.name);
    request.number(set::ID, id);
    request.number(set::FLAGS, shape.flags);
    request.number(set::KEY_TYPE, shape.key_type);
    request.number(set::KEY_LEN, shape.key_length);
    if shape.data_type != 0 {
        request.number(set::DATA_TYPE, shape.data_type);
        request.number(set::DATA_LEN, shape.data_length);
    }
    if let Some(size) = definition.dynamic_size {
        request.nest(set::DESC, |description| description.number(set::DESC_SIZE, size));
    }
    if definition.is_typed_by_example() {
        request.put(set::USERDATA, &user_data::of_set(definition, family));
    }
}

fn write_object_id(request: &mut Attributes<'_>, id: &ObjectId) {
    request.text(object::NAME, &id.name);
    request.number(object::KIND, id.kind.0);
}

fn write_object(request: &mut Attributes<'_>, definition: &Object, family: Family) {
    write_object_id(request, &definition.id());
    request.nest(object::DATA, |data| {
        let Object::TcpTimeouts { seconds, .. } = definition else { return };
        data.put(object::TIMEOUTS_FAMILY, &u16::from(protocol_family(family)).to_be_bytes());
        data.put(object::TIMEOUTS_PROTOCOL, &[libc::IPPROTO_TCP as u8]);
        data.nest(object::TIMEOUTS_POLICY, |policy| {
            policy.number(object::POLICY_ESTABLISHED, *seconds);
            policy.number(object::POLICY_UNACKNOWLEDGED, *seconds);
        });
    });
}

fn write_expiring(item: &mut Attributes<'_>, (element, timeout): &(Element, Duration)) {
    write_element(item, element, true);
    // The kernel takes less than one tick for no timeout at all.
    item.put(element::TIMEOUT, &(timeout.as_millis() as u64).max(10).to_be_bytes());
}

fn write_element(item: &mut Attributes<'_>, element: &Element, with_data: bool) {
    item.value(element::KEY, element.key.bytes());
    match &element.data {
        Data::Value(value) if with_data => item.value(element::DATA, value.bytes()),
        Data::Jump(chain) if with_data => item.verdict(element::DATA, libc::NFT_JUMP, Some(chain)),
        _ => {}
    }
}
