//! Stateful objects. A table has just those that its rules use.

use std::fmt;

use smol_str::SmolStr;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Object {
    Counter(SmolStr),
    /// Conntrack's TCP timeouts as the sysctls have them when the object is made, except that an
    /// established connection gets `seconds`, with or without unacknowledged data.
    TcpTimeouts {
        name: SmolStr,
        seconds: u32,
    },
}

/// The kernel's `NFT_OBJECT_*` numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ObjectKind(pub u32);

impl ObjectKind {
    pub(crate) const COUNTER: ObjectKind = ObjectKind(1);
    pub(crate) const TIMEOUTS: ObjectKind = ObjectKind(7);
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ObjectId {
    pub kind: ObjectKind,
    pub name: SmolStr,
}

impl Object {
    pub(crate) fn id(&self) -> ObjectId {
        match self {
            Object::Counter(name) => ObjectId { kind: ObjectKind::COUNTER, name: name.clone() },
            Object::TcpTimeouts { name, .. } => {
                ObjectId { kind: ObjectKind::TIMEOUTS, name: name.clone() }
            }
        }
    }
}

/// The statement that uses the object.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Object::Counter(name) => write!(f, "counter name \"{name}\""),
            Object::TcpTimeouts { name, .. } => write!(f, "ct timeout set \"{name}\""),
        }
    }
}
