//! How many threads a context computes with, and on which CPUs.

use std::time::Duration;

use super::backend::count_progress;
use super::shim;
use crate::shared::cores;

/// One for each performance core that this process may use. ggml's threads wait for the slowest.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    // SAFETY: this only returns a value.
    let physical = || unsafe { shim::lw_physical_cores() } as usize;
    cores::performance_cores().map_or_else(physical, |cores| cores.count).clamp(1, allowed)
}

pub(super) fn up_to(wanted: i32) -> shim::lw_threads {
    shim::lw_threads {
        wanted,
        usable: Some(usable),
        choose_cpus: Some(choose_cpus),
        count_progress: Some(count_progress),
    }
}

extern "C" fn usable(wanted: i32, rested_us: i64) -> i32 {
    cores::usable_threads(wanted as usize, Duration::from_micros(rested_us as u64)) as i32
}

/// With none chosen, the system places the threads.
unsafe extern "C" fn choose_cpus(threads: i32, are_chosen: *mut bool, count: usize) {
    // SAFETY: the shim passes `count` flags.
    let are_chosen = unsafe { std::slice::from_raw_parts_mut(are_chosen, count) };
    if cores::performance_cores().is_some_and(|cores| cores.cpus != cores::allowed_cpus()) {
        let cpus = cores::cpus_for(threads as usize);
        are_chosen
            .iter_mut()
            .enumerate()
            .for_each(|(cpu, is_chosen)| *is_chosen = cpus.contains(&cpu));
    }
}
