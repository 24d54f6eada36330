//! Netlink messages written straight into one buffer, with no allocation per attribute.

use std::net::IpAddr;

use netlink_packet_core::{NLA_F_NESTED, NLA_TYPE_MASK, NLM_F_REQUEST, NetlinkBuffer};

const MESSAGE_HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;

/// Requests that go to the kernel in one send. Each one's sequence number is its index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Batch {
    bytes: Vec<u8>,
    messages: u32,
}

impl Batch {
    /// Appends a request: the protocol's fixed `header`, then what `write` adds.
    pub(crate) fn push(
        &mut self,
        kind: u16,
        flags: u16,
        header: &[u8],
        write: impl FnOnce(&mut Attributes<'_>),
    ) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; MESSAGE_HEADER]);
        self.bytes.extend_from_slice(header);
        pad(&mut self.bytes);
        write(&mut Attributes(&mut self.bytes));
        let length = self.bytes.len() - start;
        let mut message = NetlinkBuffer::new(&mut self.bytes[start..]);
        message.set_length(length as u32);
        message.set_message_type(kind);
        message.set_flags(flags | NLM_F_REQUEST);
        message.set_sequence_number(self.messages);
        self.messages += 1;
    }

    /// The number of messages, which is also the index of the next.
    pub(crate) fn len(&self) -> usize {
        self.messages as usize
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.messages == 0
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Appends attributes to a message.
pub(crate) struct Attributes<'a>(&'a mut Vec<u8>);

impl Attributes<'_> {
    pub(crate) fn put(&mut self, kind: u16, value: &[u8]) {
        self.enclose(kind, |bytes| bytes.extend_from_slice(value));
    }

    pub(crate) fn text(&mut self, kind: u16, value: &str) {
        self.enclose(kind, |bytes| {
            bytes.extend_from_slice(value.as_bytes());
            bytes.push(0);
        });
    }

    pub(crate) fn ip(&mut self, kind: u16, value: IpAddr) {
        match value {
            IpAddr::V4(ip) => self.put(kind, &ip.octets()),
            IpAddr::V6(ip) => self.put(kind, &ip.octets()),
        }
    }

    /// An attribute's length has 16 bits, so the caller splits long lists over messages.
    pub(crate) fn nest(&mut self, kind: u16, write: impl FnOnce(&mut Attributes<'_>)) {
        self.enclose(kind | NLA_F_NESTED, |bytes| write(&mut Attributes(bytes)));
    }

    fn enclose(&mut self, kind: u16, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.0.len();
        self.0.extend_from_slice(&[0, 0]);
        self.0.extend_from_slice(&kind.to_ne_bytes());
        write(self.0);
        // If too long, write zero, which the kernel rejects. It might accept a truncated length.
        let length = u16::try_from(self.0.len() - start).unwrap_or(0);
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        pad(self.0);
    }
}

fn pad(bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len().next_multiple_of(4), 0);
}

/// The kinds and values in `payload`, up to the first that is malformed. Tracking reads some
/// hundred for each connection, and with the crate's iterator it takes a sixth longer.
pub(crate) fn attributes(mut payload: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[l0, l1, k0, k1] = payload.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([l0, l1]));
        let value = payload.get(ATTRIBUTE_HEADER..length)?;
        payload = payload.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([k0, k1]) & NLA_TYPE_MASK, value))
    })
}

/// The value of the first attribute of this kind.
pub(crate) fn attribute(payload: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(payload).find_map(|(found, value)| (found == kind).then_some(value))
}

#[cfg(test)]
mod tests {
    use netlink_packet_core::NlasIterator;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn nested_attributes_read_back() {
        let mut batch = Batch::default();
        batch.push(7, 0, &[2, 0, 0, 0], |message| {
            message.text(1, "odd");
            message.nest(2, |inner| inner.put(3, &[9]));
        });
        let message = NetlinkBuffer::new_checked(batch.bytes()).unwrap();
        let payload = &message.payload()[4..];
        assert_eq!(attribute(payload, 1), Some(&b"odd\0"[..]));
        assert_eq!(attribute(attribute(payload, 2).unwrap(), 3), Some(&[9][..]));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn any_bytes_read_as_the_crate_reads_them(
            bytes in prop::collection::vec(prop_oneof![4 => Just(0), 4 => 0..12u8, 1 => Just(0xc0)], 0..64),
        ) {
            let theirs = Vec::from_iter(NlasIterator::new(&bytes).map_while(Result::ok));
            let theirs = Vec::from_iter(theirs.iter().map(|it| (it.kind(), it.value())));
            prop_assert_eq!(Vec::from_iter(attributes(&bytes)), theirs);
        }
    }
}
