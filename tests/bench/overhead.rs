//! The host's CPU time under each profiler, over that of the same program and allocator without it.

use heapd_tests::{Lab, Launch, asset};

use crate::duel;

/// The mean is of all but the first, which does nothing but allocate.
const WORKLOADS: [(&str, &str); 5] = [
    ("churn", "\"$TMPDIR/churn\""),
    ("python", "PYTHONMALLOC=malloc /usr/bin/python3 objects.py"),
    ("sqlite", "sqlite3 :memory: < orders.sql"),
    ("lua", "lua5.4 trees.lua"),
    ("g++", "g++ -O0 -S -o /dev/null templates.cpp"),
];

struct Profiler {
    name: &'static str,
    /// Variables for both sides, and then for the profiled one alone.
    allocator: &'static str,
    settings: &'static str,
    rounds: usize,
}

const PROFILERS: [Profiler; 5] = [
    Profiler { name: "heapd, 512 KiB", allocator: "", settings: "LD_PRELOAD=\"$SHIM\"", rounds: 7 },
    Profiler {
        name: "heapd, 4 KiB",
        allocator: "",
        settings: "LD_PRELOAD=\"$SHIM\" HEAPSHIM_INTERVAL=4k",
        rounds: 5,
    },
    Profiler {
        name: "jemalloc prof, 512 KiB",
        allocator: "LD_PRELOAD=libjemalloc.so.2",
        settings: "MALLOC_CONF=prof:true,lg_prof_sample:19",
        rounds: 5,
    },
    Profiler {
        name: "tcmalloc sampling, 512 KiB",
        allocator: "LD_PRELOAD=libtcmalloc.so.4",
        settings: "TCMALLOC_SAMPLE_PARAMETER=524288",
        rounds: 5,
    },
    // Without the process that interprets its output. It follows no child, so it misses g++'s compiler.
    Profiler {
        name: "heaptrack, every call",
        allocator: "",
        settings: "LD_PRELOAD=/usr/lib/heaptrack/libheaptrack_preload.so DUMP_HEAPTRACK_OUTPUT=/dev/null",
        rounds: 1,
    },
];

pub fn report(filter: &str) {
    let lab = Lab::default();
    lab.build("workloads/churn.c");
    println!("{:27}{}    mean", "", WORKLOADS.map(|(name, _)| format!("{name:>8}")).concat());
    for profiler in PROFILERS.iter().filter(|profiler| profiler.name.contains(filter)) {
        let _heapd = lab.heapd();
        let ratios = WORKLOADS.map(|(name, workload)| {
            let command = |settings: &str| {
                let script = format!("exec taskset -c 0 env {} {settings} {workload}", profiler.allocator);
                let mut command = lab.shell(&script);
                command.current_dir(asset("workloads")).env("SHIM", lab.binary("libheapshim.so"));
                command
            };
            let is_seen = !(profiler.name.starts_with("heaptrack") && name == "g++");
            is_seen.then(|| duel::ratio(&mut command(profiler.settings), &mut command(""), profiler.rounds))
        });
        let mean = ratios[1..].iter().copied().sum::<Option<f64>>().map(|sum| sum / 4.0);
        let cell = |ratio: Option<f64>| ratio.map_or(format!("{:>8}", "-"), |ratio| format!("{ratio:8.3}"));
        let verdict = if profiler.name.starts_with("heapd") { completeness(&lab) } else { String::new() };
        println!("{:27}{}{}  {verdict}", profiler.name, ratios.map(cell).concat(), cell(mean));
    }
}

/// Speed must not come from dropped samples.
fn completeness(lab: &Lab) -> String {
    let listing = lab.heapctl("ps --all").succeed().stdout;
    let states: Vec<&str> = listing.lines().skip(1).filter_map(|row| row.split_whitespace().nth(2)).collect();
    format!("{} of {} profiles complete", states.iter().filter(|it| !it.ends_with('!')).count(), states.len())
}
