//! From Kubernetes' objects to our slim ones. A value that cannot be programmed is skipped and
//! listed among the object's problems. The rest of the object is still used.

mod annotations;
mod node;
mod service;
mod slice;
mod values;

pub(super) use slice::endpoints_as_slices;
pub(super) use values::reads_as;

use super::wire;
use crate::state::ObjectKey;

pub(super) const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub(super) const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

/// A kind of object that shunt reads.
pub(super) trait Object {
    type Slim;

    fn meta(&self) -> &wire::Meta;

    /// `None` for an object that means nothing to the proxy on this node.
    fn slim(&self, node_name: &str) -> Option<Self::Slim>;

    fn key(&self) -> ObjectKey {
        let namespace = match self.meta().namespace.trim() {
            "" => "default",
            namespace => namespace,
        };
        ObjectKey { namespace: namespace.into(), name: self.meta().name.trim().into() }
    }
}
