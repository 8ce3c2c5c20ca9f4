//! What a running process has used.

use std::time::{Duration, Instant};

use heapd_tests::Lab;
use nix::unistd::Pid;

pub fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

pub fn cpu_seconds(pid: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(Pid::from_raw(pid as i32)).unwrap();
    Duration::from(clock.now().unwrap()).as_secs_f64()
}

/// A `field` of its status, such as `VmRSS`.
pub fn mebibytes(pid: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split_once(field).unwrap().1.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// With its symbolizers.
pub fn of_daemon(pid: u32, figure: impl Fn(u32) -> f64) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let children = Vec::from_iter(threads.flat_map(|it| std::fs::read_to_string(it.path().join("children"))));
    children.join(" ").split_whitespace().map(|child| child.parse().unwrap()).chain([pid]).map(figure).sum()
}

/// Speed must not come from dropped samples.
pub fn completeness(lab: &Lab) -> String {
    let listing = lab.ask("ps --all");
    let states: Vec<&str> = listing.lines().skip(1).filter_map(|row| row.split_whitespace().nth(2)).collect();
    let complete = states.iter().filter(|it| !it.ends_with('!')).count();
    if states.is_empty() {
        String::new()
    } else {
        format!("{complete} of {} profiles complete", states.len())
    }
}
