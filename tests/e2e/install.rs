//! What the built files ask of a system, and what comes with them.

use heapd_tests::{Lab, Launch, assert_has};

#[test]
fn the_shim_needs_only_a_libc_as_old_as_the_manual_says() {
    let lab = Lab::default();
    let read = |script: &str| lab.shell(script).arg(lab.binary("libheapshim.so")).succeed().stdout;
    let needed = read("objdump -p \"$1\" | awk '$1 == \"NEEDED\" { print $2 }'");
    assert!(needed.lines().all(|library| library == "libc.so.6"), "{needed}");
    let versions = read("objdump -p \"$1\" | grep -oP 'GLIBC_\\K\\S+' || true");
    for version in versions.lines() {
        assert!(
            Vec::from_iter(version.split('.').map(|part| part.parse::<u32>().unwrap())) <= vec![2, 17],
            "{version}"
        );
    }
    // Only weak ones, which may be absent.
    let imports = read("nm -Du \"$1\"");
    assert!(
        imports.lines().count() > 0 && imports.lines().all(|line| line.trim().starts_with(['w', 'v'])),
        "{imports}"
    );
    assert_has(include_str!("../../docs/install.md"), "glibc 2.17");
}

#[test]
fn man_reads_the_pages_and_bash_completes_a_command() {
    let lab = Lab::default();
    lab.ask("extras share");
    let man = lab.shell("MANWIDTH=120 man --warnings -M share/man heapd heapctl heapctl-top").succeed();
    assert_eq!(man.stderr, "");
    ["--state-dir", "heapctl-doctor(1)", "--focus"].iter().for_each(|part| assert_has(&man.stdout, part));
    let script =
        "source share/bash-completion/completions/heapctl.bash; COMP_WORDS=(heapctl top --foc) COMP_CWORD=2
        _heapctl heapctl --foc top; echo ${COMPREPLY[@]}";
    assert_eq!(lab.shell(script).succeed().stdout, "--focus\n");
    lab.heapctl("extras /proc/none").finish().expect_error(2, "cannot write");
}
