//! The sizes past which an object or a file is refused. `docs/failures.md` lists them.

pub(crate) const SERVICES: usize = 250_000;
pub(crate) const ENDPOINTS_PER_SERVICE: usize = 100_000;
/// Ports times addresses.
pub(crate) const FRONTENDS_PER_SERVICE: usize = 100_000;
/// Frontends times the slots or source ranges of each: what a Service costs the kernel.
pub(crate) const ENTRIES_PER_SERVICE: usize = 1_000_000;
pub(crate) const SOURCE_RANGES: usize = 10_000;
/// The Services that one split names.
pub(crate) const SPLIT_SERVICES: usize = 16;
/// One object from the API server. etcd's own default is 1.5 MiB.
pub(crate) const OBJECT_BYTES: usize = 32 << 20;
/// A larger object is skipped. One that goes on past this may never end, so its reply is refused.
pub(crate) const SKIPPED_OBJECT_BYTES: usize = 64 << 20;
pub(crate) const LIST_BYTES: usize = 1 << 30;
pub(crate) const LIST_OBJECTS: usize = 1_000_000;
/// An error or the version, from the API server.
pub(crate) const SHORT_REPLY_BYTES: usize = 64 << 10;
pub(crate) const MANIFEST_BYTES: usize = 256 << 20;
/// The most that a ConfigMap can hold.
pub(crate) const CONFIG_BYTES: usize = 1 << 20;
/// Room for some hundreds of clusters, each with its certificates.
pub(crate) const KUBECONFIG_BYTES: usize = 4 << 20;
/// A file with a token, a key or certificates.
pub(crate) const CREDENTIAL_BYTES: usize = 1 << 20;
pub(crate) const YAML_DEPTH: usize = 64;
/// The anchors of one document, and the values that all its aliases expand to.
pub(crate) const YAML_ALIAS_VALUES: usize = 100_000;
/// A command's question to the running shunt, and its answer.
pub(crate) const QUERY_BYTES: usize = 64 << 10;
pub(crate) const ANSWER_BYTES: usize = 512 << 20;
/// How much of an input, or of a parser's words about it, goes into a message.
pub(crate) const QUOTED_BYTES: usize = 400;
/// Open connections to all HTTP servers together.
pub(crate) const HTTP_CONNECTIONS: usize = 256;
/// A request's line and headers. A scraper's bearer token must fit.
pub(crate) const HTTP_HEAD_BYTES: usize = 16 << 10;

/// The words with which a refusal names its limit.
pub(crate) fn over(bytes: usize) -> String {
    match bytes {
        0x4000_0000.. => format!("over the limit of {} GiB", bytes >> 30),
        0x10_0000.. => format!("over the limit of {} MiB", bytes >> 20),
        _ => format!("over the limit of {} KiB", bytes >> 10),
    }
}
