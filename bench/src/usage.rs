//! What a proxy uses of the machine, as the kernel counts it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use procfs::process::{Process, Status, all_processes};
use procfs::{Current, CurrentSI, KernelStats, Meminfo};

const KIB: u64 = 1024;

/// Seconds of CPU, in user space and in the kernel.
#[derive(Clone, Copy)]
pub struct Cpu {
    pub own: f64,
    /// Of the children that have ended.
    pub children: f64,
}

impl Cpu {
    pub fn of(pid: Pid) -> Result<Cpu> {
        let stat = Process::new(pid.as_raw())?.stat()?;
        Ok(Cpu {
            own: Duration::from(clock_gettime(clock_getcpuclockid(pid)?)?).as_secs_f64(),
            children: (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64,
        })
    }

    pub fn since(self, earlier: Cpu) -> Cpu {
        Cpu { own: self.own - earlier.own, children: self.children - earlier.children }
    }

    pub fn total(self) -> f64 {
        self.own + self.children
    }
}

/// The most memory that the process has had resident, in bytes.
pub fn peak_memory(pid: Pid) -> Result<u64> {
    Ok(Process::new(pid.as_raw())?.status()?.vmhwm.unwrap_or(0) * KIB)
}

pub fn children(pid: Pid) -> Result<Vec<Status>> {
    let statuses = all_processes()?.flatten().filter_map(|process| process.status().ok());
    Ok(statuses.filter(|status| status.ppid == pid.as_raw()).collect())
}

/// The peaks of the children that run now, added up. `None` when there are none.
pub fn children_memory(pid: Pid) -> Result<Option<u64>> {
    let parent = Process::new(pid.as_raw())?.status()?;
    // Until it runs its own program, a child shows its parent's memory.
    let peaks = children(pid)?.into_iter().map(|child| match child.vmsize == parent.vmsize {
        true => 0,
        false => child.vmhwm.unwrap_or(0) * KIB,
    });
    Ok(peaks.reduce(|sum, peak| sum + peak))
}

/// The machine's memory that rules, sets and maps are made of, in bytes.
pub fn kernel_memory() -> Result<u64> {
    let memory = Meminfo::current()?;
    Ok(memory.s_unreclaim.unwrap_or(0) + memory.vmalloc_used + memory.per_cpu.unwrap_or(0))
}

/// Waits a while for the machine to finish what came before, such as freeing a ruleset.
pub fn let_machine_rest(limit: Duration) -> Result<()> {
    let busy_ticks = || {
        let cpu = KernelStats::current()?.total;
        anyhow::Ok(cpu.user + cpu.nice + cpu.system + cpu.softirq.unwrap_or(0))
    };
    let (start, mut before) = (Instant::now(), busy_ticks()?);
    while start.elapsed() < limit {
        sleep(Duration::from_millis(100));
        let now = busy_ticks()?;
        if now - std::mem::replace(&mut before, now) <= 2 {
            break;
        }
    }
    Ok(())
}
