//! Whether time or memory creep. Three churning hosts share one core: one bare, and two profiled.

use std::time::{Duration, Instant};

use heapd_tests::{Lab, Launch};

use crate::measure::{completeness, cpu_seconds, mebibytes};

const REPORTS: u32 = 10;

pub fn report(minutes: u64) {
    let lab = Lab::default();
    let heapd = lab.heapd();
    lab.build("workloads/churn.c");
    let mut hosts =
        ["", "LD_PRELOAD=$1", "LD_PRELOAD=$1 HEAPSHIM_INTERVAL=4k HEAPSHIM_WAIT=1"].map(|settings| {
            lab.shell(&format!("exec taskset -c 0 env GATED=1 {settings} ./churn"))
                .arg(lab.binary("libheapshim.so"))
                .start()
        });
    println!("minute    auto   4 KiB   MiB: auto  4 KiB  heapd");
    let (began, mut before) = (Instant::now(), [0.0; 3]);
    for report in 1..=REPORTS {
        while began.elapsed() < Duration::from_secs(60 * minutes) * report / REPORTS {
            hosts.iter_mut().for_each(|host| host.send("\n"));
            hosts.iter_mut().for_each(|host| assert_eq!(host.line(), "done"));
        }
        let now = hosts.each_ref().map(|host| cpu_seconds(host.pid()));
        let [auto, fine] = [1, 2].map(|index| (now[index] - before[index]) / (now[0] - before[0]));
        let [a, b, c] = [&hosts[1], &hosts[2], &heapd].map(|it| mebibytes(it.pid(), "VmRSS"));
        println!("{:6}{auto:8.3}{fine:8.3}{a:12.1}{b:7.1}{c:7.1}", began.elapsed().as_secs() / 60);
        before = now;
    }
    println!("{}", completeness(&lab));
}
