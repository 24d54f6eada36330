//! The kinds of value that a setting can hold, and how each is read and written.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::{Value as Json, json};
use smol_str::SmolStr;

use super::{Delivery, LogFormat, Mode, NodePortAddress, Scheduler};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FlagKind {
    /// The flag alone means `true`.
    Switch,
    /// The last of several flags wins.
    Single,
    /// Several flags add up.
    List,
}

pub(super) trait Value: Sized {
    /// Stands for the value in `--help`.
    const HINT: &'static str;
    const FLAG_KIND: FlagKind = FlagKind::Single;

    /// What `parse` takes, as the end of the sentence "expected ...".
    fn allowed() -> String;

    /// Reads the text of a flag, which has no space around it.
    fn parse(text: &str) -> Option<Self>;

    /// The value as a config file holds it.
    fn to_json(&self) -> Json;

    /// Converts a config file's value to the text of a flag.
    fn flag_text(json: &Json) -> Option<String> {
        scalar_text(json)
    }
}

fn scalar_text(json: &Json) -> Option<String> {
    match json {
        Json::String(text) => Some(text.clone()),
        Json::Bool(_) | Json::Number(_) => Some(json.to_string()),
        Json::Null | Json::Array(_) | Json::Object(_) => None,
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn pairs<T: Value>(text: &str) -> impl Iterator<Item = Option<(String, T)>> {
    items(text).map(|item| {
        let (key, value) = item.split_once('=')?;
        Some((key.trim().to_owned(), T::parse(value.trim())?))
    })
}

fn comma_separated(texts: impl Iterator<Item = Option<String>>) -> Option<String> {
    Some(texts.collect::<Option<Vec<_>>>()?.join(","))
}

/// Implements `Value` from a hint, a description of what is allowed, a reader and a writer.
macro_rules! value {
    ($type:ty, $hint:literal, $allowed:expr, $parse:expr, $to_json:expr $(, $more:item)*) => {
        impl Value for $type {
            const HINT: &'static str = $hint;
            fn allowed() -> String {
                $allowed.into()
            }
            fn parse(text: &str) -> Option<Self> {
                let parse: fn(&str) -> Option<Self> = $parse;
                parse(text)
            }
            fn to_json(&self) -> Json {
                let to_json: fn(&Self) -> Json = $to_json;
                to_json(self)
            }
            $($more)*
        }
    };
}

/// Implements `Value` for one of some names, in any letter case. Empty text picks the first.
macro_rules! choice {
    ($type:ty, $hint:literal, $all:expr, $name:expr) => {
        value!(
            $type,
            $hint,
            format!("one of {}", $all.into_iter().map($name).join(", ")),
            |text| $all
                .into_iter()
                .find(|&each| text.is_empty() || $name(each).eq_ignore_ascii_case(text)),
            |&value| $name(value).into()
        );
    };
}

choice!(Mode, "MODE", Mode::ALL, Mode::name);
choice!(Delivery, "WAY", Delivery::ALL, Delivery::name);
choice!(LogFormat, "FORMAT", [LogFormat::Text, LogFormat::Json], LogFormat::name);
choice!(LocalMode, "MODE", LocalMode::ALL, LocalMode::name);
choice!(ContentType, "TYPE", [PROTOBUF_TYPE, JSON_TYPE], |each: ContentType| each.0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ContentType(&'static str);

const PROTOBUF_TYPE: ContentType = ContentType("application/vnd.kubernetes.protobuf");
pub(super) const JSON_TYPE: ContentType = ContentType("application/json");

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LocalMode {
    ClusterCidr,
    NodeCidr,
    BridgeInterface,
    InterfaceNamePrefix,
}

impl LocalMode {
    const ALL: [Self; 4] =
        [Self::ClusterCidr, Self::NodeCidr, Self::BridgeInterface, Self::InterfaceNamePrefix];

    fn name(self) -> &'static str {
        match self {
            Self::ClusterCidr => "ClusterCIDR",
            Self::NodeCidr => "NodeCIDR",
            Self::BridgeInterface => "BridgeInterface",
            Self::InterfaceNamePrefix => "InterfaceNamePrefix",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct IpvsScheduler(pub &'static str);

const IPVS_SCHEDULERS: [&str; 14] =
    ["rr", "wrr", "lc", "wlc", "lblc", "lblcr", "sh", "dh", "mh", "sed", "nq", "fo", "ovf", "twos"];

// Unset is not `rr`, since other modes follow a scheduler that is set.
value!(
    IpvsScheduler,
    "NAME",
    format!("one of {}", IPVS_SCHEDULERS.join(", ")),
    |text| {
        let mut names = IPVS_SCHEDULERS.into_iter().chain([""]);
        names.find(|name| name.eq_ignore_ascii_case(text)).map(IpvsScheduler)
    },
    |scheduler| scheduler.0.into()
);

value!(
    Scheduler,
    "NAME",
    format!("one of {}", Scheduler::NAMED.iter().format(", ")),
    |text| if text.is_empty() { Some(Scheduler::Default) } else { Scheduler::named(text) },
    |&scheduler| if scheduler == Scheduler::Default { json!("") } else { json!(scheduler) }
);

value!(
    bool,
    "BOOL",
    "true or false",
    |text| match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    },
    |&value| value.into(),
    const FLAG_KIND: FlagKind = FlagKind::Switch;
);

value!(String, "TEXT", "text", |text| Some(text.into()), |text| json!(text));

value!(
    Option<PathBuf>,
    "PATH",
    "a path",
    |text| Some((!text.is_empty()).then(|| text.into())),
    |path| json!(path.clone().unwrap_or_default())
);

value!(PathBuf, "PATH", "a path", |text| (!text.is_empty()).then(|| text.into()), |path| json!(
    path
));

value!(
    f32,
    "NUMBER",
    "a number",
    |text| text.parse().ok().filter(|number: &f32| number.is_finite()),
    |&number| number.into()
);

value!(
    IpAddr,
    "IP",
    "an IPv4 or IPv6 address",
    |text| text.parse().ok().map(|ip: IpAddr| ip.to_canonical()),
    |ip| json!(ip)
);

value!(
    IpNet,
    "CIDR",
    "a CIDR such as 10.0.0.0/8 or fd00::/64",
    |text| text.parse().ok().map(|range: IpNet| range.trunc()),
    |range| json!(range)
);

value!(
    NodePortAddress,
    "CIDR",
    "a CIDR, primary, localhost or all",
    |text| match text.to_ascii_lowercase().as_str() {
        "primary" => Some(NodePortAddress::Primary),
        "localhost" => Some(NodePortAddress::Localhost),
        "all" => Some(NodePortAddress::All),
        _ => IpNet::parse(text).map(NodePortAddress::Range),
    },
    |address| match address {
        NodePortAddress::Primary => json!("primary"),
        NodePortAddress::Localhost => json!("localhost"),
        NodePortAddress::All => json!("all"),
        NodePortAddress::Range(range) => json!(range),
    }
);

value!(
    Quantity,
    "SIZE",
    "a size such as 512, 4K or 2Mi",
    |text| {
        let number = text.trim_end_matches(|letter| "kKMGTPEi".contains(letter));
        f32::parse(number).map(|_| Quantity(text.into()))
    },
    |size| json!(size)
);

/// Go's longest duration. Adding it to an `Instant` cannot overflow.
const LONGEST: Duration = Duration::from_nanos(i64::MAX.unsigned_abs());

value!(
    Duration,
    "DURATION",
    "a duration such as 0, 250ms, 30s or 1h30m",
    parse_go_duration,
    |duration| go_duration(*duration).into()
);

/// Parses term by term: Go allows any order and fractions anywhere, which jiff does not.
fn parse_go_duration(text: &str) -> Option<Duration> {
    if text == "0" || !text.contains(|it: char| it.is_ascii_digit()) {
        return (text == "0").then_some(Duration::ZERO);
    }
    let terms =
        text.as_bytes().chunk_by(|a, b| !(a.is_ascii_alphabetic() && b"0123456789.".contains(b)));
    let terms = terms.map(|term| {
        let term = format!("0{}", str::from_utf8(term).ok()?);
        Duration::try_from(term.parse::<jiff::SignedDuration>().ok()?).ok()
    });
    terms.reduce(|sum, term| sum?.checked_add(term?))?.filter(|sum| *sum <= LONGEST)
}

fn go_duration(duration: Duration) -> String {
    let whole = duration.as_secs();
    let seconds = Duration::new(whole % 60, duration.subsec_nanos()).as_secs_f64();
    match (whole / 3600, whole / 60 % 60) {
        (0, 0) => format!("{seconds}s"),
        (0, minutes) => format!("{minutes}m{seconds}s"),
        (hours, minutes) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

/// A duration above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Period(pub Duration);

value!(
    Period,
    "DURATION",
    "a duration above zero, such as 250ms, 30s or 1h30m",
    |text| Duration::parse(text).filter(|duration| !duration.is_zero()).map(Period),
    |period| period.0.to_json()
);

/// A duration that a config file may also give as a number of nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FlushPeriod(Duration);

value!(
    FlushPeriod,
    "DURATION",
    Duration::allowed(),
    |text| Duration::parse(text).map(FlushPeriod),
    |period| period.0.to_json(),
    fn flag_text(json: &Json) -> Option<String> {
        json.as_u64().map(|nanoseconds| format!("{nanoseconds}ns")).or_else(|| scalar_text(json))
    }
);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bounded<const LEAST: i32, const MOST: i32>(pub i32);

pub(super) type Count = Bounded<0, { i32::MAX }>;

impl<const LEAST: i32, const MOST: i32> Value for Bounded<LEAST, MOST> {
    const HINT: &'static str = "NUMBER";

    fn allowed() -> String {
        format!("a whole number from {LEAST} to {MOST}")
    }

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().filter(|number| (LEAST..=MOST).contains(number)).map(Bounded)
    }

    fn to_json(&self) -> Json {
        self.0.into()
    }
}

impl<T: Value> Value for Vec<T> {
    const HINT: &'static str = "LIST";
    const FLAG_KIND: FlagKind = FlagKind::List;

    fn allowed() -> String {
        format!("a list in which each item is {}", T::allowed())
    }

    fn parse(text: &str) -> Option<Self> {
        items(text).map(T::parse).collect()
    }

    fn to_json(&self) -> Json {
        self.iter().map(T::to_json).collect()
    }

    fn flag_text(json: &Json) -> Option<String> {
        match json {
            Json::Array(items) => comma_separated(items.iter().map(scalar_text)),
            _ => scalar_text(json),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct RangePerFamily(pub Vec<IpNet>);

value!(
    RangePerFamily,
    "CIDR[,CIDR]",
    "one CIDR such as 10.244.0.0/16, or an IPv4 and an IPv6 one with a comma between",
    |text| Vec::<IpNet>::parse(text)
        .filter(|ranges| ranges.iter().map(|range| range.addr().is_ipv4()).all_unique())
        .map(RangePerFamily),
    |ranges| ranges.0.iter().join(",").into()
);

/// A link's name or name prefix. It goes into rules, so few characters are allowed.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct LinkName(pub SmolStr);

value!(
    LinkName,
    "NAME",
    "at most 15 of the letters, digits, '-', '.' and '_'",
    |text| {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        (text.len() <= 15 && text.bytes().all(plain)).then(|| LinkName(text.into()))
    },
    |name| json!(name.0)
);

/// Where a server listens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Listen {
    Disabled,
    /// On the server's usual port.
    Ip(IpAddr),
    Socket(SocketAddr),
}

value!(
    Listen,
    "IP:PORT",
    "an IP address, IP:PORT or [IPv6]:PORT with a port from 1 to 65535, or disabled",
    |text| match text.parse::<SocketAddr>() {
        Ok(socket) => (socket.port() != 0).then_some(Listen::Socket(socket)),
        Err(_) if text.is_empty() || text.eq_ignore_ascii_case("disabled") =>
            Some(Listen::Disabled),
        Err(_) => IpAddr::parse(text).map(Listen::Ip),
    },
    |listen| match listen {
        Listen::Disabled => json!("disabled"),
        Listen::Ip(ip) => json!(ip),
        Listen::Socket(socket) => json!(socket),
    }
);

pub(super) type Gates = BTreeMap<String, bool>;

value!(
    Gates,
    "GATE=BOOL,...",
    "pairs of a gate's name and true or false",
    |text| pairs(text).collect(),
    |gates| json!(gates),
    const FLAG_KIND: FlagKind = FlagKind::List;,
    fn flag_text(json: &Json) -> Option<String> {
        let gates = json.as_object()?.iter();
        comma_separated(gates.map(|(name, on)| Some(format!("{name}={}", scalar_text(on)?))))
    }
);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct FileLevels(Vec<(String, Count)>);

value!(
    FileLevels,
    "PATTERN=N,...",
    "pairs of a file pattern and a level",
    |text| pairs(text).collect::<Option<_>>().map(FileLevels),
    |levels| (levels.0.iter())
        .map(|(pattern, level)| json!({"filePattern": pattern, "verbosity": level.0}))
        .collect(),
    const FLAG_KIND: FlagKind = FlagKind::List;,
    fn flag_text(json: &Json) -> Option<String> {
        let pair = |item: &Json| {
            Some(format!("{}={}", item["filePattern"].as_str()?, item["verbosity"].as_u64()?))
        };
        comma_separated(json.as_array()?.iter().map(pair))
    }
);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum VersionFlag {
    Print(bool),
    /// kube-proxy would report this version as its own.
    Pretend(String),
}

value!(
    VersionFlag,
    "BOOL",
    "true, false, raw or a version such as v1.34.0",
    |text| match text {
        "raw" => Some(VersionFlag::Print(true)),
        _ if text.starts_with('v') => Some(VersionFlag::Pretend(text.into())),
        _ => bool::parse(text).map(VersionFlag::Print),
    },
    |flag| match flag {
        VersionFlag::Print(print) => json!(print),
        VersionFlag::Pretend(version) => json!(version),
    },
    const FLAG_KIND: FlagKind = FlagKind::Switch;
);
