//! Compares the CPU times of two commands on a noisy machine.
//!
//! Identical runs one after the other can differ twofold. Here both commands run at once on one core, so
//! they meet the same noise. That suits single-threaded commands of similar length.

use std::process::{Child, Command, Stdio};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

/// The median of `first`'s CPU time over `second`'s, with their descendants. Both must pin themselves.
pub fn ratio(first: &mut Command, second: &mut Command, rounds: usize) -> f64 {
    let start = |command: &mut Command| command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
    let round = |round: usize| {
        let (first, second) = if round.is_multiple_of(2) {
            (start(first), start(second))
        } else {
            let second = start(second);
            (start(first), second)
        };
        cpu_microseconds(first) / cpu_microseconds(second)
    };
    let mut ratios: Vec<f64> = (0..rounds).map(round).collect();
    ratios.sort_by(f64::total_cmp);
    ratios[rounds / 2]
}

fn cpu_microseconds(mut child: Child) -> f64 {
    let reaped = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds()
    };
    let before = reaped();
    assert!(child.wait().unwrap().success());
    (reaped() - before) as f64
}
