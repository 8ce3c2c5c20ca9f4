use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use heapd_profile::perfetto;

use crate::arguments::Profile;
use crate::client::Client;
use crate::output::{self, Format};
use crate::summary::Summary;

/// Save the profile of a process that heapd records, or has recorded
#[derive(clap::Args)]
pub struct Dump {
    pid: u32,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    client: Client,
}

impl Dump {
    pub fn run(self) -> Result<()> {
        self.destination.save(&self.client.dump(self.pid)?, None)
    }
}

#[derive(clap::Args)]
pub struct Destination {
    /// A Perfetto trace, or pprof if it ends in .pb.gz; - is stdout [default: NAME.PID.pftrace]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// What pprof opens on
    #[arg(long, value_enum, default_value_t)]
    profile: Profile,
}

impl Destination {
    /// Writes a trace from heapd, and sums it up. `stem` takes the place of the default `NAME.PID`.
    pub fn save(self, trace: &[u8], stem: Option<&str>) -> Result<()> {
        let processes = perfetto::read(trace).context("cannot read heapd's answer")?;
        let process = &processes[0];
        let path = self.output.or(stem.map(|stem| format!("{stem}.pftrace").into()));
        let path = path.unwrap_or_else(|| Format::Perfetto.file_name(process.name(), process.pid));
        let format = Format::of(&path).unwrap_or(Format::Perfetto);
        output::save(&path, |draft| match format {
            Format::Perfetto => draft.write_all(trace),
            Format::Pprof => format.write(&processes, self.profile.into(), draft),
        })?;
        Ok(writeln!(io::stderr(), "{}{}", Summary::of(process), format.announce(&path))?)
    }
}
