//! The `heapctl` and `heapd` programs. This library is their shared code, and has no stable API.

mod arguments;
mod client;
pub mod commands;
mod doctor;
mod input;
mod launch;
mod output;
mod program;
mod progress;
mod provenance;
mod question;
pub mod server;
mod session;
mod shim;
mod signals;
mod sockets;
mod summary;
mod targets;
mod token;
mod views;
mod watch;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use heapd_profile::text::printable;

/// The exit status of every failure of our own.
const FAILURE: u8 = 2;

/// Runs `work` as the program `name`, unless this process was started to be one of its helpers.
pub fn main(name: &str, work: impl FnOnce() -> anyhow::Result<ExitCode>) -> ExitCode {
    if let Some(status) = heapd_daemon::serve_if_asked(shim::LIBRARY).or_else(launch::serve_if_asked) {
        return status;
    }
    work().unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        complain(name, &error);
        error.downcast_ref::<program::Unfit>().map_or(FAILURE, program::Unfit::exit_status).into()
    })
}

fn status(is_success: bool) -> ExitCode {
    if is_success { ExitCode::SUCCESS } else { FAILURE.into() }
}

fn complain(name: &str, error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "{name}: {}", printable(&format!("{error:#}")));
}
