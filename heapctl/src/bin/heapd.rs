use clap::Parser;

fn main() -> std::process::ExitCode {
    heapctl::main("heapd", || heapctl::server::Heapd::parse().run())
}
