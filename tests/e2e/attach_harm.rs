//! The process that is attached to never notices.

use std::time::Duration;

use heapd_tests::profiles::{under, warnings};
use heapd_tests::{Lab, Launch, Running};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn cycle(lab: &Lab, pid: u32) {
    lab.attach(pid, "4k");
    lab.detach(pid);
}

fn assert_ends_well(host: Running) {
    let finished = host.finish().expect_success();
    assert_eq!((&*finished.stdout, &*finished.stderr), ("ok\n", ""));
}

#[test]
fn blocked_calls_give_their_own_results() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    let program = lab.build("programs/blocked.c");
    for call in ["read", "epoll_wait", "poll", "nanosleep"] {
        let mut host = lab.command(&program).arg(call).ready();
        (0..3).for_each(|_| cycle(&lab, host.pid()));
        host.send("x");
        assert_ends_well(host);
    }
}

#[test]
fn no_signal_is_lost_or_added() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    let mut host = lab.command(lab.build("programs/blocked.c")).arg("signals").ready();
    let pid = host.pid();
    let script = "while read -r; do kill -RTMIN $1; done";
    let mut sender = lab.shell(script).arg(pid.to_string()).start();
    std::thread::scope(|scope| {
        let cycles = scope.spawn(|| (0..30).for_each(|_| cycle(&lab, pid)));
        while !cycles.is_finished() {
            sender.send("\n");
            assert_eq!(host.line(), "done");
            // The pause is what lets a signal find the process asleep, or in the middle of an attach.
            std::thread::sleep(Duration::from_micros(300));
        }
    });
    host.send("x");
    assert_ends_well(host);
}

#[test]
fn five_hundred_cycles_on_a_busy_process_leave_it_no_larger() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    let host = lab.command(lab.build("programs/busy.c")).arg("2").ready();
    let pid = host.pid();
    let footprint = || {
        let script = format!(
            "grep -c . /proc/{pid}/maps; ls /proc/{pid}/fd | wc -l; grep -E '^(VmSize|RssAnon)' /proc/{pid}/status | tr -dc '0-9\\n'"
        );
        lab.shell(&script).succeed().stdout.lines().map(|line| line.parse().unwrap()).collect::<Vec<i64>>()
    };
    let (mut warm, mut sampled_bytes) = (Vec::new(), 0);
    for round in 0..500 {
        lab.attach(pid, "64k");
        let process = lab.dump(pid);
        assert!(!warnings(&process).contains("overwrote"));
        sampled_bytes += under(&process, "churn").allocated_bytes;
        lab.detach(pid);
        if round == 50 {
            warm = footprint();
        }
    }
    // The process's own plugin and heap come and go. A leak of one page a cycle would be 1,800 KiB.
    let growth: Vec<i64> = footprint().iter().zip(&warm).map(|(now, warm)| now - warm).collect();
    println!("growth in mappings, descriptors, and KiB virtual and resident: {growth:?}");
    assert!(growth.iter().zip([10, 3, 900, 900]).all(|(&growth, limit)| growth <= limit), "{growth:?}");
    assert_ne!(sampled_bytes, 0);
    host.signal(Signal::SIGTERM);
    assert_ends_well(host);
}

#[test]
fn killing_heapctl_at_any_moment_harms_nothing() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    let mut host = lab.command(lab.build("programs/blocked.c")).arg("epoll_wait").ready();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let heapctl = lab.heapctl(&format!("attach {} --duration 10ms -o /dev/null", host.pid())).start();
        std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
        heapctl.signal_group(Signal::SIGKILL);
    }
    host.send("x");
    assert_ends_well(host);
}

/// strace kills the injector at its first, second, third… ptrace call, until there is one that it survives.
#[test]
fn killing_the_injector_itself_at_each_step_harms_nothing() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    let (busy, blocked) = (lab.build("programs/busy.c"), lab.build("programs/blocked.c"));
    for (program, argument) in [(&blocked, "read"), (&busy, "0")] {
        let survives = |step: &u32| {
            let mut host = lab.command(program).arg(argument).ready();
            let script = format!(
                "strace -fo /dev/null -e inject=ptrace:signal=KILL:when={step} heapctl attach {}",
                host.pid()
            );
            let attach = lab.shell(&script).finish();
            if !attach.status.success() {
                attach.expect_error(2, "the injector was killed");
                cycle(&lab, host.pid());
            }
            match argument {
                "read" => host.send("x"),
                _ => kill(Pid::from_raw(host.pid() as i32), Signal::SIGTERM).unwrap(),
            }
            assert_ends_well(host);
            attach.status.success()
        };
        let stride = if argument == "read" { 1 } else { 5 };
        assert!((1..).step_by(stride).find(survives) > Some(50));
    }
}

#[test]
fn an_awkward_moment_is_refused_or_survived() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    let program = lab.build_with("programs/awkward_moments.c", "-Wl,-z,now");
    for (moment, refusal) in
        [("loading", Some("loading or listing")), ("full-stack", Some("stack left")), ("deepest", None)]
    {
        let mut host = lab.command(&program).arg(moment).ready();
        match refusal {
            Some(cause) => lab.heapctl(&format!("attach {}", host.pid())).finish().expect_error(2, cause),
            None => cycle(&lab, host.pid()),
        }
        host.send("x");
        assert_ends_well(host);
    }
}

#[test]
fn an_auditors_libc_is_not_taken_for_the_programs() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    lab.write(
        "audit.c",
        "#include <unistd.h>\nunsigned la_version(unsigned version) { return getpid() ? version : 0; }",
    );
    lab.shell("cc -shared -fPIC audit.c -o audit.so").succeed();
    let mut puppet = lab.command(lab.build("programs/puppet.c")).env("LD_AUDIT", "./audit.so").ready();
    lab.attach(puppet.pid(), "1");
    assert_eq!(under(&lab.dump(puppet.order("leak 3 1000").pid()), "puppet_leak").live_bytes(), 3000);
}
