//! The few lines that tell what a profile holds.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use foldhash::HashMap;
use heapd_profile::health::{self, Health, State};
use heapd_profile::text::{bytes, counted, printable};
use heapd_profile::{Line, Process, Totals, blame};
use indexmap::IndexMap;

/// This many call sites by live bytes, and this many by allocated bytes.
const TOP_SITES: usize = 5;
const MAX_FUNCTION_CHARS: usize = 60;
const MAX_WARNINGS: usize = 6;
const MAX_NAMED_MODULES: usize = 3;

#[derive(Default)]
pub struct Summary {
    /// Name and pid of each process image.
    images: Vec<(String, u32)>,
    health: Option<Health>,
    is_any_running: bool,
    totals: Totals,
    sites: HashMap<Line, Totals>,
    /// Each with the processes that it is about.
    warnings: IndexMap<String, Vec<String>>,
    /// Name and reason.
    bare_modules: BTreeSet<(String, String)>,
}

impl Summary {
    pub fn of(process: &Process) -> Self {
        let mut summary = Self::default();
        summary.add(process);
        summary
    }

    pub fn add(&mut self, process: &Process) {
        self.images.push((process.name().into(), process.pid));
        self.health =
            Some(self.health.take().map_or(process.health.clone(), |sum| health::sum(sum, &process.health)));
        self.is_any_running |= process.health.state() == State::Running;
        self.totals += process.totals();
        blame::add_call_sites(process, &mut self.sites);
        for warning in health::warnings(&process.health) {
            self.warn(&format!("{} {}", process.name(), process.pid), warning);
        }
        let bare = process
            .modules
            .iter()
            .filter_map(|module| Some((module.name().into(), module.missing_symbols.clone()?)));
        self.bare_modules.extend(bare);
    }

    pub fn warn(&mut self, about: &str, warning: String) {
        self.warnings.entry(warning).or_default().push(about.into());
    }

    fn heading(&self, out: &mut Formatter, health: &Health) -> fmt::Result {
        let who = match self.images.iter().map(|&(_, pid)| pid).collect::<BTreeSet<_>>().len() {
            1 => self.images.last().map(|(name, pid)| format!("{name} {pid}")).unwrap_or_default(),
            processes => format!("{processes} processes"),
        };
        let Totals { allocated_bytes, allocated_blocks, live_variance, .. } = self.totals;
        let error = match (1.96 * live_variance.sqrt()) as u64 {
            0 => String::new(),
            error => format!(" ± {}", bytes(error)),
        };
        writeln!(
            out,
            "{}: {}{error} live{}, of {} allocated in {}",
            printable(&who),
            bytes(self.totals.live_bytes()),
            if self.is_any_running { "" } else { " at the end" },
            bytes(allocated_bytes),
            counted(allocated_blocks, "block"),
        )?;
        writeln!(out, "{}", health::basis(health))
    }

    fn top_sites(&self, out: &mut Formatter) -> fmt::Result {
        let mut sites: Vec<_> = self
            .sites
            .iter()
            .map(|(line, totals)| (totals.live_bytes(), totals.allocated_bytes, site(line)))
            .collect();
        sites.sort_by(|a, b| b.cmp(a));
        let mut rest = sites.split_off(sites.iter().take(TOP_SITES).filter(|site| site.0 > 0).count());
        let mut allocated: Vec<u64> = self.sites.values().map(|totals| totals.allocated_bytes).collect();
        allocated.sort_by(|a, b| b.cmp(a));
        rest.retain(|site| site.1 >= allocated.get(TOP_SITES - 1).copied().unwrap_or(0));
        sites.extend(rest.into_iter().take(TOP_SITES));
        if !sites.is_empty() {
            writeln!(out, "\n{:>10} {:>10}  call site", "live", "allocated")?;
            for (live, allocated, site) in sites {
                writeln!(out, "{:>10} {:>10}  {}", bytes(live), bytes(allocated), printable(&site))?;
            }
        }
        writeln!(out)
    }

    fn remarks(&self, out: &mut Formatter) -> fmt::Result {
        // That one of many processes allocated little is no news.
        let is_news = |warning: &str| warning != health::NOTHING_SAMPLED || self.sites.is_empty();
        let warnings: Vec<_> = self.warnings.iter().filter(|(warning, _)| is_news(warning)).collect();
        for (warning, about) in warnings.iter().take(MAX_WARNINGS) {
            writeln!(out, "{}", printable(&format!("Warning: {}: {warning}", some_of(about, 1))))?;
        }
        if let Some(more @ 1..) = warnings.len().checked_sub(MAX_WARNINGS) {
            writeln!(out, "Warning: {more} more; `heapctl convert` puts them all in pprof's comments")?;
        }
        let mut by_reason = IndexMap::<&str, Vec<String>>::new();
        for (name, reason) in &self.bare_modules {
            by_reason.entry(reason).or_default().push(name.clone());
        }
        by_reason.iter().take(MAX_WARNINGS).try_for_each(|(reason, names)| {
            let note = format!("No symbols for {}: {reason}", some_of(names, MAX_NAMED_MODULES));
            writeln!(out, "{}", printable(&note))
        })
    }
}

impl Display for Summary {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if let Some(health) = &self.health {
            self.heading(out, health)?;
            self.top_sites(out)?;
        }
        self.remarks(out)
    }
}

fn site(line: &Line) -> String {
    let mut function: String = line.function.chars().take(MAX_FUNCTION_CHARS).collect();
    if function.len() < line.function.len() {
        function.push('…');
    }
    let file = std::env::current_dir()
        .ok()
        .and_then(|here| std::path::Path::new(&*line.file).strip_prefix(here).ok());
    match file.and_then(|file| file.to_str()).unwrap_or(&line.file) {
        "" => function,
        file => format!("{function}  {file}:{}", line.number),
    }
}

/// `a, b and 3 more`.
fn some_of(names: &[String], shown: usize) -> String {
    match names.split_at_checked(shown) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
