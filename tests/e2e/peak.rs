//! The heap at its highest moment.

use heapd_tests::profiles::row;
use heapd_tests::readers::{perfetto, pprof};
use heapd_tests::{Lab, Launch, MIB, assert_has};

#[test]
fn a_spike_between_dumps_is_the_peak() {
    let lab = Lab::default();
    lab.run(&format!("--interval 1 {} spike", lab.build("programs/lifetimes.c")));
    let table = lab.json("top run.pftrace --profile peak");
    assert_eq!(
        ["spike", "renew_base"].map(|it| row(&table, it)["flat"]["value"].as_u64()),
        [Some(64 * MIB), Some(8 * MIB)]
    );
    assert_eq!(table["total"]["value"], 72 * MIB);

    lab.ask("check run.pftrace --max-peak 72MiB --max-live 24MiB");
    let failed = lab.heapctl("check run.pftrace --max-peak 71MiB").finish();
    assert_eq!(failed.status.code(), Some(1));
    assert_has(&failed.stdout, "spike");

    lab.ask("convert run.pftrace --profile peak -o peak.pftrace");
    let [rows] = perfetto(&lab.path("peak.pftrace"), ["select sum(size) size from heap_profile_allocation"]);
    assert_eq!(rows[0]["size"], 72 * MIB);
    lab.ask("convert run.pftrace --profile peak -o peak.pb.gz");
    assert_has(&pprof(&lab.path("peak.pb.gz"), "-top"), "of 72MB total");
}

#[test]
fn a_spike_shows_at_the_default_interval() {
    let lab = Lab::default();
    lab.run(&format!("{} spike", lab.build("programs/lifetimes.c")));
    assert_eq!(row(&lab.json("top run.pftrace --profile peak"), "spike")["flat"]["value"], 64 * MIB);
}

/// How far the mean peak of a flat heap lies above the truth, in standard deviations of one estimate.
fn excess(mode: &str, runs: u32) -> f64 {
    const INTERVAL: f64 = 65536.0;
    let lab = Lab::default();
    let program = lab.build("programs/lifetimes.c");
    let peak = |seed: u32| {
        lab.run_command(&format!("--interval {INTERVAL} {program} {mode}"))
            .env("HEAPSHIM_SEED", seed.to_string())
            .succeed();
        lab.json("top run.pftrace --profile peak")["total"]["value"].as_f64().unwrap()
    };
    let (mean, truth) = ((1..=runs).map(peak).sum::<f64>() / f64::from(runs), (8 * MIB) as f64);
    (mean - truth) / (truth * INTERVAL).sqrt()
}

/// The highest of many estimates of a flat heap lies about three standard deviations too high.
#[test]
fn the_peak_of_a_flat_heap_is_not_biased_upwards() {
    const RUNS: u32 = 30;
    let excess = excess("flat-then-freed", RUNS);
    // The peak rests on half of the samples.
    assert!(excess.abs() < 4.0 * (2.0 / f64::from(RUNS)).sqrt(), "{excess}");
}

/// It is then the larger of two estimates with variances 2 and 1, which gives the moments below.
#[test]
fn a_peak_is_no_lower_than_the_present() {
    const RUNS: u32 = 150;
    let mean = (3.0 / std::f64::consts::TAU).sqrt();
    let (excess, variance) = (excess("flat", RUNS), 1.5 - mean * mean);
    assert!((excess - mean).abs() < 4.0 * (variance / f64::from(RUNS)).sqrt(), "{excess}");
}
