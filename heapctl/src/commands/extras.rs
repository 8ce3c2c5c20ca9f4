use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Result, anyhow};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Heapctl;
use crate::server::Heapd;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Zsh, "zsh/vendor-completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
];

/// Write the man pages, and completions for bash, zsh and fish
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  heapctl extras ~/.local/share")]
pub struct Extras {
    /// It is laid out like /usr/share
    dir: PathBuf,
}

impl Extras {
    pub fn run(self) -> Result<()> {
        let written = [Heapctl::command(), Heapd::command()].into_iter().try_for_each(|it| self.write(it));
        written.map_err(|error| {
            anyhow!("cannot write to {}: {error}; choose another directory", self.dir.display())
        })
    }

    fn write(&self, mut command: clap::Command) -> io::Result<()> {
        let make = |name: &str| fs::create_dir_all(self.dir.join(name)).map(|()| self.dir.join(name));
        clap_mangen::generate_to(command.clone(), make("man/man1")?)?;
        let name = command.get_name().to_owned();
        for (shell, dir) in COMPLETIONS {
            clap_complete::generate_to(shell, &mut command, &name, make(dir)?)?;
        }
        Ok(())
    }
}
