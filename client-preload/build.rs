//! Tells `heapctl`'s build script where this crate's source lies, so that it can build the library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
}
