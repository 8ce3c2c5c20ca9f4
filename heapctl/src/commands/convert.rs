use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use heapd_profile::text::{counted, printable};
use heapd_profile::{Process, perfetto};
use indexmap::{IndexMap, IndexSet};

use crate::arguments::Profile;
use crate::output::{self, Format};

const MAX_LISTED_PIDS: usize = 10;

/// Turn a trace into pprof, with the last dump of each process
#[derive(clap::Args)]
pub struct Convert {
    /// A trace from `heapctl run` or `heapctl dump`
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// A .pb.gz file for all processes, labelled by pid, or a directory for one file each
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Take only this process
    #[arg(long)]
    pid: Option<u32>,
    /// What pprof opens on
    #[arg(long, value_enum, default_value_t)]
    profile: Profile,
}

impl Convert {
    pub fn run(self) -> Result<()> {
        let processes = self.read()?;
        let format = Format::of(&self.output).unwrap_or(Format::Pprof);
        let closing = if output::is_directory(&self.output) {
            let files = counted(self.write_each(processes)? as u64, "pprof file");
            printable(&format!("Wrote {files} to {}", self.output.display())).into_owned()
        } else {
            self.write(&processes, format, &self.output)?;
            format.announce(&self.output)
        };
        Ok(writeln!(io::stderr(), "{closing}")?)
    }

    fn read(&self) -> Result<Vec<Process>> {
        let name = self.input.display();
        let trace = std::fs::read(&self.input)
            .map_err(|error| anyhow!("cannot read {name}: {error}; name a .pftrace file"))?;
        let mut processes = perfetto::read(&trace).map_err(|error| anyhow!("cannot read {name}: {error}"))?;
        if let Some(pid) = self.pid {
            let pids: IndexSet<u32> = processes.iter().map(|process| process.pid).collect();
            if !pids.contains(&pid) {
                let pids: Vec<String> = pids.iter().take(MAX_LISTED_PIDS).map(u32::to_string).collect();
                bail!("{name} has no process {pid}; choose one that it has, such as {}", pids.join(", "));
            }
            processes.retain(|process| process.pid == pid);
        }
        Ok(processes)
    }

    /// The programs that one pid has run share a file. Returns the number of files.
    fn write_each(&self, processes: Vec<Process>) -> Result<usize> {
        std::fs::create_dir_all(&self.output).map_err(|error| {
            anyhow!("cannot make {}: {error}; choose another place with -o", self.output.display())
        })?;
        let mut by_pid = IndexMap::<u32, Vec<Process>>::new();
        processes.into_iter().for_each(|process| by_pid.entry(process.pid).or_default().push(process));
        for (&pid, images) in &by_pid {
            let name = Format::Pprof.file_name(images.last().map_or("", Process::name), pid);
            self.write(images, Format::Pprof, &self.output.join(name))?;
        }
        Ok(by_pid.len())
    }

    fn write(&self, processes: &[Process], format: Format, path: &Path) -> Result<()> {
        if path.canonicalize().is_ok_and(|path| self.input.canonicalize().is_ok_and(|input| input == path)) {
            bail!("{} is the input too; choose another name with -o", path.display());
        }
        output::save(path, |draft| format.write(processes, self.profile.into(), draft))
    }
}
