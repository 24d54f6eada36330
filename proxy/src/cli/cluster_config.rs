//! The settings with which a command plans for a cluster that it reads from afar.

use std::fmt;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::config::{self, Flags, Settings};
use crate::source::Source;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ConfigOrigin {
    ReadFrom(String),
    /// With the reason.
    Unread(String),
}

impl fmt::Display for ConfigOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ConfigOrigin::ReadFrom(origin) => write!(f, "The proxy's config is that of {origin}."),
            ConfigOrigin::Unread(why) => write!(
                f,
                "The proxy's config is UNKNOWN, so this answer assumes the defaults and your flags: {why}."
            ),
        }
    }
}

/// The config of the cluster's proxy, with `flags` laid over it. `None` unless the flags name a
/// cluster and no config file.
pub(super) async fn settings(flags: &Flags) -> Result<Option<(Settings, ConfigOrigin)>> {
    if !super::names_a_source(flags) || flags.has("config") {
        return Ok(None);
    }
    let own = config::load(flags)?.settings;
    let Some(api) = Source::open(&own.source, &own.node_name).await?.api() else { return Ok(None) };
    let theirs = api.proxy_config().await.and_then(|found| {
        let settings = config::load_under_flags(&found.text, flags);
        Ok((settings.with_context(|| found.origin.clone())?, found.origin))
    });
    Ok(Some(match theirs {
        Ok((theirs, origin)) => {
            let settings = Settings { source: own.source, node_name: own.node_name, ..theirs };
            (settings, ConfigOrigin::ReadFrom(origin))
        }
        Err(error) => {
            let why = format!("{error:#}").replace(char::is_control, " ");
            (own, ConfigOrigin::Unread(why))
        }
    }))
}
