//! How many cores other programs leave us: those that we have had, and those that nobody has.

use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tracing::info;

/// Linux counts idle time in hundredths of a second, so a shorter one says too little.
const WINDOW: Duration = Duration::from_millis(100);
const TICKS_PER_SECOND: f64 = 100.0;
/// A core counts as ours while others take no more than this share of it.
const TOLERANCE: f64 = 0.35;

/// In seconds of a CPU, from any start.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    ours: f64,
    idle: f64,
}

struct Watch {
    cpus: &'static [usize],
    start: Option<Reading>,
    free_cores: usize,
}

/// To be asked often while computing. `rested` is the time since the last computing ended.
pub fn usable_threads(wanted: usize, rested: Duration) -> usize {
    static WATCH: Mutex<Watch> =
        Mutex::new(Watch { cpus: &[], start: None, free_cores: usize::MAX });
    static SAID: Once = Once::new();
    let mut watch = WATCH.lock().unwrap_or_else(PoisonError::into_inner);
    let cpus = super::cpus_for(wanted);
    match watch.start {
        // What ran during a rest, such as an agent's build, has most likely ended.
        _ if rested > WINDOW || cpus != watch.cpus => {
            *watch = Watch { cpus, start: Reading::now(cpus), free_cores: usize::MAX };
        }
        Some(start) if start.at.elapsed() >= WINDOW => {
            watch.start = Reading::now(cpus);
            watch.free_cores = watch.start.map_or(usize::MAX, |end| free_cores(start, end));
        }
        _ => {}
    }
    let usable = watch.free_cores.clamp(1, wanted);
    if usable < wanted {
        SAID.call_once(|| {
            info!("there are free cores for {usable} of {wanted} threads; their number follows the machine's load")
        });
    }
    usable
}

fn free_cores(start: Reading, end: Reading) -> usize {
    let seconds = (end.ours - start.ours) + (end.idle - start.idle);
    (seconds / (end.at - start.at).as_secs_f64() + TOLERANCE) as usize
}

impl Reading {
    fn now(cpus: &[usize]) -> Option<Self> {
        let idle = idle_seconds(&std::fs::read_to_string("/proc/stat").ok()?, cpus)?;
        let ours = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).ok()?;
        Some(Self { at: Instant::now(), ours: ours.as_secs_f64(), idle })
    }
}

/// Time that a hypervisor has taken counts too, since fewer threads would not win it back. A
/// sandbox that keeps no account gives `None`.
fn idle_seconds(stat: &str, cpus: &[usize]) -> Option<f64> {
    let of_cpu = |line: &str| {
        let numbers = line.strip_prefix("cpu")?.split(' ').map(|number| number.parse().ok());
        let [cpu, _, _, _, idle, waiting, _, _, stolen] =
            *numbers.collect::<Option<Vec<u64>>>()?.first_chunk()?;
        cpus.contains(&(cpu as usize)).then_some(idle + waiting + stolen)
    };
    let ticks: u64 = stat.lines().filter_map(of_cpu).sum();
    (ticks > 0).then_some(ticks as f64 / TICKS_PER_SECOND)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_that_is_shared_is_given_up_and_one_that_falls_idle_is_taken_back() {
        let start = Reading { at: Instant::now(), ours: 5.0, idle: 7.0 };
        let at = start.at + Duration::from_secs(1);
        let free = |ours: f64, idle: f64| {
            free_cores(start, Reading { at, ours: 5.0 + ours, idle: 7.0 + idle })
        };
        assert_eq!([free(1.9, 0.0), free(1.5, 0.0), free(1.0, 0.0), free(1.0, 0.9)], [2, 1, 1, 2]);
    }

    #[test]
    fn only_our_cpus_count() {
        let stat = "cpu  9 9 9 900 9 9 9 9 0 0\ncpu0 1 1 1 300 1 1 1 1 0 0\ncpu1 1 1 1 100 20 1 1 5 0 0\nintr 5";
        assert_eq!(idle_seconds(stat, &[1]), Some(1.25));
        assert_eq!(idle_seconds("cpu0 0 0 0 0 0 0 0 0 0 0", &[0]), None);
    }
}
