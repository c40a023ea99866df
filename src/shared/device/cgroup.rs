//! Linux's limits on a group of processes. sysinfo reads only the topmost group's, but systemd sets
//! them on nested ones.

use std::fs;
use std::path::Path;

use super::Ram;

/// Those of each group that `groups`, the text of /proc/self/cgroup, names, and of all above it.
pub fn limits(groups: &str, mount: &Path) -> impl Iterator<Item = Ram> {
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        // The second version has one tree, and names no controller.
        let tree = match controllers {
            "" => mount.to_owned(),
            _ if controllers.split(',').any(|name| name == "memory") => mount.join("memory"),
            _ => return None,
        };
        let folders = Path::new(group).ancestors().map(|group| tree.join(group));
        Some(folders.filter_map(|folder| limit_of(&folder)).collect::<Vec<_>>())
    };
    groups.lines().filter_map(of_line).flatten()
}

fn limit_of(group: &Path) -> Option<Ram> {
    let read = |file| fs::read_to_string(group.join(file)).ok();
    let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter();
    let total_bytes = limits.filter_map(|file| read(file)?.trim().parse::<u64>().ok()).min()?;
    // Its page cache counts as free, since mapped weights fill that.
    let private = |line: &str| {
        line.strip_prefix("anon ").or(line.strip_prefix("total_rss "))?.parse::<u64>().ok()
    };
    let used = read("memory.stat").and_then(|stat| stat.lines().find_map(private)).unwrap_or(0);
    Some(Ram { total_bytes, free_bytes: total_bytes.saturating_sub(used) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_seen_on_any_group_above_the_process_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("system.slice/memory.max", "9000\n"),
            ("system.slice/memory.stat", "anon 8500\nfile 400\n"),
            ("system.slice/longwick.service/memory.max", "max\n"),
            ("system.slice/longwick.service/memory.high", "4000\n"),
            ("system.slice/longwick.service/memory.stat", "anon 1000\nanon_thp 7\n"),
            ("other.slice/memory.max", "1\n"),
            ("memory/box/memory.limit_in_bytes", "700\n"),
            ("memory/box/memory.stat", "rss 1\ntotal_rss 200\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let seen = |groups| -> Vec<_> {
            limits(groups, mount.path()).map(|ram| (ram.total_bytes, ram.free_bytes)).collect()
        };
        assert_eq!(seen("0::/system.slice/longwick.service\n"), [(4000, 3000), (9000, 500)]);
        assert_eq!(seen("5:cpu:/other.slice\n4:memory:/box/inner\n0::/\n"), [(700, 500)]);
    }
}
