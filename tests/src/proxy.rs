//! The proxy of one node: shunt, or the real kube-proxy to compare it with.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Mutex;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use itertools::Itertools;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Family, Host, eventually, guest, tools};

const CONNTRACK_LIMIT: &str = "--conntrack-max-per-core";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Mode {
    Iptables,
    IptablesLegacy,
    Nftables,
    Ebpf,
    Ipvs,
}

impl Mode {
    pub const ALL: [Mode; 5] =
        [Mode::Iptables, Mode::IptablesLegacy, Mode::Nftables, Mode::Ebpf, Mode::Ipvs];
    pub const WITHOUT_IPVS: [Mode; 4] =
        [Mode::Iptables, Mode::IptablesLegacy, Mode::Nftables, Mode::Ebpf];
    pub const IPTABLES: [Mode; 2] = [Mode::Iptables, Mode::IptablesLegacy];

    /// The value of `--proxy-mode`.
    pub fn flag(self) -> &'static str {
        match self {
            Mode::Iptables | Mode::IptablesLegacy => "iptables",
            Mode::Nftables => "nftables",
            Mode::Ebpf => "ebpf",
            Mode::Ipvs => "ipvs",
        }
    }

    /// The iptables command of a node in this mode, as in `ip6tables-legacy`.
    pub fn iptables(self, family: Family) -> String {
        format!("{}-{}", family.pick("iptables", "ip6tables"), self.iptables_variant())
    }

    fn iptables_variant(self) -> &'static str {
        if self == Mode::IptablesLegacy { "legacy" } else { "nft" }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Mode::IptablesLegacy { "iptables-legacy" } else { self.flag() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    /// `SHUNT_BIN`, or the `shunt` that was built beside this program.
    Shunt,
    KubeProxy,
    /// Another build of shunt.
    At(PathBuf),
}

impl Program {
    pub fn path(&self) -> Result<PathBuf> {
        match (self, env::var_os("SHUNT_BIN")) {
            (Program::KubeProxy, _) => tools::find("kube-proxy"),
            (Program::At(path), _) => Ok(path.clone()),
            (Program::Shunt, Some(path)) => Ok(std::path::absolute(path)?),
            (Program::Shunt, None) => env::current_exe()?
                .ancestors()
                .skip(1)
                .take(2)
                .map(|folder| folder.join("shunt"))
                .find(|path| path.is_file())
                .context("shunt is not built; run `cargo build --workspace --bins`"),
        }
    }
}

/// How to start a proxy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Launch {
    pub program: Program,
    pub mode: Mode,
    /// Each as `--name` or `--name=value`. One replaces the lab's own flag of that name, or with
    /// an empty value removes it.
    pub flags: Vec<String>,
}

impl Launch {
    pub fn new(program: Program, mode: Mode) -> Launch {
        Launch { program, mode, flags: Vec::new() }
    }

    pub fn program(&self, program: Program) -> Launch {
        Launch { program, ..self.clone() }
    }

    pub fn mode(&self, mode: Mode) -> Launch {
        Launch { mode, ..self.clone() }
    }

    /// Replaces the flags.
    pub fn flags(&self, flags: impl IntoIterator<Item: ToString>) -> Launch {
        Launch { flags: flags.into_iter().map(|flag| flag.to_string()).collect(), ..self.clone() }
    }
}

pub struct Proxy {
    node: Host,
    folder: PathBuf,
    pub(crate) lab_flags: Vec<String>,
    running: Mutex<Option<(Child, Mode)>>,
    /// Where the current scenario's part of the log begins.
    log_start: usize,
}

impl Proxy {
    pub(crate) fn new(node: &Host, lab_folder: &Path, lab_flags: &[String]) -> Result<Proxy> {
        let folder = lab_folder.join(node.name());
        fs::create_dir(&folder)?;
        let lab_flags = lab_flags.to_vec();
        Ok(Proxy { node: node.clone(), folder, lab_flags, running: Mutex::default(), log_start: 0 })
    }

    /// One with the same flags, for another node of the lab.
    pub(crate) fn for_node(&self, node: &Host) -> Result<Proxy> {
        Proxy::new(node, self.folder.parent().context("no lab folder")?, &self.lab_flags)
    }

    pub fn node(&self) -> &Host {
        &self.node
    }

    /// The program with no arguments, and with the mode's iptables variant first on its `PATH`.
    pub fn bare_command(&self, launch: &Launch) -> Result<Command> {
        let mut command = Command::new(launch.program.path()?);
        command.env_clear().env("PATH", self.search_path(launch.mode)?);
        Ok(command)
    }

    /// A `PATH` on which `iptables` is the variant of a node in `mode`.
    pub fn search_path(&self, mode: Mode) -> Result<String> {
        let variant = mode.iptables_variant();
        let links = self.folder.join(variant);
        if fs::create_dir(&links).is_ok() {
            let program = tools::find(&format!("xtables-{variant}-multi"))?;
            for name in ["iptables", "ip6tables"] {
                for suffix in ["", "-save", "-restore"] {
                    symlink(&program, links.join(format!("{name}{suffix}")))?;
                }
            }
        }
        Ok(format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", links.display()))
    }

    /// The whole command line that [`start`](Proxy::start) runs.
    pub fn command(&self, launch: &Launch) -> Result<Command> {
        let name = |flag: &str| flag.split('=').next().unwrap_or(flag).to_owned();
        let given = launch.flags.iter().map(|flag| name(flag)).collect_vec();
        ensure!(
            guest::running_inside() || !given.iter().any(|name| name == CONNTRACK_LIMIT),
            "{CONNTRACK_LIMIT} would change the machine's limit; use it in the guest only"
        );
        let mut usual = self.lab_flags.clone();
        usual.push(format!("--hostname-override={}", self.node.name()));
        usual.push(format!("--proxy-mode={}", launch.mode.flag()));
        usual.push(format!("{CONNTRACK_LIMIT}=0"));
        if launch.program == Program::KubeProxy {
            usual.extend([
                "--iptables-min-sync-period=0s".into(),
                "--ipvs-min-sync-period=0s".into(),
            ]);
        }
        let mut command = self.bare_command(launch)?;
        let is_removal =
            |flag: &&String| flag.ends_with('=') && usual.iter().any(|own| own.starts_with(*flag));
        command.args(usual.iter().filter(|flag| !given.contains(&name(flag))));
        command.args(launch.flags.iter().filter(|flag| !is_removal(flag)));
        Ok(command)
    }

    /// Returns at once; [`Lab::sync`](crate::Lab::sync) waits for the rules.
    pub fn start(&self, launch: &Launch) -> Result<()> {
        self.start_command(self.command(launch)?, launch.mode)
    }

    pub fn start_command(&self, mut command: Command, mode: Mode) -> Result<()> {
        let mut running = self.running.lock().unwrap();
        ensure!(running.is_none(), "the proxy of {} is running already", self.node.name());
        let log = File::options().create(true).append(true).open(self.folder.join("log"))?;
        command.stdout(log.try_clone()?).stderr(log);
        *running = Some((self.node.spawn(command)?, mode));
        Ok(())
    }

    /// The mode in which it was started, unless it has been stopped since.
    pub fn mode(&self) -> Option<Mode> {
        self.running.lock().unwrap().as_ref().map(|(_, mode)| *mode)
    }

    pub fn pid(&self) -> Result<Pid> {
        let running = self.running.lock().unwrap();
        let (child, _) = running.as_ref().context("the proxy is not running")?;
        Ok(Pid::from_raw(child.id().try_into()?))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.node.alter();
        self.check_alive()?;
        Ok(kill(self.pid()?, signal)?)
    }

    /// Sends SIGTERM and waits.
    pub fn stop(&self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.wait()
    }

    pub fn kill(&self) -> Result<ExitStatus> {
        self.signal(Signal::SIGKILL)?;
        self.wait()
    }

    /// Waits for it to exit.
    pub fn wait(&self) -> Result<ExitStatus> {
        self.node.alter();
        let status = eventually(|| self.exit_status()?.context("the proxy has not exited"))?;
        *self.running.lock().unwrap() = None;
        Ok(status)
    }

    /// Fails if it has exited without being told to.
    pub fn check_alive(&self) -> Result<()> {
        match self.exit_status()? {
            Some(status) => anyhow::bail!("the proxy of {} ended: {status}", self.node.name()),
            None => Ok(()),
        }
    }

    /// What it has printed during this scenario, over all its starts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.whole_log()[self.log_start..]).into_owned()
    }

    /// Waits for a line that holds all of `words`, and returns every such line.
    pub fn logged(&self, words: &[&str]) -> Result<Vec<String>> {
        eventually(|| {
            let log = self.log();
            let lines = log.lines().filter(|line| words.iter().all(|word| line.contains(word)));
            let lines = lines.map_into().collect_vec();
            ensure!(!lines.is_empty(), "no line of the log holds all of {words:?}");
            Ok(lines)
        })
    }

    pub(crate) fn forget_log(&mut self) {
        self.log_start = self.whole_log().len();
    }

    pub(crate) fn discard(&self) {
        if let Some((mut child, _)) = self.running.lock().unwrap().take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    fn whole_log(&self) -> Vec<u8> {
        fs::read(self.folder.join("log")).unwrap_or_default()
    }

    fn exit_status(&self) -> Result<Option<ExitStatus>> {
        match &mut *self.running.lock().unwrap() {
            Some((child, _)) => Ok(child.try_wait()?),
            None => Ok(None),
        }
    }
}
