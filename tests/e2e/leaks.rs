//! `leaks` tells what keeps growing from what only looks so, and `top --temporary` finds what dies young.

use heapd_tests::profiles::{row, words};
use heapd_tests::{Lab, Launch, assert_has, poll};
use serde_json::Value;

const LEAKING: &str =
    "steady error-path growing-map doubling-vector bursts late-leak mappings behind-wrapper";
const HARMLESS: &str =
    "slow-warm-up bounded-queue filling-cache fast-sawtooth slow-sawtooth late-spike reload changing-load";
const SEEDS: usize = 5;

/// Each run's shape and seed, and what `leaks` says of it.
fn diagnose(shapes: &str) -> Vec<(String, Value)> {
    let lab = Lab::default();
    lab.build("programs/growth.cpp");
    let mut found = Vec::new();
    for seed in 1..=SEEDS {
        lab.write(
            "all",
            format!("for shape in {shapes}; do ./growth $shape {seed} & echo $! $shape; done; wait"),
        );
        let started =
            lab.run_command("--interval 4k sh all").env("HEAPSHIM_SEED", seed.to_string()).succeed();
        for (pid, shape) in started.stdout.lines().map(|line| line.split_once(' ').unwrap()) {
            found.push((format!("{shape} {seed}"), lab.json(&format!("leaks run.pftrace --pid {pid}"))));
        }
    }
    assert_eq!(found.len(), SEEDS * shapes.split(' ').count());
    found
}

fn is_culprit(leak: &Value) -> bool {
    let is_it = |frame: &Value| frame["function"].as_str().unwrap().starts_with("culprit::");
    leak["stack"].as_array().is_some_and(|stack| stack.iter().take(2).any(is_it))
}

#[track_caller]
fn assert_95_in_100(runs: Vec<(String, Value)>, is_right: impl Fn(&Value) -> bool) {
    let wrong: Vec<String> =
        runs.iter().filter(|run| !is_right(&run.1)).map(|(name, it)| format!("{name}: {it}")).collect();
    println!("{} of {} wrong\n{}", wrong.len(), runs.len(), wrong.join("\n"));
    assert!(20 * wrong.len() <= runs.len());
}

#[test]
fn the_leak_ranks_first() {
    assert_95_in_100(diagnose(LEAKING), |found| is_culprit(&found["leaks"][0]));
}

#[test]
fn warm_ups_caches_sawtooths_and_spikes_raise_no_alarm() {
    assert_95_in_100(diagnose(HARMLESS), |found| found["verdict"] != "leak");
}

#[test]
fn a_leak_comes_with_its_rate_and_ages_and_run_mentions_it() {
    let lab = Lab::default();
    let run = lab.run(&format!("--interval 4k {} steady 1", lab.build("programs/growth.cpp")));
    assert_has(&words(&run.finished.stderr, "ikely leak"), "culprit::lose");
    let found = lab.json("leaks run.pftrace");
    let (leak, seconds) = (&found["leaks"][0], found["seconds"].as_f64().unwrap());
    assert_eq!(found["leaks"].as_array().unwrap().len(), 1, "{found}");
    // 20 blocks of 128 bytes every 10 ms. Twice the interval is four standard deviations.
    let [value, low, high] =
        ["value", "low", "high"].map(|key| leak["bytes_per_hour"][key].as_f64().unwrap());
    assert!((value - 20.0 * 128.0 * 360_000.0).abs() < high - low && high - low < value, "{leak}");
    let [mean, oldest] = ["mean_age_seconds", "oldest_age_seconds"].map(|key| leak[key].as_f64().unwrap());
    assert!((1.5..seconds * 0.6).contains(&mean) && (3.5..seconds).contains(&oldest), "{leak}");
    assert_has(&lab.ask("leaks run.pftrace"), "1 likely leak");
    assert_eq!(lab.json("leaks run.pftrace --ignore culprit")["verdict"], "no leak");
}

#[test]
fn a_running_process_needs_no_earlier_dump() {
    let lab = Lab::default();
    let _heapd = lab.heapd();
    let mut puppet = lab.puppet("1", "ring");
    let found = poll(|| {
        let pid = puppet.order("leak 10 1000").pid();
        Some(lab.json(&format!("leaks {pid}"))).filter(|found| found["verdict"] == "leak")
    });
    assert_eq!(found["leaks"][0]["stack"][0]["function"], "puppet_leak");
}

#[test]
fn with_too_little_data_it_says_so() {
    let lab = Lab::with_service();
    assert_has(&lab.ask("leaks run.pftrace"), "too little data");
    assert_eq!(lab.json("leaks run.pftrace")["verdict"], "too little data");
    lab.ask("convert run.pftrace -o run.pb.gz");
    lab.heapctl("leaks run.pb.gz").finish().expect_error(2, "history");
}

#[test]
fn temporary_blocks_are_those_that_die_young() {
    let lab = Lab::default();
    lab.run(&format!("--interval 1 {} spike", lab.build("programs/lifetimes.c")));
    let table = lab.json("top run.pftrace --temporary");
    // A block that is live while its thread loses the core grows old.
    let young = row(&table, "scratch")["flat"]["value"].as_u64().unwrap();
    assert!((9900..=10_000).contains(&young), "{table}");
    assert_eq!(table["total"]["value"], young, "{table}");
}
