//! Past a limit, totals stay right or the refusal is clear.

use heapd_profile::health::State;
use heapd_tests::profiles::{under, warnings};
use heapd_tests::{Lab, Launch, MIB, assert_has};

#[test]
fn stacks_past_the_limit_go_to_the_overflow_bucket() {
    let lab = Lab::default();
    let _heapd = lab.heapd_with("limits.stacks_per_process = 100");
    let mut puppet = lab.puppet("1", "ring");
    let process = lab.dump(puppet.order("stacks 1000").pid());
    let [kept, overflow] = ["descend", "[overflow]"].map(|function| under(&process, function).live_bytes());
    assert!(kept > 0 && overflow >= 900 * 64 && kept + overflow == 1000 * 64, "{kept} + {overflow}");
    assert_has(&warnings(&process), "under [overflow]");
}

#[test]
fn a_process_past_the_limit_runs_on_and_is_told_why() {
    let lab = Lab::default();
    let _heapd = lab.heapd_with("limits.processes_per_user = 2");
    let mut puppets = [(); 3].map(|()| lab.puppet("4k", "ring"));
    let pid = puppets[2].order("churn 1000000000").pid();
    lab.heapctl(&format!("dump {pid}")).finish().expect_error(2, "already had 2 processes");
    assert_eq!(lab.dump(puppets[1].pid()).health.state(), State::Running);
}

#[test]
fn a_user_out_of_memory_gets_a_profile_that_says_so() {
    let lab = Lab::default();
    let _heapd = lab.heapd_with("limits.memory_per_user = '4MiB'");
    let mut puppet = lab.puppet("1", "ring");
    let process = lab.dump(puppet.order("leak 500000 16").order("churn 1000000").pid());
    assert_has(&warnings(&process), "raise limits.memory_per_user");
}

#[test]
fn live_samples_past_the_limit_are_counted_and_weigh_on_no_other() {
    // Each is sure to be sampled. They are never touched, so they take only address space.
    const BLOCKS: u64 = 270_000;

    let lab = Lab::default();
    let program = lab.build("programs/puppet.c");
    let mut command = lab.run_command(&format!("--interval 256k {program}"));
    let mut heapctl = command.env("MALLOC_MMAP_MAX_", "0").ready();
    heapctl.order(&format!("leak {BLOCKS} {}", MIB / 2));
    let process = lab.read_run(heapctl.finish().expect_success()).processes.remove(0);
    assert_ne!(process.health.dropped_samples, 0);
    assert_eq!(under(&process, "puppet_leak").live_bytes() + process.health.dropped_bytes, BLOCKS * MIB / 2);
}

#[test]
fn the_oldest_ended_process_makes_way() {
    let lab = Lab::default();
    let _heapd = lab.heapd_with("limits.ended_processes_per_user = 2");
    let pids = [(); 3].map(|()| {
        let puppet = lab.puppet("1", "ring");
        let pid = puppet.pid();
        puppet.finish();
        lab.dump(pid).pid
    });
    lab.heapctl(&format!("dump {}", pids[0])).finish().expect_error(2, "no profile");
    assert_eq!(lab.dump(pids[1]).health.state(), State::Ended);
}
