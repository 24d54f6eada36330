//! The cluster and the user of a kubeconfig, or of the pod's service account. kube's own loader is
//! not used: it reads files of any size, insists on a `server`, and fails on Go's `NO_PROXY`.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use data_encoding::{BASE64, BASE64_MIME};
use http::{HeaderValue, Uri};
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use secrecy::ExposeSecret;
use serde::Serialize;

use super::{is_http, parse_url};
use crate::config::SourceSettings;
use crate::input::{files, limits};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Holds the contents of the files that it names, so it changes when one of them does.
#[derive(Default, Serialize)]
pub(super) struct Profile {
    cluster: Cluster,
    user: AuthInfo,
}

impl PartialEq for Profile {
    fn eq(&self, other: &Profile) -> bool {
        serde_json::to_value(self).ok() == serde_json::to_value(other).ok()
    }
}

impl Profile {
    pub(super) fn read(settings: &SourceSettings) -> Result<Profile> {
        let mut profile = match (&settings.kubeconfig, &settings.master) {
            (Some(path), _) => {
                let text = files::read_text(path, limits::KUBECONFIG_BYTES)?;
                let folder = path.parent().unwrap_or(Path::new(""));
                let profile = Profile::from_kubeconfig(&text).and_then(|it| it.with_files(folder));
                profile.with_context(|| format!("cannot use the kubeconfig {}", path.display()))?
            }
            (None, Some(_)) => Profile::default(),
            (None, None) => Profile::in_cluster()
                .context("not in a cluster, and given neither --kubeconfig nor --manifests")?
                .with_files(Path::new(SERVICE_ACCOUNT))?,
        };
        profile.cluster.server = settings.master.clone().or(profile.cluster.server);
        Ok(profile)
    }

    /// As in client-go, the context, its cluster and its user may each be missing.
    fn from_kubeconfig(text: &str) -> Result<Profile> {
        ensure!(!text.trim().is_empty(), "it is empty");
        // A parser's message quotes the file, which holds the credentials.
        let file = Kubeconfig::from_yaml(text)
            .map_err(|_| anyhow!("it is not a kubeconfig in YAML or JSON"))?;
        let current = file.current_context.unwrap_or_default();
        let context = match file.contexts.into_iter().find(|it| it.name == current) {
            Some(found) => found.context.unwrap_or_default(),
            None if current.is_empty() => kube::config::Context::default(),
            None => bail!("its current-context is not among its contexts"),
        };
        let cluster = file.clusters.into_iter().find(|it| it.name == context.cluster);
        let user = file.auth_infos.into_iter().find(|it| Some(&it.name) == context.user.as_ref());
        Ok(Profile {
            cluster: cluster.and_then(|it| it.cluster).unwrap_or_default(),
            user: user.and_then(|it| it.auth_info).unwrap_or_default(),
        })
    }

    fn in_cluster() -> Option<Profile> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let mut profile = Profile::default();
        let port = variable("KUBERNETES_SERVICE_PORT")?;
        profile.cluster.server = Some(format!("https://{host}:{port}"));
        profile.cluster.certificate_authority = Some("ca.crt".into());
        profile.user.token_file = Some("token".into());
        Some(profile)
    }

    /// Replaces each path by its file's contents. A relative path starts at `folder`.
    fn with_files(mut self, folder: &Path) -> Result<Profile> {
        let read = |path: Option<String>| {
            let path = path.filter(|it| !it.is_empty()).map(|it| folder.join(it));
            let text = path.map(|path| {
                let text = files::read_text(&path, limits::CREDENTIAL_BYTES)?;
                ensure!(!text.trim().is_empty(), "{} is empty", path.display());
                Ok(text)
            });
            text.transpose()
        };
        let data_or_file = |data: Option<&str>, path| match data.filter(|it| !it.is_empty()) {
            Some(data) => anyhow::Ok(Some(data.to_owned())),
            None => Ok(read(path)?.map(|text| BASE64.encode(text.as_bytes()))),
        };
        let Profile { cluster, user } = &mut self;
        cluster.certificate_authority_data = data_or_file(
            cluster.certificate_authority_data.as_deref(),
            cluster.certificate_authority.take(),
        )?;
        user.client_certificate_data =
            data_or_file(user.client_certificate_data.as_deref(), user.client_certificate.take())?;
        let key = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        user.client_key_data = data_or_file(key, user.client_key.take())?.map(Into::into);

        // A token file wins over a token, as in client-go.
        let from_file = read(user.token_file.take())?;
        let token = from_file.as_deref().or(user.token.as_ref().map(ExposeSecret::expose_secret));
        let token = token.unwrap_or_default().trim();
        // kube panics on such a token.
        ensure!(HeaderValue::from_str(token).is_ok(), "the token is not one line of text");
        user.token = (!token.is_empty()).then(|| token.into());

        // A credential plugin without a slash in its name is looked up on the PATH.
        let plugin = user.exec.as_mut().and_then(|plugin| plugin.command.as_mut());
        if let Some(command) = plugin.filter(|command| command.contains('/')) {
            *command = folder.join(&*command).to_string_lossy().into_owned();
        }
        Ok(self)
    }

    pub(super) fn server(&self) -> Result<Uri> {
        let Profile { cluster, user } = self;
        let text = cluster.server.as_deref().filter(|it| !it.trim().is_empty());
        let text = text.context("the kubeconfig names no server, and --master is not given")?;
        let uses_tls = cluster.certificate_authority_data.is_some()
            || cluster.insecure_skip_tls_verify == Some(true)
            || user.client_certificate_data.is_some();
        let url = parse_url(text, if uses_tls { "https" } else { "http" }).filter(is_http);
        url.context("--master, or else the kubeconfig's server, is not an http or https URL")
    }

    pub(super) fn proxy_url(&self) -> Option<&str> {
        self.cluster.proxy_url.as_deref().filter(|url| !url.trim().is_empty())
    }

    pub(super) fn client_config(&self) -> Result<kube::Config> {
        let Profile { cluster, user } = self;
        let mut config = kube::Config::new(self.server()?);
        let authority = cluster.certificate_authority_data.as_deref().map(certificates);
        config.root_cert = authority
            .map(|it| it.context("the certificate authority holds no certificate in PEM"))
            .transpose()?;
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
        config.tls_server_name = cluster.tls_server_name.clone().filter(|name| !name.is_empty());
        config.disable_compression = cluster.disable_compression.unwrap_or(false);
        config.auth_info = user.clone();
        if let Some(plugin) = config.auth_info.exec.as_mut().filter(|it| it.provide_cluster_info) {
            plugin.cluster = Some(cluster.try_into()?);
        }
        Ok(config)
    }
}

/// Each in DER. `None` unless there is at least one.
fn certificates(base64: &str) -> Option<Vec<Vec<u8>>> {
    let blocks = pem::parse_many(BASE64_MIME.decode(base64.trim().as_bytes()).ok()?).ok()?;
    let certificates = blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE");
    Some(Vec::from_iter(certificates.map(pem::Pem::into_contents))).filter(|all| !all.is_empty())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const KUBECONFIG: &str = "\
current-context: here
contexts:
- {name: there, context: {cluster: other, user: other}}
- {name: here, context: {cluster: ours, user: us}}
clusters:
- {name: other, cluster: {server: 'https://other'}}
- name: ours
  cluster:
    server: https://ours:6443
    certificate-authority: ca.crt
users:
- {name: other, user: {token: other}}
- {name: us, user: {token: stale, tokenFile: token}}
";
    const AUTHORITY: &str = "-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----\n";

    /// Reads a good kubeconfig and its files, one of which is replaced.
    fn read(name: &str, bytes: impl AsRef<[u8]>, master: Option<&str>) -> Result<Profile> {
        let folder = tempfile::tempdir()?;
        for (name, text) in [("config", KUBECONFIG), ("ca.crt", AUTHORITY), ("token", "fresh")] {
            fs::write(folder.path().join(name), text)?;
        }
        fs::write(folder.path().join(name), bytes)?;
        Profile::read(&SourceSettings {
            kubeconfig: Some(folder.path().join("config")),
            master: master.map(Into::into),
            manifests: None,
            json_only: false,
        })
    }

    fn essentials(profile: Result<Profile>) -> Result<(String, Vec<Vec<u8>>, String)> {
        let config = profile?.client_config()?;
        let token = config.auth_info.token.context("no token")?.expose_secret().to_owned();
        Ok((config.cluster_url.to_string(), config.root_cert.unwrap_or_default(), token))
    }

    #[test]
    fn files_as_people_save_them_read_as_clean_ones() {
        let utf16 = format!("\u{feff}{KUBECONFIG}");
        let inline = format!("authority-data: {}", BASE64.encode(AUTHORITY.as_bytes()));
        let variants: [(&str, Vec<u8>); 7] = [
            ("config", KUBECONFIG.into()),
            ("config", format!("\u{feff}{}", KUBECONFIG.replace('\n', "\r\n")).into()),
            ("config", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect()),
            ("config", KUBECONFIG.replace("https://ours", "ours").into()),
            ("config", KUBECONFIG.replace("authority: ca.crt", &inline).into()),
            ("ca.crt", format!("# ours\r\n{}", AUTHORITY.replace('\n', "\r\n")).into()),
            ("token", "fresh\r\n".into()),
        ];
        for (name, bytes) in variants {
            let wanted = ("https://ours:6443/".into(), vec![vec![1, 2, 3]], "fresh".into());
            let found = essentials(read(name, &bytes, None)).unwrap();
            assert_eq!(found, wanted, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn master_replaces_the_server_or_stands_in_for_it() {
        for server in ["server: https://ours:6443", "server: ''", "server: null", ""] {
            let text = KUBECONFIG.replace("server: https://ours:6443", server);
            let (url, authority, _) = essentials(read("config", text, Some("lb:443"))).unwrap();
            assert_eq!((url.as_str(), authority.len()), ("https://lb:443/", 1));
        }
        let bare = read("config", "kind: Config", Some("lb:80")).unwrap();
        assert_eq!(bare.server().unwrap(), "http://lb:80");
    }

    #[test]
    fn a_profile_changes_with_each_of_its_files() {
        let first = read("token", "fresh", None).unwrap();
        assert!(first == read("unrelated", "text", None).unwrap());
        assert!(first != read("token", "rotated", None).unwrap());
        assert!(first != read("ca.crt", AUTHORITY.repeat(2), None).unwrap());
    }

    #[test]
    fn what_cannot_be_used_is_refused_in_a_few_words() {
        let past = |limit| "#".repeat(limit + 1);
        for (name, text, words) in [
            ("config", past(limits::KUBECONFIG_BYTES), "config: it is over the limit of 4 MiB"),
            ("ca.crt", past(limits::CREDENTIAL_BYTES), "ca.crt: it is over the limit of 1 MiB"),
            ("token", past(limits::CREDENTIAL_BYTES), "token: it is over the limit of 1 MiB"),
            ("config", "\n".into(), "config: it is empty"),
            ("token", "\n".into(), "token is empty"),
            ("token", "two\nlines".into(), "the token is not one line of text"),
            ("ca.crt", AUTHORITY[..40].into(), "holds no certificate"),
            ("config", KUBECONFIG.replace("server: https://ours:6443", ""), "names no server"),
            ("config", KUBECONFIG.replace("https://ours", "ftp://ours"), "not an http or https"),
            ("config", KUBECONFIG.replace("context: here", "context: gone"), "current-context"),
        ] {
            let error = format!("{:#}", essentials(read(name, text, None)).unwrap_err());
            assert!(error.contains(words) && error.len() < 200, "{error}");
        }
    }
}
