//! Precedence between flags and the file, and the warnings about what has no effect.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::Value as Json;

use super::flags::{self, Flags};
use super::resolve::EXTERNAL_IPS_GATE;
use super::table::Config;
use super::value::{Listen, VersionFlag};
use super::{Mode, Settings, file};
use crate::input::{files, limits, shorten};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RunMode {
    Run,
    Cleanup,
    InitOnly,
    WriteConfig(PathBuf),
    Version,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LoadedConfig {
    pub settings: Settings,
    pub action: RunMode,
    /// To be logged once logging is set up.
    pub warnings: Vec<String>,
    /// The settings as a `KubeProxyConfiguration`.
    pub effective: Json,
    /// Every flag, with the value that the command line gave it or else its default.
    pub flags: BTreeMap<&'static str, String>,
    pub(super) config_file: Option<PathBuf>,
}

impl LoadedConfig {
    pub(crate) fn write_config(&self, path: &Path) -> Result<()> {
        std::fs::write(path, serde_saphyr::to_string(&self.effective)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Reads the config file, if there is one, and checks everything. It changes nothing.
pub(crate) fn load(flags: &Flags) -> Result<LoadedConfig> {
    let mut config = Config::default();
    for (flag, text) in flags.given() {
        set_flag(&mut config, flag, text)?;
    }
    let action = action(&config);
    let mut warnings = Vec::new();
    let config_file = config.config.clone().filter(|_| action != RunMode::Version);
    match &config_file {
        Some(path) => {
            let text = files::read_text(path, limits::CONFIG_BYTES)?;
            config = from_file(&text, flags, &mut warnings)
                .with_context(|| format!("config file {}", path.display()))?;
        }
        None => {
            // A port flag overrides the port of a default address.
            for (listen, flag) in [
                (&mut config.healthz, "healthz-bind-address"),
                (&mut config.metrics, "metrics-bind-address"),
            ] {
                if let (Listen::Socket(default), false) = (*listen, flags.has(flag)) {
                    *listen = Listen::Ip(default.ip());
                }
            }
        }
    }
    warnings.extend(flags.given().filter_map(|(flag, _)| flag_warning(flag, &config)));
    warnings.extend(value_warnings(&config));
    config.healthz = with_port(config.healthz, config.healthz_port.0);
    config.metrics = with_port(config.metrics, config.metrics_port.0);
    let settings = config.resolve()?;
    let (effective, flags) = (file::document(&config), flags.with_defaults());
    Ok(LoadedConfig { settings, action, warnings, effective, flags, config_file })
}

/// The settings of a config file's `text`, where every flag that was given overrides the file.
pub(crate) fn load_under_flags(text: &str, flags: &Flags) -> Result<Settings> {
    let mut config = Config::default();
    file::read(text, &mut config)?;
    flags.given().try_for_each(|(flag, text)| set_flag(&mut config, flag, text))?;
    config.resolve()
}

fn set_flag(config: &mut Config, flag: &str, text: &str) -> Result<()> {
    flags::rows(flag).try_for_each(|setting| {
        (setting.set)(config, text).with_context(|| {
            format!("invalid value {text:?} for --{flag}: expected {}", (setting.allowed)())
        })
    })
}

fn action(config: &Config) -> RunMode {
    match &config.write_config_to {
        _ if config.version == VersionFlag::Print(true) => RunMode::Version,
        Some(path) => RunMode::WriteConfig(path.clone()),
        None if config.cleanup => RunMode::Cleanup,
        None if config.init_only => RunMode::InitOnly,
        None => RunMode::Run,
    }
}

fn overrides_file(flag: &str) -> bool {
    flags::rows(flag).all(|setting| setting.overrides_file)
}

fn from_file(text: &str, flags: &Flags, warnings: &mut Vec<String>) -> Result<Config> {
    let mut config = Config::default();
    let found = file::read(text, &mut config)?;
    let in_file = |field| found.settings.iter().any(|setting| setting.field == Some(field));
    for (flag, text) in flags.given() {
        if overrides_file(flag) && !text.trim().is_empty() {
            set_flag(&mut config, flag, text)?;
        }
    }
    if config.bind_address.is_ipv6() && !in_file("healthzBindAddress") {
        config.healthz = Listen::Ip(Ipv6Addr::UNSPECIFIED.into());
    }
    if config.bind_address.is_ipv6() && !in_file("metricsBindAddress") {
        config.metrics = Listen::Ip(Ipv6Addr::LOCALHOST.into());
    }

    let unknown = found.unknown_fields.iter();
    warnings.extend(unknown.map(|field| format!("the config file has an unknown field {field:?}")));
    for setting in found.settings {
        if let (Some(field), Some(reason)) = (setting.field, setting.why_ignored(&config))
            && setting.differs_from_default(&config)
            && !setting.flag.is_some_and(|flag| setting.overrides_file && flags.has(flag))
        {
            warnings.push(format!("{field} has no effect: {reason}"));
        }
    }
    Ok(config)
}

fn flag_warning(flag: &str, config: &Config) -> Option<String> {
    let names_a_port = |listen| matches!(listen, Listen::Socket(_));
    let reason = match flag {
        _ if config.config.is_some() && !overrides_file(flag) => {
            "the file of --config replaces it".into()
        }
        "healthz-port" if config.healthz_port.0 != 0 && names_a_port(config.healthz) => {
            "--healthz-bind-address names a port".into()
        }
        "metrics-port" if config.metrics_port.0 != 0 && names_a_port(config.metrics) => {
            "--metrics-bind-address names a port".into()
        }
        _ => {
            let reasons = flags::rows(flag).map(|setting| setting.why_ignored(config));
            reasons.collect::<Option<Vec<_>>>()?.join(", or ")
        }
    };
    Some(format!("--{flag} has no effect: {reason}"))
}

fn value_warnings(config: &Config) -> impl Iterator<Item = String> {
    let unknown = config.feature_gates.keys().filter(|gate| *gate != EXTERNAL_IPS_GATE).join(", ");
    let unknown = shorten(unknown);
    let gates = (!unknown.is_empty()).then(|| {
        format!("these feature gates have no effect, since shunt does not know them: {unknown}")
    });
    let version = matches!(config.version, VersionFlag::Pretend(_))
        .then(|| "--version has no effect with a version: shunt reports its own".into());
    let localhost = config.names_localhost().then(|| {
        let why = match config.mode {
            _ if config.serves_localhost() => "on ::1, which the kernel cannot translate",
            Mode::Ipvs => "on localhost in ipvs mode",
            _ => "on localhost while iptables.localhostNodePorts is false",
        };
        format!("nodePortAddresses names localhost, but NodePorts do not answer {why}")
    });
    gates.into_iter().chain(version).chain(localhost)
}

fn with_port(listen: Listen, port: i32) -> Listen {
    match (listen, u16::try_from(port)) {
        (_, Ok(0)) => Listen::Disabled,
        (Listen::Ip(ip), Ok(port)) => Listen::Socket((ip, port).into()),
        _ => listen,
    }
}
