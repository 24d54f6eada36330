//! The images of a real cluster. shunt's is the one that ships; the others are packed here, from
//! the machine's own programs, since the lab has no registry.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::iproduct;
use serde_json::json;
use xshell::{Shell, cmd};

use super::built;
use crate::{sandbox, tools};

pub const SHUNT: &str = concat!("localhost/shunt:", env!("CARGO_PKG_VERSION"));
/// The last release's binary.
pub const RELEASED: &str = "localhost/shunt:released";
pub const KUBE_PROXY: &str = "localhost/kube-proxy:lab";
/// `shunt-pod` and busybox. With no command it sleeps, so it is the pause image too.
pub const POD: &str = "localhost/pod:lab";

/// The archive of [`SHUNT`], if `cargo xtask image --for-tests` has built it.
pub fn shunt() -> Result<PathBuf> {
    built("image.tar").context("the image is missing; run `cargo xtask image --for-tests`")
}

/// The archives that every node loads. The new ones are written into `folder`.
pub(super) fn pack(folder: &Path) -> Result<Vec<PathBuf>> {
    let kube_proxy = proxy(&tools::find("kube-proxy")?, "kube-proxy")?;
    Ok(vec![shunt()?, pod()?.save(POD, folder)?, kube_proxy.save(KUBE_PROXY, folder)?])
}

pub(super) fn pack_release(folder: &Path) -> Result<PathBuf> {
    proxy(&tools::released_shunt()?, "shunt")?.save(RELEASED, folder)
}

fn pod() -> Result<Image> {
    let image = Image::new()?;
    image.add_program(&built("shunt-pod")?, "shunt-pod")?;
    let busybox = tools::node_packages()?.join("usr/bin/busybox");
    image.add_program(&busybox, "busybox")?;
    for applet in cmd!(image.sh, "{busybox} --list").read()?.lines().filter(|it| *it != "busybox") {
        image.link(applet, "busybox")?;
    }
    Ok(image)
}

fn proxy(program: &Path, name: &str) -> Result<Image> {
    let image = Image::new()?;
    image.add_program(program, name)?;
    for tool in ["nft", "xtables-nft-multi", "xtables-legacy-multi"] {
        image.add_program(&tools::find(tool)?, tool)?;
    }
    let variants = [("", "nft"), ("-nft", "nft"), ("-legacy", "legacy")];
    for (tool, (infix, variant), suffix) in
        iproduct!(["iptables", "ip6tables"], variants, ["", "-save", "-restore"])
    {
        image.link(&format!("{tool}{infix}{suffix}"), &format!("xtables-{variant}-multi"))?;
    }
    let extensions = format!("/usr/lib/{}-linux-gnu/xtables", std::env::consts::ARCH);
    cmd!(image.sh, "cp --parents --recursive {extensions} root").quiet().run()?;
    // The one extension in use that needs a library of its own.
    image.add_libraries(&Path::new(&extensions).join("libxt_statistic.so"))?;
    Ok(image)
}

/// The files of one layer, under `root` in a folder of their own.
struct Image {
    sh: Shell,
    folder: tempfile::TempDir,
}

impl Image {
    const BIN: &str = "root/usr/local/bin";

    fn new() -> Result<Image> {
        let image = Image { sh: Shell::new()?, folder: sandbox::scratch()? };
        image.sh.change_dir(image.folder.path());
        image.sh.create_dir(Image::BIN)?;
        Ok(image)
    }

    fn add_program(&self, program: &Path, name: &str) -> Result<()> {
        self.sh.copy_file(program, Path::new(Image::BIN).join(name))?;
        self.add_libraries(program)
    }

    fn add_libraries(&self, program: &Path) -> Result<()> {
        // ldd fails on a static program.
        let listing = cmd!(self.sh, "ldd {program}").ignore_status().ignore_stderr().read()?;
        for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
            cmd!(self.sh, "cp --parents --dereference {library} root").quiet().run()?;
        }
        Ok(())
    }

    fn link(&self, name: &str, program: &str) -> Result<()> {
        Ok(symlink(program, self.folder.path().join(Image::BIN).join(name))?)
    }

    /// Writes an archive as `docker save` does.
    fn save(&self, name: &str, folder: &Path) -> Result<PathBuf> {
        let sh = &self.sh;
        cmd!(sh, "tar --create --file=layer.tar --directory=root .").quiet().run()?;
        let sum = cmd!(sh, "openssl dgst -sha256 -r layer.tar").read()?;
        let digest = sum.split(' ').next().context("no digest")?;
        let config = json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "config": { "Env": ["PATH=/usr/local/bin"], "Cmd": ["sleep", "inf"] },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{digest}")] },
        });
        sh.write_file("config.json", config.to_string())?;
        let entry = json!({ "Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"] });
        sh.write_file("manifest.json", json!([entry]).to_string())?;
        let archive = folder.join(format!("{digest}.tar"));
        cmd!(sh, "tar --create --file={archive} manifest.json config.json layer.tar")
            .quiet()
            .run()?;
        Ok(archive)
    }
}
