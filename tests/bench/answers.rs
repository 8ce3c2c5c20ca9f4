//! `heapctl` beside Go's pprof, on a profile of 100,000 stacks.

use heapd_tests::{Lab, Launch, readers, synthetic};

const ROUNDS: usize = 5;

pub fn report() {
    let lab = Lab::default();
    synthetic::write(&lab.path("large.pb.gz"), 100_000);
    lab.ask("convert large.pb.gz -o large.pftrace");
    println!("{:40}{:>8}{:>8}", "100,000 stacks", "s", "MiB");
    for command in [
        "heapctl top large.pb.gz",
        "heapctl top large.pftrace",
        "pprof -top large.pb.gz",
        "heapctl flame large.pb.gz",
        "heapctl flame --folded large.pb.gz",
        // Its flame graph is a page of its server. This is the same data as text.
        "pprof -traces large.pb.gz",
        "heapctl report large.pb.gz",
    ] {
        let round = |_| {
            lab.shell(&format!("PATH=$1:$PATH /usr/bin/time -o cost -f '%e %M' {command} > /dev/null"))
                .arg(readers::path(""))
                .succeed();
            let cost: Vec<f64> = lab.read("cost").split_whitespace().map(|it| it.parse().unwrap()).collect();
            (cost[0], cost[1] / 1024.0)
        };
        let mut costs: Vec<(f64, f64)> = (0..ROUNDS).map(round).collect();
        costs.sort_by(|a, b| a.0.total_cmp(&b.0));
        println!("{command:40}{:8.2}{:8.0}", costs[ROUNDS / 2].0, costs[ROUNDS / 2].1);
    }
    let script = "return page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now())))))";
    let milliseconds = readers::browse(&lab.path("report.html"), script, "").as_f64().unwrap();
    println!(
        "The report has {:.1} MB, and is drawn in {:.2} s",
        lab.read("report.html").len() as f64 / 1e6,
        milliseconds / 1e3
    );
}
