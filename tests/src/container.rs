//! Does a kubelet's job for one DaemonSet or Job: its command, environment and volumes, in shunt's image.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{EnvVar, PodSpec};
use serde_json::{Value, json};

use crate::{Lab, Program};

/// A folder that is updated like a ConfigMap or token volume: atomically, by swapping a symlink.
pub struct Volume(PathBuf);

impl Volume {
    pub fn new(lab: &Lab, name: &str, files: &Value) -> Result<Volume> {
        let volume = Volume(lab.folder().join(name));
        fs::create_dir(&volume.0)?;
        volume.publish(files)?;
        for name in files.as_object().context("no files")?.keys() {
            symlink(Path::new("..data").join(name), volume.path(name))?;
        }
        Ok(volume)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// `files` maps each name to its text.
    pub fn publish(&self, files: &Value) -> Result<()> {
        let version = format!("..{}", fastrand::u64(..));
        fs::create_dir(self.path(&version))?;
        for (name, text) in files.as_object().context("no files")? {
            fs::write(self.path(&version).join(name), text.as_str().context("not text")?)?;
        }
        let old = fs::read_link(self.path("..data"));
        symlink(version, self.path("..next"))?;
        fs::rename(self.path("..next"), self.path("..data"))?;
        Ok(old.map_or(Ok(()), |old| fs::remove_dir_all(self.0.join(old)))?)
    }
}

/// The pod of a DaemonSet on `node_a`, as the lab's proxy.
pub struct Pod {
    account: Volume,
    certificate: String,
}

impl Pod {
    /// The image's files, if `cargo xtask image --for-tests` has unpacked them.
    pub fn image() -> Option<PathBuf> {
        Some(Program::Shunt.path().ok()?.with_file_name("image")).filter(|root| root.is_dir())
    }

    /// `config` holds the files of every volume that is not a host path, and any ConfigMap keys.
    pub fn start(lab: &Lab, daemon_set: &Value, config: &Value, token: &str) -> Result<Pod> {
        let (pod, command) = Pod::prepare(lab, daemon_set, config, token)?;
        lab.proxy.start_command(command, lab.mode())?;
        Ok(pod)
    }

    /// Runs the pod to its end, beside the lab's proxy.
    pub fn run(lab: &Lab, job: &Value, config: &Value, token: &str) -> Result<Output> {
        lab.node_a.output(Pod::prepare(lab, job, config, token)?.1)
    }

    /// Of a pod with an init container, only that one runs.
    fn prepare(lab: &Lab, owner: &Value, config: &Value, token: &str) -> Result<(Pod, Command)> {
        let image =
            Pod::image().context("the image is missing; run `cargo xtask image --for-tests`")?;
        let spec: PodSpec = serde_json::from_value(owner["spec"]["template"]["spec"].clone())?;
        let container = spec
            .init_containers
            .iter()
            .flatten()
            .chain(&spec.containers)
            .next()
            .context("no container")?;
        let certificate = fs::read_to_string(lab.api()?.certificate())?;
        let folder = format!("pod-{}", fastrand::u64(..));
        fs::create_dir(lab.folder().join(&folder))?;
        let pod = Pod {
            account: Volume::new(lab, &format!("{folder}/account"), &account(&certificate, token))?,
            certificate,
        };
        Volume::new(lab, &format!("{folder}/config"), config)?;

        // Unlike /proc, /sys comes without what is mounted below it: no bpffs and no cgroup.
        let mut script = String::from(
            "mkdir upper work root
            mount -t overlay -o lowerdir=$IMAGE,upperdir=upper,workdir=work overlay root
            mount --rbind /proc root/proc; mount --rbind /dev root/dev; mount --bind /sys root/sys
            bind() {
                mkdir -p root${2%/*}; [ -f $1 ] && touch root$2 || mkdir -p root$2
                mount --bind -o $3 $1 root$2
            }
            bind account /run/secrets/kubernetes.io/serviceaccount ro\n",
        );
        for mount in container.volume_mounts.iter().flatten() {
            let mut volumes = spec.volumes.iter().flatten();
            let volume = volumes.find(|volume| volume.name == mount.name).context("no volume")?;
            let source = volume.host_path.as_ref().map_or("config", |host| &host.path);
            match volume.host_path.as_ref().and_then(|host| host.type_.as_deref()) {
                Some("FileOrCreate") => writeln!(script, "touch {source}")?,
                // Only /run is the node's own.
                Some("DirectoryOrCreate") if source.starts_with("/run/") => {
                    writeln!(script, "mkdir -p {source}")?;
                }
                // A kernel without modules has no /lib/modules.
                _ if volume.host_path.is_some() && !Path::new(source).exists() => continue,
                _ => {}
            }
            let access = if mount.read_only == Some(true) { "ro" } else { "rw" };
            writeln!(script, "bind {source} {} {access}", mount.mount_path)?;
        }
        let user = container.security_context.as_ref().and_then(|it| it.run_as_user).unwrap_or(0);
        write!(script, "exec chroot --userspec={user}:0 --groups= root \"$@\"")?;

        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script, "kubelet"]);
        command.current_dir(lab.folder().join(folder));
        command.env_clear().env("IMAGE", image).env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin");
        let mut words = container.command.clone().context("no command")?;
        words.extend(container.args.iter().flatten().cloned());
        for variable in container.env.iter().flatten() {
            let value =
                value_of(variable, lab.node_a.name(), config).context("unknown variable")?;
            command.env(&variable.name, value);
            let reference = format!("$({})", variable.name);
            words.iter_mut().for_each(|word| *word = word.replace(&reference, value));
        }
        command.args(words);
        Ok((pod, command))
    }

    pub fn rotate_token(&self, token: &str) -> Result<()> {
        self.account.publish(&account(&self.certificate, token))
    }
}

fn account(certificate: &str, token: &str) -> Value {
    json!({ "ca.crt": certificate, "namespace": "kube-system", "token": token })
}

fn value_of<'a>(variable: &'a EnvVar, node_name: &'a str, config: &'a Value) -> Option<&'a str> {
    let Some(source) = &variable.value_from else { return variable.value.as_deref() };
    match (&source.field_ref, &source.config_map_key_ref) {
        (Some(field), _) if field.field_path == "spec.nodeName" => Some(node_name),
        (_, Some(entry)) => config[&entry.key].as_str(),
        _ => None,
    }
}
