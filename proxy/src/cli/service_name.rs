//! A Service's name, in the forms in which people know it.

use std::str::FromStr;

use anyhow::{Result, bail};
use smol_str::SmolStr;

use crate::state::ObjectKey;

/// `web`, `default/web`, or a DNS name from `web.default` to `web.default.svc.cluster.local.`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ServiceName {
    pub name: SmolStr,
    pub namespace: Option<SmolStr>,
}

impl FromStr for ServiceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<ServiceName, &'static str> {
        let text = text.trim().to_ascii_lowercase();
        let labels = Vec::from_iter(text.strip_suffix('.').unwrap_or(&text).split('.'));
        let (name, namespace) = match (text.split_once('/'), labels.as_slice()) {
            (Some((namespace, name)), _) => (name, Some(namespace)),
            (None, [name]) => (*name, None),
            (None, [name, namespace] | [name, namespace, "svc", ..]) => (*name, Some(*namespace)),
            _ => return Err("a Service's DNS name is NAME.NAMESPACE, or that and .svc.DOMAIN"),
        };
        if name.is_empty() || namespace == Some("") {
            return Err("give a Service as in web, default/web or web.default.svc");
        }
        Ok(ServiceName { name: name.into(), namespace: namespace.map(SmolStr::from) })
    }
}

impl ServiceName {
    /// `flag` is the value of `--namespace`. With neither, the namespace is `default`.
    pub(super) fn key(&self, flag: Option<&str>) -> Result<ObjectKey> {
        let flag = flag.map(|it| it.trim().to_ascii_lowercase());
        let namespace = match (self.namespace.as_deref(), flag.as_deref()) {
            // As kubectl writes it.
            (Some("svc" | "service" | "services"), Some(flag)) => flag,
            (Some(named), Some(flag)) if named != flag => {
                bail!("the name says namespace {named:?}, and --namespace says {flag:?}")
            }
            (named, flag) => named.or(flag).unwrap_or("default"),
        };
        Ok(ObjectKey { namespace: namespace.into(), name: self.name.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(text: &str, flag: Option<&str>) -> Option<String> {
        Some(text.parse::<ServiceName>().ok()?.key(flag).ok()?.to_string())
    }

    #[test]
    fn every_form_names_one_service() {
        for text in [
            "shop/web",
            " Shop/Web\r\n",
            "web.shop",
            "web.shop.",
            "web.shop.svc",
            "WEB.shop.SVC.cluster.local.",
            "web.shop.svc.example.org",
        ] {
            for flag in [None, Some(" Shop")] {
                assert_eq!(key(text, flag).as_deref(), Some("shop/web"), "{text}");
            }
            assert_eq!(key(text, Some("other")), None, "{text}");
        }
        assert_eq!(key("web", Some("shop")).as_deref(), Some("shop/web"));
        assert_eq!(key("svc/web", Some("shop")).as_deref(), Some("shop/web"));
        assert_eq!(key("web", None).as_deref(), Some("default/web"));
    }

    #[test]
    fn other_names_are_refused() {
        for text in
            ["", ".", "/web", "shop/", ".shop", "web..svc", "www.example.org", "10.96.0.256"]
        {
            assert_eq!(key(text, None), None, "{text}");
        }
    }
}
