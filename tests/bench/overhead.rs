//! The host's CPU time under each profiler, over that of the same program and allocator without it.

use heapd_tests::{Lab, asset, poll};

use crate::duel::Duel;
use crate::measure::completeness;

/// Name, command and input. The mean is of the last four.
const WORKLOADS: [(&str, &str, Option<&str>); 6] = [
    ("churn", "GATED=1 ./churn", None),
    ("C++", "./containers", None),
    ("python", "PYTHONMALLOC=malloc /usr/bin/python3 -", Some("objects.py")),
    ("sqlite", "sqlite3 :memory:", Some("orders.sql")),
    ("lua", "lua5.4 -", Some("trees.lua")),
    // The compiler itself, since neither an attach nor heaptrack follows an exec.
    (
        "g++",
        "$(g++ -print-prog-name=cc1plus) -quiet -imultiarch $(g++ -print-multiarch) -D_GNU_SOURCE -o /dev/null",
        Some("templates.cpp"),
    ),
];

#[derive(Clone, Copy)]
struct Profiler {
    name: &'static str,
    /// Variables for both sides, and then for the profiled one alone.
    allocator: &'static str,
    settings: &'static str,
    /// `heapctl` commands, which are given the pid.
    commands: &'static [&'static str],
    rounds: usize,
}

const PLAIN: Profiler = Profiler { name: "", allocator: "", settings: "", commands: &[], rounds: 7 };
const JEMALLOC: Profiler = Profiler { allocator: "LD_PRELOAD=libjemalloc.so.2", rounds: 5, ..PLAIN };
const TCMALLOC: Profiler = Profiler { allocator: "LD_PRELOAD=libtcmalloc.so.4", rounds: 5, ..PLAIN };

const PROFILERS: [Profiler; 13] = [
    Profiler { name: "only forwarding", settings: "LD_PRELOAD=./forward", ..PLAIN },
    Profiler { name: "heapd, auto", settings: "LD_PRELOAD=$SHIM", ..PLAIN },
    Profiler { name: "heapd, attached, auto", commands: &["attach"], ..PLAIN },
    Profiler { name: "heapd, 512 KiB", settings: "LD_PRELOAD=$SHIM HEAPSHIM_INTERVAL=512k", ..PLAIN },
    Profiler { name: "heapd, 4 KiB", settings: "LD_PRELOAD=$SHIM HEAPSHIM_INTERVAL=4k", ..PLAIN },
    Profiler { name: "heapd, attached, 4 KiB", commands: &["attach --interval 4k"], ..PLAIN },
    Profiler { name: "heapd, dormant", settings: "LD_PRELOAD=$SHIM HEAPD_SOCKET=none", ..PLAIN },
    Profiler { name: "heapd, detached", commands: &["attach", "detach"], ..PLAIN },
    Profiler {
        name: "jemalloc prof, 512 KiB",
        settings: "MALLOC_CONF=prof:true,lg_prof_sample:19",
        ..JEMALLOC
    },
    Profiler {
        name: "jemalloc prof, 4 KiB",
        settings: "MALLOC_CONF=prof:true,lg_prof_sample:12",
        rounds: 1,
        ..JEMALLOC
    },
    Profiler { name: "tcmalloc sampling, 512 KiB", settings: "TCMALLOC_SAMPLE_PARAMETER=524288", ..TCMALLOC },
    Profiler {
        name: "tcmalloc sampling, 4 KiB",
        settings: "TCMALLOC_SAMPLE_PARAMETER=4096",
        rounds: 1,
        ..TCMALLOC
    },
    // Without the process that interprets its output.
    Profiler {
        name: "heaptrack, every call",
        settings: "LD_PRELOAD=/usr/lib/heaptrack/libheaptrack_preload.so DUMP_HEAPTRACK_OUTPUT=/dev/null",
        rounds: 1,
        ..PLAIN
    },
];

pub fn report(filter: &str) {
    let lab = Lab::default();
    ["churn.c", "containers.cpp", "forward.c"]
        .into_iter()
        .for_each(|it| _ = lab.build(&format!("workloads/{it}")));
    println!("{:27}{}    mean", "", WORKLOADS.map(|(name, ..)| format!("{name:>8}")).concat());
    let profilers = PROFILERS.iter().filter(|profiler| profiler.name.contains(filter));
    for profiler in profilers.filter(|profiler| profiler.commands.is_empty() || heapd_tests::has_root()) {
        let _heapd = lab.heapd();
        let ratios = WORKLOADS.map(|(_, workload, input)| {
            let input = input.map_or("\n".into(), |it| std::fs::read(asset("workloads").join(it)).unwrap());
            let command = |settings: &str| {
                let mut command =
                    lab.shell(&format!("exec taskset -c 0 env {} {settings} {workload}", profiler.allocator));
                command.env("SHIM", lab.binary("libheapshim.so")).env_remove("HEAPSHIM_SEED");
                command
            };
            let prepare = |pid: u32| {
                let reading = format!("{} 0x0 ", nix::libc::SYS_read);
                for command in profiler.commands {
                    poll(|| {
                        std::fs::read_to_string(format!("/proc/{pid}/syscall"))
                            .ok()
                            .filter(|it| it.starts_with(&reading))
                    });
                    lab.ask(&format!("{command} {pid}"));
                }
            };
            Duel { commands: [profiler.settings, ""].map(command), input: &input, prepare: &prepare }
                .ratio(profiler.rounds)
        });
        let cells = ratios.into_iter().chain([ratios[2..].iter().sum::<f64>() / 4.0]);
        println!(
            "{:27}{}  {}",
            profiler.name,
            String::from_iter(cells.map(|it| format!("{it:8.3}"))),
            completeness(&lab)
        );
    }
}
