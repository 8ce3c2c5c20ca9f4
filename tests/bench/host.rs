//! What else the host pays at the default interval: instructions, start-up, memory, and awkward shapes of load.

use heapd_tests::{Lab, Launch, MIB};

use crate::duel::Duel;
use crate::measure::{completeness, mebibytes, median};

/// Name, cores, and the arguments of `churn`.
const SHAPES: [(&str, &str, &str); 6] = [
    ("1 thread", "0", "20000000"),
    ("2 threads", "0,1", "20000000 2"),
    ("64 threads", "0,1", "600000 64"),
    ("200 frames deep", "0", "20000000 1 200"),
    ("10 million live blocks", "0", "100000000 1 12 10000000"),
    ("100 million live blocks", "0", "200000000 1 12 100000000"),
];

pub fn report() {
    let lab = Lab::default();
    let _heapd = lab.heapd();
    let preloads = [lab.binary("libheapshim.so"), "".into()];
    instructions(&lab, &preloads);
    start_up(&lab, &preloads);
    memory(&lab);
    lab.build("workloads/churn.c");
    for (name, cores, arguments) in SHAPES {
        let command = |preload| {
            let mut command =
                lab.shell(&format!("exec taskset -c {cores} env GATED=1 LD_PRELOAD=$1 ./churn {arguments}"));
            command.arg(preload);
            command
        };
        let ratio =
            Duel { commands: preloads.each_ref().map(command), input: b"\n", prepare: &|_| () }.ratio(5);
        println!("churn, {name}: {ratio:.3}");
    }
    println!("{}", completeness(&lab));
}

type Preloads = [std::path::PathBuf; 2];

fn instructions(lab: &Lab, preloads: &Preloads) {
    const PAIRS: u32 = 100_000;

    lab.build("workloads/pairs.cpp");
    for (kind, name) in [("malloc", "malloc and free"), ("new", "new and delete")] {
        let count = |preload, pairs: u32| {
            let script = format!("LD_PRELOAD=$1 valgrind --tool=callgrind ./pairs {kind} {pairs}");
            let log = lab.shell(&script).arg(preload).succeed().stderr;
            log.split_once("Collected : ").unwrap().1.lines().next().unwrap().parse::<f64>().unwrap()
        };
        let [with, without] =
            preloads.each_ref().map(|it| (count(it, 2 * PAIRS) - count(it, PAIRS)) / f64::from(PAIRS));
        println!("{name}: {:.1} more instructions", with - without);
    }
}

fn start_up(lab: &Lab, preloads: &Preloads) {
    lab.build("workloads/spawn.c");
    for (name, variable, program) in
        [("start-up and exit", "CHILD_PRELOAD", "/bin/true"), ("fork and exit", "LD_PRELOAD", "")]
    {
        let microseconds = |preload| {
            let said = lab
                .command("./spawn")
                .args(program.split_whitespace())
                .env(variable, preload)
                .succeed()
                .stdout;
            said.trim().parse::<f64>().unwrap()
        };
        let more = median((0..5).map(|_| microseconds(&preloads[0]) - microseconds(&preloads[1])));
        println!("{name}: {:.2} ms more", more / 1e3);
    }
}

fn memory(lab: &Lab) {
    let mut puppets = [lab.puppet("auto", "ring"), lab.bare_puppet("")];
    let mut step = |name: &str, order: &str, repeats: usize| {
        for _ in 0..repeats {
            puppets.iter_mut().for_each(|puppet| _ = puppet.order(order));
        }
        let [with, without] = puppets.each_ref().map(|puppet| mebibytes(puppet.pid(), "VmRSS"));
        println!("{name}: {:.2} MiB more than {without:.0} MiB", with - without);
    };
    step("resident at the start", "churn 1", 1);
    step("with 1,000 stacks", "stacks 1000", 100);
    step("with a small heap", "leak 6400 1000", 10);
    step("once the ring has gone round", &format!("churn {}", 1000 * MIB), 3000);
    step("with a large heap", "leak 400000 1000", 10);
}
