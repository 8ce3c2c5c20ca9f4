//! `heapctl`'s commands, one to a file.

mod attach;
mod convert;
mod detach;
mod dump;
mod ps;
mod run;
mod saved;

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
    Attach(attach::Attach),
    Detach(detach::Detach),
    Ps(ps::Ps),
    Dump(dump::Dump),
    Saved(saved::Saved),
    Convert(convert::Convert),
    /// Print the path of libheapshim.so, for LD_PRELOAD
    Shim,
}

impl Heapctl {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Run(run) => return run.run(),
            Command::Attach(attach) => return attach.run(),
            Command::Detach(detach) => return detach.run(),
            Command::Saved(saved) => saved.run()?,
            Command::Ps(ps) => ps.run()?,
            Command::Dump(dump) => dump.run()?,
            Command::Convert(convert) => convert.run()?,
            Command::Shim => writeln!(io::stdout(), "{}", crate::shim::path()?.display())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
