//! Tells performance cores from efficiency cores.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::path::Path;

/// Linux rates the fastest core at 1,024. Middle cores come near that, and little ones to a half.
const MIN_SHARE_OF_FASTEST: f64 = 0.7;

#[derive(Debug, PartialEq)]
pub struct Cores {
    pub count: usize,
    /// A core may have two logical CPUs.
    pub cpus: Vec<usize>,
}

/// The fastest kind among `allowed`. `devices` is /sys/devices.
pub fn performance_cores(devices: &Path, allowed: &[usize]) -> Option<Cores> {
    let read =
        |cpu: usize, file| read_to_string(devices.join(format!("system/cpu/cpu{cpu}/{file}"))).ok();
    // Intel's hybrid CPUs list theirs, and may rate all cores alike.
    let listed =
        read_to_string(devices.join("cpu_core/cpus")).ok().and_then(|list| cpu_list(&list));
    let rating = |cpu: usize| match &listed {
        Some(listed) => f64::from(listed.contains(&cpu)),
        None => read(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(0.0),
    };
    let fastest = allowed.iter().map(|&cpu| rating(cpu)).reduce(f64::max)?;
    let mut cpus = allowed.to_vec();
    cpus.retain(|&cpu| rating(cpu) >= fastest * MIN_SHARE_OF_FASTEST);
    // A CPU that is offline has no siblings.
    let cores: BTreeSet<_> =
        cpus.iter().filter_map(|&cpu| read(cpu, "topology/thread_siblings_list")).collect();
    (!cores.is_empty()).then_some(Cores { count: cores.len(), cpus })
}

/// Reads a list such as `0-3,8`.
pub fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for run in text.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each CPU, its siblings and its rating.
    fn found(cpus: &[(&str, u32)], listed: Option<&str>, allowed: &str) -> (usize, Vec<usize>) {
        let devices = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = devices.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        for (cpu, (siblings, rating)) in cpus.iter().enumerate() {
            write(&format!("system/cpu/cpu{cpu}/topology/thread_siblings_list"), siblings);
            write(&format!("system/cpu/cpu{cpu}/cpu_capacity"), &rating.to_string());
        }
        listed.inspect(|listed| write("cpu_core/cpus", listed));
        let cores = performance_cores(devices.path(), &cpu_list(allowed).unwrap()).unwrap();
        (cores.count, cores.cpus)
    }

    #[test]
    fn efficiency_cores_are_left_out_unless_there_are_no_others() {
        let intel = ["0-1", "0-1", "2-3", "2-3", "4", "5"].map(|siblings| (siblings, 1024));
        assert_eq!(found(&intel, Some("0-3"), "0-5"), (2, vec![0, 1, 2, 3]));
        assert_eq!(found(&intel, Some("0-3"), "0-1,4"), (1, vec![0, 1]));
        assert_eq!(found(&intel, Some("0-3"), "4-5"), (2, vec![4, 5]));
        assert_eq!(found(&intel, None, "0-5").0, 4);
        let arm = [("0", 400), ("1", 400), ("2", 870), ("3", 1024)];
        assert_eq!(found(&arm, None, "0-3"), (2, vec![2, 3]));
    }
}
