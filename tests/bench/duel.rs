//! Compares the CPU times of two commands on a noisy machine.
//!
//! Identical runs one after the other can differ twofold. Here both commands run at once on the same cores, so
//! they meet the same noise. That suits commands of similar length.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::measure::median;

pub struct Duel<'a> {
    /// Each must pin itself, and read its stdin before it begins its work.
    pub commands: [Command; 2],
    pub input: &'a [u8],
    /// It is given the first command's pid, while that waits for its input.
    pub prepare: &'a dyn Fn(u32),
}

impl Duel<'_> {
    /// The median of the first command's CPU time over the second's, with their descendants.
    pub fn ratio(&mut self, rounds: usize) -> f64 {
        median((0..rounds).map(|round| self.round(round % 2)))
    }

    fn round(&mut self, leader: usize) -> f64 {
        let mut children = self
            .commands
            .each_mut()
            .map(|it| it.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
        (self.prepare)(children[0].id());
        for index in [leader, 1 - leader] {
            children[index].stdin.take().unwrap().write_all(self.input).unwrap();
        }
        let [first, second] = children.map(cpu_microseconds);
        first / second
    }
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
