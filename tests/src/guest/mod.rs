//! Runs a command under a Debian kernel in qemu, for what the machine's own kernel may lack:
//! IPVS, SCTP, or the absence of tcx.
//!
//! The guest sees the machine's files through a throwaway overlay, and has no network link unless
//! one is asked for.

mod image;
mod resident;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use image::Image;

/// Set in the guest, to its kernel's version.
const INSIDE: &str = "SHUNT_GUEST";

/// Emulation is always in software, since `/dev/kvm` may exist and hang under nesting. It is
/// slowest at translating code, so `norandmaps` keeps each program at the addresses for which it
/// was translated before.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 oops=panic norandmaps nokaslr \
    mitigations=off init_on_alloc=0 audit=0 apparmor=0 nowatchdog no_timer_check \
    cryptomgr.notests transparent_hugepage=never hardened_usercopy=off randomize_kstack_offset=off \
    rcupdate.rcu_expedited=1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum GuestKernel {
    /// Debian 12's own kernel. It has no tcx.
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl GuestKernel {
    pub const ALL: [GuestKernel; 2] = [GuestKernel::V6_1, GuestKernel::V6_12];

    pub fn version(self) -> &'static str {
        match self {
            GuestKernel::V6_1 => "6.1",
            GuestKernel::V6_12 => "6.12",
        }
    }

    /// Not the cloud flavour, which has no 9p.
    fn package(self) -> &'static str {
        match self {
            GuestKernel::V6_1 => "linux-image-amd64",
            GuestKernel::V6_12 => "linux-image-6.12-amd64",
        }
    }
}

/// Whether this process runs in a guest, where everything takes about ten times as long.
pub fn running_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

pub struct Guest {
    kernel: GuestKernel,
    image: Image,
    share: Option<PathBuf>,
    nic: &'static str,
    timeout: Duration,
}

impl Guest {
    /// Fetches qemu and the kernel into the tool cache, unless they are there.
    pub fn prepare(kernel: GuestKernel) -> Result<Guest> {
        let image = Image::prepare(&crate::tools::cache()?, kernel)?;
        Ok(Guest { kernel, image, share: None, nic: "none", timeout: Duration::from_secs(900) })
    }

    /// Lets the guest write to `folder`, at the same path, and see later changes to it.
    pub fn share(self, folder: &Path) -> Result<Guest> {
        let folder = fs::canonicalize(folder)
            .with_context(|| format!("cannot share {} with the guest", folder.display()))?;
        Ok(Guest { share: Some(folder), ..self })
    }

    /// Gives the guest a link on which 10.0.2.2 is the loopback address of the thread that runs
    /// it. Only in a sandbox, so that the link never leads to the machine's network.
    pub fn user_network(self) -> Result<Guest> {
        crate::sandbox::require()?;
        Ok(Guest { nic: "user,model=virtio-net-pci,ipv6=off", ..self })
    }

    pub fn timeout(self, timeout: Duration) -> Guest {
        Guest { timeout, ..self }
    }

    /// Boots, runs `command` as root and returns its exit code, passing its output on as it comes.
    /// It gets `PATH`, `HOME`, `CI`, `XDG_CACHE_HOME` and the variables that were set on it.
    pub fn run(&self, command: &Command) -> Result<i32> {
        self.run_into(command, &mut io::stdout(), &mut io::stderr())
    }

    /// Like [`run`](Guest::run). A guest that crashes or runs out of time is an error.
    pub fn run_into(
        &self,
        command: &Command,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<i32> {
        let folder = tempfile::Builder::new().prefix("shunt-guest-").tempdir()?;
        let job = folder.path();
        fs::write(job.join("script"), self.script(command)?)?;
        let mut output = File::create_new(job.join("stdout"))?;
        let mut errors = File::create_new(job.join("stderr"))?;
        let mut qemu = Qemu(self.qemu(job).spawn().context("cannot start qemu")?);

        let deadline = Instant::now() + self.timeout;
        let ending = loop {
            let ended = qemu.0.try_wait()?;
            io::copy(&mut output, stdout)?;
            io::copy(&mut errors, stderr)?;
            match ended {
                Some(status) => break format!("stopped (qemu's {status})"),
                None if Instant::now() > deadline => break format!("ran for {:?}", self.timeout),
                None => std::thread::sleep(Duration::from_millis(100)),
            }
        };
        match fs::read_to_string(job.join("status")).unwrap_or_default().trim().parse() {
            Ok(code) => Ok(code),
            Err(_) => {
                let console = fs::read(job.join("console")).unwrap_or_default();
                let console = String::from_utf8_lossy(&console).lines().tail(40).join("\n");
                bail!("the guest {ending} and gave no exit status. Its console:\n{console}")
            }
        }
    }

    /// What the guest's shell runs once the root is in place.
    fn script(&self, command: &Command) -> Result<String> {
        let inherited = ["PATH", "HOME", "CI", "XDG_CACHE_HOME"]
            .into_iter()
            .filter_map(|name| Some(assignment(name.as_ref(), &std::env::var_os(name)?)));
        let given = command.get_envs().filter_map(|(name, value)| Some(assignment(name, value?)));
        let variables = inherited.chain(given).join(" ");
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words = words.map(quoted).join(" ");
        let folder =
            std::env::current_dir()?.join(command.get_current_dir().unwrap_or(".".as_ref()));
        let share = self.share.as_ref().map_or(String::new(), |folder| {
            let options = "trans=virtio,version=9p2000.L,msize=512000";
            format!("$busybox mount -t 9p -o {options} share {}", quoted(folder))
        });
        // Changing a file's owner makes the overlay copy it into the guest's memory.
        let resident = resident::files(&self.image.tools.join("modprobe"))?;
        let resident = resident.iter().map(quoted).join(" ");
        Ok(format!(
            "set -e
            busybox={tools}/bin/busybox
            $busybox mkdir -p /lib/modules
            $busybox mount --bind {kernel}/lib/modules /lib/modules
            $busybox ln -sf {tools}/modprobe /sbin/modprobe
            $busybox chown -h 0 {resident}
            $busybox mkdir -p /dev/pts
            $busybox mount -t devpts devpts /dev/pts
            $busybox ip link set lo up
            /sbin/modprobe nf_conntrack
            {share}
            set +e
            (cd {folder} && export {INSIDE}={version} {variables} && exec {words}) \
                </dev/null >>/run/job/stdout 2>>/run/job/stderr
            echo $? >/run/job/status
            $busybox reboot -nf\n",
            tools = quoted(&self.image.tools),
            kernel = quoted(&self.image.kernel),
            folder = quoted(folder),
            version = self.kernel.version(),
        ))
    }

    fn qemu(&self, job: &Path) -> Command {
        let tools = &self.image.tools;
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL"]).arg(tools.join("usr/bin/qemu-system-x86_64"));
        qemu.env("LD_LIBRARY_PATH", self.image.library_path());
        qemu.env("QEMU_MODULE_DIR", tools.join("usr/lib/x86_64-linux-gnu/qemu"));
        qemu.arg("-L").arg(tools.join("usr/share/qemu"));
        qemu.arg("-L").arg(tools.join("usr/share/seabios"));
        qemu.args(["-accel", "tcg", "-cpu", "Westmere", "-smp", "1", "-m", "3G"]);
        qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-nic", self.nic]);
        qemu.arg("-serial").arg(format!("file:{}/console", job.display()));
        qemu.arg("-kernel").arg(self.image.kernel.join("vmlinuz"));
        qemu.arg("-initrd").arg(self.image.kernel.join("initrd"));
        qemu.args(["-append", KERNEL_ARGUMENTS]);
        qemu.arg("-virtfs").arg(export("host", "/".as_ref()) + ",readonly=on");
        qemu.arg("-virtfs").arg(export("job", job));
        if let Some(folder) = &self.share {
            qemu.arg("-virtfs").arg(export("share", folder));
        }
        qemu.stdin(Stdio::null());
        qemu
    }
}

struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn export(tag: &str, folder: &Path) -> String {
    let path = folder.to_string_lossy().replace(',', ",,");
    format!("local,path={path},mount_tag={tag},security_model=none,multidevs=remap")
}

fn assignment(name: &OsStr, value: &OsStr) -> String {
    format!("{}={}", quoted(name), quoted(value))
}

fn quoted(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}
