//! Which of the CPU's cores to compute on. It learns that from Linux, and elsewhere knows nothing.

mod load;
mod topology;

use std::path::Path;
use std::sync::LazyLock;

pub use self::load::usable_threads;
use self::topology::Cores;

/// The logical CPUs that this process was started on.
pub fn allowed_cpus() -> &'static [usize] {
    static ALLOWED: LazyLock<Option<Vec<usize>>> = LazyLock::new(|| {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        topology::cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)
    });
    ALLOWED.as_deref().unwrap_or_default()
}

/// Of those, the ones that are not efficiency cores.
pub fn performance_cores() -> Option<&'static Cores> {
    static CORES: LazyLock<Option<Cores>> =
        LazyLock::new(|| topology::performance_cores(Path::new("/sys/devices"), allowed_cpus()));
    CORES.as_ref()
}

/// Where so many threads run: on the performance cores, if there are enough of those.
pub fn cpus_for(threads: usize) -> &'static [usize] {
    let enough = performance_cores().filter(|cores| threads <= cores.count);
    enough.map_or(allowed_cpus(), |cores| &cores.cpus)
}
