//! Real software gives the same results under the shim, at a fine interval.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use heapd_tests::{Lab, Launch, Run, assert_has};
use nix::sys::signal::Signal;

fn assert_recorded(run: &Run, name: &str, processes: usize) {
    let named =
        run.processes.iter().filter(|process| process.name().contains(name) && process.health.samples > 0);
    assert!(named.count() >= processes, "{}", run.finished.stderr);
    assert_has(&run.finished.stderr, "; 0 dropped");
}

/// Each test's own verdict.
fn python_verdicts(lab: &Lab, through: &str) -> Vec<String> {
    let suites = "test_threading test_thread test_subprocess test_fork1 test_wait4 test_signal test_ctypes";
    // Those left out wait on timers for most of a minute, or depend on the machine's load.
    let left_out = "-i 'Stress*' -i 'Itimer*' -i 'Siginterrupt*' -i 'ProcessTestCaseNoPoll' -i '*imeout*'";
    let script = format!(
        "{through} /usr/bin/python3 -m test -j4 --junit-xml results.xml {left_out} {suites} >&2
        /usr/bin/python3 -c \"$1\""
    );
    let report = "import xml.etree.ElementTree as x
for case in x.parse('results.xml').iter('testcase'):
    print(case.get('name'), [it.tag for it in case if it.tag in ('skipped', 'failure', 'error')])";
    let output = lab.shell(&script).arg(report).env("PYTHONMALLOC", "malloc").succeed().stdout;
    let mut verdicts: Vec<String> = output.lines().map(String::from).collect();
    verdicts.sort();
    verdicts
}

#[test]
fn cpythons_own_tests() {
    let lab = Lab::default();
    let alone = python_verdicts(&lab, "");
    assert!(alone.len() > 800, "{}", alone.len());
    let _heapd = lab.heapd();
    assert_eq!(python_verdicts(&lab, "LD_PRELOAD=$(heapctl shim) HEAPSHIM_INTERVAL=4k"), alone);
    assert!(lab.heapctl("ps --all").succeed().stdout.matches("python3").count() > 100);
}

#[test]
fn nginx_with_workers_under_load() {
    let lab = Lab::default();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let page = "0123456789abcdef".repeat(4096);
    lab.write("page", &page);
    let temporary =
        ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"].map(|it| format!("{it}_temp_path temp;"));
    let server = format!("access_log off; {} server {{ listen {address}; root .; }}", temporary.concat());
    let general = "daemon off; worker_processes 2; pid nginx.pid; error_log stderr notice; events {}";
    lab.write("nginx.conf", format!("{general} http {{ {server} }}"));
    let mut nginx =
        lab.run_command("--interval 4k /usr/sbin/nginx -e stderr -c nginx.conf -p").arg(lab.path("")).start();
    nginx.await_log("start worker processes");

    let fetch = || {
        let (mut connection, mut response) = (TcpStream::connect(address).unwrap(), String::new());
        connection.write_all(b"GET /page HTTP/1.0\r\n\r\n").unwrap();
        connection.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.1 200") && response.ends_with(&page));
    };
    let load = || {
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..250).for_each(|_| fetch()))))
    };
    load();
    nginx.signal(Signal::SIGHUP);
    (0..2).for_each(|_| _ = nginx.await_log("exited with code 0"));
    load();
    nginx.signal(Signal::SIGQUIT);
    let run = lab.read_run(nginx.finish().expect_success());
    assert!(!run.finished.stderr.contains("[alert]"), "{}", run.finished.stderr);
    assert_recorded(&run, "nginx", 5);
}

#[test]
fn git() {
    let lab = Lab::default();
    lab.write(
        "history",
        r#"set -e; rm -rf one two
        export GIT_CONFIG_GLOBAL=/dev/null GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@example.com,DATE='@1 +0000'}
        git init -q -b main one; cd one
        for i in $(seq 20); do seq $i 9999 > file$((i % 5)); git add .; git commit -qm "Step $i"; done
        git gc -q --aggressive; git clone -q --no-local . ../two; cd ../two
        git fsck; git rev-parse HEAD; git log -p | cksum; git blame file0 | cksum"#,
    );
    let run = lab.run("--interval 4k bash history");
    assert_eq!(run.finished.stdout, lab.shell("bash history").succeed().stdout);
    assert_recorded(&run, "git", 40);
}

#[test]
fn a_cargo_build() {
    let lab = Lab::default();
    lab.write(
        "Cargo.toml",
        "package = { name = 'shop', edition = '2024' }\nbin = [{ name = 'shop', path = 'shop.rs' }]",
    );
    lab.write("build.rs", "fn main() {}");
    std::fs::copy(heapd_tests::asset("programs/shop.rs"), lab.path("shop.rs")).unwrap();
    lab.write(
        "build",
        "set -e; rm -rf out; cargo build -q --release --offline --target-dir out; cksum out/release/shop",
    );
    let run = lab.run("--interval 4k sh build");
    assert_eq!(run.finished.stdout, lab.shell("sh build").succeed().stdout);
    assert_recorded(&run, "cargo", 1);
}
