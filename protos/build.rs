//! Compiles the schemas with protox, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let schemas =
        ["attach.proto", "control.proto", "journal.proto", "perfetto.proto", "pprof.proto", "symbols.proto"];
    Ok(prost_build::compile_fds(protox::compile(schemas, ["proto"])?)?)
}
