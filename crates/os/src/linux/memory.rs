//! Memory figures from procfs and control groups.

use std::fs::read_to_string;
use std::io;
use std::path::Path;

use crate::{Ram, Resident};

pub fn ram() -> io::Result<Ram> {
    ram_under(Path::new("/"))
}

pub fn resident() -> io::Result<Resident> {
    let status = read_to_string("/proc/self/status")?;
    let now = kibibytes(&status, "VmRSS:")?;
    // Some sandboxes leave the peak out.
    Ok(Resident { now, peak: kibibytes(&status, "VmHWM:").unwrap_or_else(|_| now.max(peak_from_usage())) })
}

/// Returns what threads have freed to the system. glibc otherwise keeps it for them, even after they have ended.
pub fn release_free_heap() {
    // SAFETY: it may be called at any time, and touches only free memory.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

fn peak_from_usage() -> usize {
    // SAFETY: all zeros is a valid `rusage`, and the call only writes into it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_maxrss as usize * 1024
    }
}

/// The number after `key` on a line of its own.
fn field(text: &str, key: &str) -> Option<usize> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == key).then(|| words.next())??.parse().ok())
}

fn kibibytes(text: &str, key: &str) -> io::Result<usize> {
    field(text, key).map(|count| count * 1024).ok_or_else(|| io::Error::other(format!("/proc does not give {key}")))
}

/// The file names of one version of control groups.
struct Hierarchy {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    cached: [&'static str; 2],
}

const VERSION_1: Hierarchy = Hierarchy {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cached: ["total_active_file", "total_inactive_file"],
};
const VERSION_2: Hierarchy = Hierarchy {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cached: ["active_file", "inactive_file"],
};

impl Hierarchy {
    fn ram_of(&self, group: &Path) -> Option<Ram> {
        let number = |file: &str| read_to_string(group.join(file)).ok()?.trim().parse::<usize>().ok();
        let total = self.limits.iter().filter_map(|file| number(file)).min()?;
        let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cached = self.cached.iter().filter_map(|key| field(&statistics, key)).sum();
        let held = number(self.usage).unwrap_or(0).saturating_sub(cached);
        Some(Ram { total, available: total.saturating_sub(held) })
    }
}

fn ram_under(root: &Path) -> io::Result<Ram> {
    let machine = read_to_string(root.join("proc/meminfo"))?;
    let mut ram = Ram { total: kibibytes(&machine, "MemTotal:")?, available: kibibytes(&machine, "MemAvailable:")? };
    for line in read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (hierarchy, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (VERSION_2, group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => (VERSION_1, group),
            _ => continue,
        };
        // Any group above ours may hold the limit, and a container may see only the top one.
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            if let Some(limit) = hierarchy.ram_of(&root.join(hierarchy.mount).join(ancestor)) {
                ram = Ram { total: ram.total.min(limit.total), available: ram.available.min(limit.available) };
            }
        }
    }
    Ok(ram)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write_atomically;

    fn ram_with(files: &[(&str, &str)]) -> (usize, usize) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().chain(&[("proc/meminfo", "MemTotal:  100 kB\nMemAvailable:  50 kB\n")]) {
            write_atomically(&root.path().join(path), text.as_bytes()).unwrap();
        }
        let ram = ram_under(root.path()).unwrap();
        (ram.total, ram.available)
    }

    #[test]
    fn without_a_limit_the_machine_counts() {
        assert_eq!(
            ram_with(&[("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")]),
            (102_400, 51_200)
        );
    }

    #[test]
    fn a_parent_group_limits_and_its_cached_files_are_available() {
        let files = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "8000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 5000\nactive_file 1000\n"),
        ];
        assert_eq!(ram_with(&files), (9000, 7000));
    }

    #[test]
    fn a_version_1_container_sees_only_its_own_group() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(ram_with(&files), (9000, 8000));
    }
}
