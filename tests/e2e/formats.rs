//! Our files in Go's pprof and in Perfetto's importer.

use heapd_protos::perfetto::Trace;
use heapd_tests::profiles::{figures, under};
use heapd_tests::readers::{perfetto, perfetto_figures, pprof, pprof_figures};
use heapd_tests::source::Source;
use heapd_tests::{Lab, Launch, MIB, Run, assert_has};
use prost::Message;
use serde_json::json;

/// Returns the figures under `function`, once both readers and ours agree on them and on the totals.
fn agreed(lab: &Lab, run: &Run, function: &str) -> [u64; 4] {
    lab.heapctl("convert run.pftrace -o run.pb.gz").succeed();
    let totals = figures(run.processes.iter().map(|process| process.totals()).sum());
    let part = figures(run.processes.iter().map(|process| under(process, function)).sum());
    for (function, expected) in [(None, totals), (Some(function), part)] {
        assert_eq!(pprof_figures(&lab.path("run.pb.gz"), function), expected, "pprof, {function:?}");
        assert_eq!(perfetto_figures(&run.trace, function), expected, "Perfetto, {function:?}");
    }
    part
}

#[test]
fn both_readers_give_the_known_truth() {
    let lab = Lab::default();
    let run = lab.run(&format!("--interval 1 {}", lab.build("programs/operators.cpp")));
    assert_eq!(agreed(&lab, &run, "via_sized"), [40_960, 10, 28_672, 7]);
}

#[test]
fn both_readers_agree_across_forks_and_execs() {
    for host in ["hosts/exec_chain.c", "hosts/fork_storm.c"] {
        let lab = Lab::default();
        let run = lab.run(&format!("--interval 4k {}", lab.build(host)));
        assert_eq!(agreed(&lab, &run, "marker_leak"), [64 * MIB, 64, 64 * MIB, 64]);
    }
}

#[test]
fn a_large_dump_is_continued_and_a_leak_after_it_still_shows() {
    let lab = Lab::default();
    let mut heapctl = lab.run_command(&format!("--interval 1 {}", lab.build("programs/puppet.c"))).ready();
    heapctl.order("stacks 100000").order("leak 5 1000");
    let run = lab.read_run(heapctl.finish().expect_success());
    assert!(run.processes[0].samples.len() > 100_000);
    assert_eq!(agreed(&lab, &run, "puppet_leak"), [5000, 5, 5000, 5]);

    let packets = Trace::decode(&*std::fs::read(&run.trace).unwrap()).unwrap().packet;
    let parts: Vec<_> = packets
        .into_iter()
        .filter_map(|it| it.profile_packet)
        .filter(|it| !it.process_dumps.is_empty())
        .collect();
    assert!(parts.len() > 1);
    for (index, part) in parts.iter().enumerate() {
        assert_eq!((part.index(), part.continued()), (index as u64, index + 1 < parts.len()));
    }
}

#[test]
fn periodic_dumps_add_up_to_the_last() {
    let lab = Lab::default();
    let run = lab.run(&format!("--every 10ms {} 50000000", lab.build("workloads/churn.c")));
    let [times] = perfetto(&run.trace, ["select distinct ts from heap_profile_allocation"]);
    assert!(times.len() > 1, "{times:?}");
    let [allocated_bytes, _, live_bytes, _] = agreed(&lab, &run, "churn");
    assert!(allocated_bytes > 0 && live_bytes == 0);
}

#[test]
fn both_readers_show_lines_inlines_and_names() {
    let source = Source::new("programs/lines.c");
    let (inlined, hidden) = (source.line_of("inlined line"), source.line_of("hidden line"));
    for flags in ["-Wl,--build-id=0xab0123456789", "-Wl,--build-id=none"] {
        let lab = Lab::default();
        let run = lab.run(&format!("--interval 1 {} an-argument", lab.build_with("programs/lines.c", flags)));
        let [lines, processes] = perfetto(
            &run.trace,
            [
                "select s.name, line_number from stack_profile_frame f join stack_profile_symbol s
                 using (symbol_set_id) where f.name = 'hidden' and source_file like '%/lines.c' order by s.id",
                "select distinct pid, cmdline from process join heap_profile_allocation using (upid)",
            ],
        );
        assert_eq!(
            lines,
            [
                json!({"name": "inlined", "line_number": inlined}),
                json!({"name": "hidden", "line_number": hidden})
            ]
        );
        assert_eq!(processes, [json!({"pid": run.processes[0].pid, "cmdline": "./lines an-argument"})]);

        lab.heapctl("convert run.pftrace -o run.pb.gz").succeed();
        let top = pprof(&lab.path("run.pb.gz"), "-top -lines");
        assert_has(&top, &format!("lines.c:{inlined} (inline)"));
        assert_eq!(top.contains("Build ID: ab0123456789"), !flags.ends_with("none"), "{top}");
    }
}

#[test]
fn pprof_opens_on_the_chosen_view_with_its_period_and_health() {
    let lab = Lab::default();
    let program = lab.build("hosts/baseline.c");
    for (option, view) in
        [("", "inuse_space"), ("--profile heap", "inuse_space"), ("--profile allocs", "alloc_space")]
    {
        lab.heapctl(&format!("run -o a.pb.gz --interval 64KiB {option} {program}")).succeed();
        assert_has(&pprof(&lab.path("a.pb.gz"), "-top"), &format!("Type: {view}"));
    }
    assert_has(&pprof(&lab.path("a.pb.gz"), "-raw"), "PeriodType: space bytes\nPeriod: 65536");
    assert_has(
        &pprof(&lab.path("a.pb.gz"), "-comments"),
        "one per 64.0 KiB, from the start; 0 dropped, 0 cut short",
    );
}

#[test]
fn convert_merges_picks_or_splits_processes() {
    let lab = Lab::default();
    lab.write("twice", format!("{0}; {0}; true", lab.build("hosts/baseline.c")));
    let run = lab.run("sh twice");
    let pids: Vec<u32> = run.processes.iter().filter(|it| it.name() == "baseline").map(|it| it.pid).collect();
    let leaked = |file: &str| pprof_figures(&lab.path(file), Some("marker_leak"))[2] / MIB;

    lab.heapctl("convert run.pftrace -o all.pb.gz").succeed();
    lab.heapctl(&format!("convert run.pftrace -o one.pb.gz --pid {}", pids[1])).succeed();
    lab.heapctl("convert run.pftrace -o each/").succeed();
    assert_eq!([leaked("all.pb.gz"), leaked("one.pb.gz")], [128, 64]);
    for pid in pids {
        assert_eq!(leaked(&format!("each/baseline.{pid}.pb.gz")), 64);
        assert_has(&pprof(&lab.path("all.pb.gz"), "-tags"), &format!("): {pid}"));
    }
}
