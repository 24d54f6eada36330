//! A list response held in memory, for the benchmark of decoding.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use prost::encoding::{bytes as field, message};
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::{Body, MAGIC};
use crate::source::convert::Object;
use crate::source::wire::EndpointSlice;

/// What one TLS record carries.
const CHUNK: usize = 16 * 1024;

pub(crate) struct Recorded {
    bytes: Bytes,
    is_protobuf: bool,
}

impl Recorded {
    pub(crate) fn slices(items: &[Value], is_protobuf: bool) -> Recorded {
        if !is_protobuf {
            let bytes = json!({ "metadata": {}, "items": items }).to_string().into();
            return Recorded { bytes, is_protobuf };
        }
        let (mut list, mut envelope) = (Vec::new(), MAGIC.to_vec());
        for slice in items.iter().flat_map(EndpointSlice::deserialize) {
            message::encode(2, &slice, &mut list);
        }
        field::encode(2, &list, &mut envelope);
        Recorded { bytes: envelope.into(), is_protobuf }
    }

    /// Reads it as a watch's first list is read, and counts the endpoints.
    pub(crate) fn decode(&self, node_name: &str) -> usize {
        let chunks =
            Vec::from_iter(self.bytes.chunks(CHUNK).map(|it| Ok(self.bytes.slice_ref(it))));
        let body =
            Body::new(futures::stream::iter(chunks).boxed(), self.is_protobuf, Duration::MAX);
        let mut endpoints = 0;
        let list = body.list(|slice: EndpointSlice| {
            endpoints += slice.slim(node_name).map_or(0, |slice| slice.endpoints.len());
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        runtime.expect("a runtime").block_on(list).expect("the list is sound");
        endpoints
    }
}
