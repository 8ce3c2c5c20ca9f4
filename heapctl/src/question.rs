//! What the commands that answer from a profile have in common: the profile, a sample type and a filter.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use heapd_profile::stacks::{Filter, Stacks};
use heapd_profile::suppressions::Suppressions;
use heapd_profile::text::printable;
use heapd_profile::{Measure, Profile};
use regex::Regex;

use crate::arguments;
use crate::input::{Input, Source, Symbols};
use crate::provenance::Provenance;

pub const SOURCE_HELP: &str =
    "A Perfetto trace or pprof file (- is stdin), a pid that heapd records, or a URL";

#[derive(clap::Args)]
#[command(next_help_heading = "Figures")]
pub struct Figures {
    /// What is live, or all that was allocated [default: as the file says, else heap]
    #[arg(long, value_enum)]
    profile: Option<arguments::Profile>,
    /// One of the four sample types
    #[arg(long, value_name = "TYPE", value_parser = measure(), conflicts_with = "profile", aliases = ["sample-index", "sample_index"])]
    sample_type: Option<Measure>,
}

impl Figures {
    pub fn measure(&self) -> Option<Measure> {
        self.sample_type.or(self.profile.map(Measure::from))
    }
}

fn measure() -> impl TypedValueParser<Value = Measure> {
    let named =
        |name: String| Measure::ALL.into_iter().find(|measure| measure.name() == name).unwrap_or_default();
    PossibleValuesParser::new(Measure::ALL.map(Measure::name)).map(named)
}

#[derive(clap::Args)]
#[command(next_help_heading = "Stacks")]
pub struct Question {
    /// Keep only stacks with a function that matches, or a file or module whose whole name does
    #[arg(long, value_name = "REGEX", value_parser = arguments::pattern)]
    focus: Option<Regex>,
    /// Leave out such stacks
    #[arg(long, value_name = "REGEX", value_parser = arguments::pattern)]
    ignore: Option<Regex>,
    /// Leave out the stacks that this file names, with one pattern to a line as for LeakSanitizer
    #[arg(long, value_name = "FILE")]
    suppressions: Option<PathBuf>,
    /// Show the frames of the C, C++ and Rust standard libraries too
    #[arg(long)]
    keep_library: bool,
    #[command(flatten)]
    pub input: Input,
}

pub struct Answer {
    pub profile: Profile,
    pub filter: Filter,
    pub stacks: Stacks,
    pub measure: Measure,
    pub provenance: Provenance,
    pub symbols: Symbols,
}

impl Question {
    pub fn filter(&self) -> Result<Filter> {
        Ok(Filter {
            focus: self.focus.clone(),
            ignore: self.ignore.clone(),
            suppressions: self.suppressions.as_deref().map(suppressions).transpose()?.unwrap_or_default(),
            keeps_library: self.keep_library,
        })
    }

    /// Has `present` show the answer, and then prints what is missing from it.
    pub fn ask<T>(
        &self,
        (source, base): (&Source, Option<&Source>),
        measure: Option<Measure>,
        present: impl FnOnce(&mut Answer) -> Result<T>,
    ) -> Result<T> {
        let (filter, mut symbols) = (self.filter()?, self.input.symbols(source));
        let mut profile = self.input.load(source, &mut symbols)?;
        let measure = measure.unwrap_or(profile.default_measure);
        require(&profile, source, measure)?;
        let base = base.map(|source| {
            self.input.load_base(source).and_then(|base| require(&base, source, measure).map(|()| base))
        });
        let base = base.transpose()?.map(|base| base.processes).unwrap_or_default();
        let (stacks, mut provenance) =
            (Stacks::new(&profile.processes, &base, &filter), Provenance::of(&profile.processes));
        for warning in base.iter().flat_map(|process| heapd_profile::health::faults(&process.health)) {
            provenance.warn("the base", warning);
        }
        profile.comments.iter_mut().for_each(|comment| *comment = printable(comment).into());
        let mut answer = Answer { profile, filter, stacks, measure, provenance, symbols };
        let result = present(&mut answer)?;
        let remarks = [answer.provenance.warnings(), answer.notes()].concat();
        let _ = remarks.iter().try_for_each(|remark| writeln!(io::stderr(), "{remark}"));
        Ok(result)
    }
}

impl Answer {
    /// The remarks that are no warnings, fit to print.
    pub fn notes(&self) -> Vec<String> {
        let comments =
            self.profile.comments.iter().take(10).map(|comment| format!("The file says: {comment}"));
        [self.provenance.notes(), self.symbols.failures(), comments.collect()].concat()
    }
}

pub fn require(profile: &Profile, source: &Source, measure: Measure) -> Result<()> {
    if !profile.measures.contains(&measure) {
        let names: Vec<&str> = profile.measures.iter().map(|measure| measure.name()).collect();
        bail!("{source} has no {}; ask for what it has, which is {}", measure.name(), names.join(" and "));
    }
    Ok(())
}

fn suppressions(path: &Path) -> Result<Suppressions> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        anyhow!("cannot read {}: {error}; name a UTF-8 text file with --suppressions", path.display())
    })?;
    Suppressions::parse(&text).map_err(|mistake| anyhow!("{}: {mistake}", path.display()))
}
