//! `heapctl run` stands between a command and its caller without either noticing.

use std::os::unix::process::ExitStatusExt;

use heapd_profile::health::{Coverage, State};
use heapd_tests::profiles::live_under;
use heapd_tests::{Lab, Launch, MIB, assert_has};
use nix::sys::signal::Signal;

#[test]
fn the_summary_has_totals_a_line_and_the_files_name() {
    let lab = Lab::default();
    let finished = lab.heapctl("run --").arg(lab.build("hosts/baseline.c")).succeed();
    assert_eq!(finished.stdout, "ok\n");
    let pid = finished.stderr.split([' ', ':']).nth(1).unwrap();
    assert!(lab.path(&format!("baseline.{pid}.pftrace")).exists());
    for part in ["64.0 MiB live at the end", "64.0 MiB  marker_leak  ", "host.h:109", "ui.perfetto.dev"] {
        assert_has(&finished.stderr, part);
    }
}

#[test]
fn stdio_and_the_exit_status_are_the_commands() {
    let lab = Lab::default();
    let mut heapctl = lab.run_command("sh -c").arg("cat; echo complaint >&2; exit 42").start();
    heapctl.send("input\n");
    let finished = heapctl.finish();
    assert_eq!((finished.status.code(), &*finished.stdout), (Some(42), "input\n"));
    assert!(finished.stderr.starts_with("complaint\n"));
    assert_eq!(lab.run_command("sh -c").arg("kill -KILL $$").finish().status.signal(), Some(9));
}

#[test]
fn the_command_inherits_what_it_would_have_alone() {
    let lab = Lab::default();
    let look = "sh -c 'grep -E \"^Sig(Blk|Ign)\" /proc/self/status; ulimit -Sn; ls /proc/self/fd'";
    for setup in ["", "trap '' PIPE HUP CHLD; ulimit -Sn 100; exec <&- 7</dev/null;"] {
        let output = |through: &str| lab.shell(&format!("{setup} exec {through} {look}")).succeed().stdout;
        assert_eq!(output("heapctl run"), output(""), "{setup}");
    }
}

#[test]
fn an_existing_preload_is_kept() {
    let lab = Lab::default();
    let finished = lab.run_command("cat /proc/self/maps").env("LD_PRELOAD", "libjemalloc.so.2").succeed();
    assert_has(&finished.stdout, "libjemalloc");
    assert_has(&finished.stdout, "libheapshim");
}

#[test]
fn each_signal_arrives_once_whether_sent_to_the_group_or_to_heapctl() {
    let lab = Lab::default();
    let mut heapctl = lab.run_command(&lab.build("programs/signals.c")).ready();
    for _ in 0..50 {
        heapctl.signal_group(Signal::SIGINT);
        assert_eq!(heapctl.line(), "2");
        // heapctl takes signals in order of number, so a second SIGINT would come first.
        heapctl.signal(Signal::SIGUSR1);
        assert_eq!(heapctl.line(), "10");
    }
    heapctl.signal(Signal::SIGTERM);
    assert_eq!(heapctl.finish().expect_success().stdout, "");
}

#[test]
fn the_file_is_written_after_ctrl_c() {
    let lab = Lab::default();
    let mut heapctl = lab.run_command(&lab.build("programs/puppet.c")).ready();
    heapctl.order("leak 8 1048576").signal_group(Signal::SIGINT);
    let run = lab.read_run(heapctl.finish());
    assert_eq!(run.finished.status.signal(), Some(Signal::SIGINT as i32));
    assert_eq!(live_under(&run.processes, "puppet_leak"), 8 * MIB);
}

#[test]
fn a_killed_heapctl_leaves_no_file_and_the_old_one_whole() {
    let lab = Lab::default();
    lab.write("run.pftrace", "old");
    let mut heapctl = lab.run_command(&format!("--every 10ms {}", lab.build("programs/puppet.c"))).ready();
    heapctl.order("churn 100000000").signal(Signal::SIGKILL);
    heapctl.order("churn 100000000");
    heapctl.finish();
    assert_eq!(lab.shell("ls -A; cat run.pftrace").succeed().stdout, "puppet\nrun.pftrace\nold");
}

#[test]
fn forks_and_execs_each_get_a_profile() {
    let lab = Lab::default();
    let run = lab.run(&format!("--interval 1 sh -c {}", lab.build("hosts/seccomp_kill_in_worker.c")));
    let worker = run.processes.iter().max_by_key(|process| process.totals().live_bytes()).unwrap();
    let parent =
        run.processes.iter().rfind(|process| process.pid == worker.ppid && process.name() != "sh").unwrap();
    assert_eq!(
        (worker.health.coverage(), parent.health.coverage()),
        (Coverage::FromFork, Coverage::FromStart)
    );

    let run = lab.run(&lab.build("hosts/exec_chain.c"));
    let replaced = run.processes.iter().filter(|process| process.health.state() == State::Replaced);
    assert_eq!(replaced.map(|process| process.totals().live_bytes()).collect::<Vec<_>>(), [0; 4]);
}

#[test]
fn a_descendant_that_cannot_be_seen_is_named() {
    let lab = Lab::default();
    lab.build_with("programs/puppet.c", "-static");
    lab.write("script", "mkfifo ready; ./puppet <&0 > ready 2>&1 & read < ready");
    lab.run_command("bash script").start().await_log("by exec was not recorded: it is static");
}

#[test]
fn a_device_or_a_link_as_output_stays_what_it_is() {
    let lab = Lab::default();
    let script = "mkfifo pipe; cat pipe > copy & heapctl run -o pipe true; wait; test -p pipe; test -s copy
        touch real; ln -s real link; heapctl run -o link true; test -L link; test -s real";
    lab.shell(script).succeed();
}

#[test]
fn a_name_with_terminal_escapes_is_shown_as_text() {
    let lab = Lab::default();
    let script = r#"heapctl run bash -c 'exec -a "$(printf "a\033[2Jb")" "$0"' "$1""#;
    let summary = lab.shell(script).arg(lab.build("hosts/baseline.c")).succeed().stderr;
    assert_has(&summary, r"a\u{1b}[2Jb");
    assert!(!summary.contains('\x1b'));
}
