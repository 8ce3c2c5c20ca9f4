use clap::Parser;

fn main() -> std::process::ExitCode {
    heapctl::main("heapctl", || heapctl::commands::Heapctl::parse().run())
}
