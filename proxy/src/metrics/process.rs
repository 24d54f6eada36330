//! What the process uses, under the names that every Prometheus client gives it.

use std::fs;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::resource::{Resource, getrlimit};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{SysconfVar, sysconf};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::gauge::Gauge;

use super::{FloatGauge, now, register};

struct Process {
    cpu: Counter<f64, AtomicU64>,
    resident: FloatGauge,
    mapped: FloatGauge,
    started: FloatGauge,
    open_files: Gauge,
    most_files: FloatGauge,
}

static PROCESS: LazyLock<Process> = LazyLock::new(|| {
    let build = Labelled::<_, Gauge>::default();
    build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
    register("shunt_build_info", "Always 1, with shunt's version as a label", build);
    let gauge = |name, help| register(name, help, FloatGauge::default());
    Process {
        cpu: register("process_cpu_seconds", "User and system CPU time", Counter::default()),
        resident: gauge("process_resident_memory_bytes", "Memory in use"),
        mapped: gauge("process_virtual_memory_bytes", "Address space in use"),
        started: gauge("process_start_time_seconds", "When the process started"),
        open_files: register("process_open_fds", "Open file descriptors", Gauge::default()),
        most_files: gauge("process_max_fds", "The limit on open file descriptors"),
    }
});

/// A figure that cannot be read keeps its last value.
pub(super) fn measure() {
    if let Ok(files) = fs::read_dir("/proc/self/fd") {
        PROCESS.open_files.set(files.count() as i64);
    }
    if let Ok((soft, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        PROCESS.most_files.set(soft as f64);
    }
    measure_stat();
}

/// The fields are numbered as in proc_pid_stat(5).
fn measure_stat() -> Option<()> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let after_name = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
    let field = |number: usize| after_name.get(number - 3)?.parse::<f64>().ok();
    let ticks = sysconf(SysconfVar::CLK_TCK).ok()?? as f64;
    let page = sysconf(SysconfVar::PAGE_SIZE).ok()?? as f64;
    let cpu = (field(14)? + field(15)?) / ticks;
    PROCESS.cpu.inner().store(cpu.to_bits(), Ordering::Relaxed);
    PROCESS.mapped.set(field(23)?);
    PROCESS.resident.set(field(24)? * page);
    if PROCESS.started.get() == 0.0 {
        let since_boot = std::time::Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
        PROCESS.started.set(now() - since_boot.as_secs_f64() + field(22)? / ticks);
    }
    Some(())
}
