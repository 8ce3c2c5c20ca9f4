//! `heapctl`'s commands, one to a file.

mod convert;
mod dump;
mod ps;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

/// Finds out which lines of a program hold its heap memory.
#[derive(clap::Parser)]
#[command(name = "heapctl", version, max_term_width = 100)]
pub struct Heapctl {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Run(run::Run),
    Ps(ps::Ps),
    Dump(dump::Dump),
    Convert(convert::Convert),
    /// Print the path of libheapshim.so, for LD_PRELOAD
    Shim,
}

impl Heapctl {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Run(run) => return run.run(),
            Command::Ps(ps) => ps.run()?,
            Command::Dump(dump) => dump.run()?,
            Command::Convert(convert) => convert.run()?,
            Command::Shim => writeln!(io::stdout(), "{}", crate::shim::path()?.display())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
