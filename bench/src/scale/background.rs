//! What runs on other threads for as long as a measurement lasts.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const STALL_SAMPLING: Duration = Duration::from_millis(10);

/// Runs `job` once a period during `work`. Also returns how often a second it did run.
pub fn repeating<T>(
    period: Duration,
    mut job: impl FnMut(usize) -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, f64)> {
    let (running, ended) = mpsc::channel::<()>();
    let repeat = move || {
        let (began, mut turns) = (Instant::now(), 0);
        loop {
            job(turns)?;
            turns += 1;
            let pause = (period * turns as u32).saturating_sub(began.elapsed());
            if ended.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return anyhow::Ok(turns as f64 / began.elapsed().as_secs_f64());
            }
        }
    };
    thread::scope(|scope| {
        let repeater = scope.spawn(repeat);
        let outcome = work();
        drop(running);
        let rate = repeater.join().map_err(|_| anyhow!("a background thread panicked"))??;
        Ok((outcome?, rate))
    })
}

/// Also returns the most seconds for which some core ran no waiting thread during `work`.
pub fn longest_stall<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    thread::scope(|scope| {
        let watch = |core| {
            let (running, ended) = mpsc::channel();
            (running, scope.spawn(move || watch_core(core, &ended)))
        };
        let (running, watchers): (Vec<_>, Vec<_>) = cores.map(watch).unzip();
        let outcome = work();
        drop(running);
        let mut longest = Duration::ZERO;
        for watcher in watchers {
            longest = longest.max(watcher.join().map_err(|_| anyhow!("a watcher panicked"))??);
        }
        Ok((outcome?, longest.as_secs_f64()))
    })
}

/// How late a thread on `core` woke at worst.
fn watch_core(core: usize, ended: &mpsc::Receiver<()>) -> Result<Duration> {
    let mut only = CpuSet::new();
    only.set(core)?;
    let (mut longest, mut last) = (Duration::ZERO, Instant::now());
    sched_setaffinity(Pid::from_raw(0), &only)?;
    loop {
        let has_ended = ended.recv_timeout(STALL_SAMPLING) != Err(RecvTimeoutError::Timeout);
        let now = Instant::now();
        let gap = now - std::mem::replace(&mut last, now);
        longest = longest.max(gap.saturating_sub(STALL_SAMPLING));
        if has_ended {
            return Ok(longest);
        }
    }
}
