//! How long `heapctl attach` takes, and how long it holds a thread of the target.

use std::time::Instant;

use heapd_tests::{Lab, Launch};

const ROUNDS: usize = 50;
const TARGETS: [(&str, &str); 4] = [
    ("idle", "exec ./puppet"),
    ("busy in malloc and dlopen", "exec ./busy"),
    ("python", "exec python3 -uc 'import ssl, sqlite3; print(\"done\"); input()'"),
    ("node", "exec node -e 'console.log(\"done\"); process.stdin.resume()'"),
];

pub fn report() {
    let Some((lab, _heapd)) = Lab::for_tracing() else { return };
    lab.build("programs/puppet.c");
    lab.build("programs/busy.c");
    println!("{:27}{:>20}{:>20}", "first attach, ms", "whole: median, max", "held: median, max");
    for (name, script) in TARGETS {
        let round = |_| {
            let target = lab.shell(script).ready();
            let began = Instant::now();
            let said = lab.heapctl(&format!("attach {}", target.pid())).succeed().stderr;
            let held = said.split_once("thread for ").unwrap().1.split(' ').next().unwrap();
            (began.elapsed().as_secs_f64() * 1e3, held.parse::<f64>().unwrap())
        };
        let (whole, held): (Vec<f64>, Vec<f64>) = (0..ROUNDS).map(round).unzip();
        let cells = [whole, held].map(|mut times| {
            times.sort_by(f64::total_cmp);
            format!("{:14.1}{:6.1}", times[ROUNDS / 2], times[ROUNDS - 1])
        });
        println!("{name:27}{}", cells.concat());
    }
}
