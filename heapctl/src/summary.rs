//! The few lines that tell what a profile holds.

use std::fmt::{self, Display, Formatter};

use foldhash::HashMap;
use heapd_profile::text::{bytes, counted};
use heapd_profile::{Line, Measure, Process, Totals, blame};

use crate::provenance::Provenance;
use crate::views::words;

/// This many call sites by live bytes, and this many by allocated bytes.
const TOP_SITES: usize = 5;

#[derive(Default)]
pub struct Summary {
    pub provenance: Provenance,
    totals: Totals,
    sites: HashMap<Line, Totals>,
}

impl Summary {
    pub fn of(process: &Process) -> Self {
        let mut summary = Self::default();
        summary.add(process);
        summary
    }

    pub fn add(&mut self, process: &Process) {
        self.provenance.add(process);
        self.totals += process.totals();
        blame::add_call_sites(process, &mut self.sites);
    }

    fn heading(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(
            out,
            "{}: {} live{}, of {} allocated in {}",
            self.provenance.who(),
            words::estimate(self.totals.estimate(Measure::InuseSpace), Measure::InuseSpace),
            if self.provenance.is_any_running { "" } else { " at the end" },
            bytes(self.totals.allocated_bytes),
            counted(self.totals.allocated_blocks, "block"),
        )?;
        writeln!(out, "{}", self.provenance.basis())
    }

    fn top_sites(&self, out: &mut Formatter) -> fmt::Result {
        let mut sites: Vec<_> = self
            .sites
            .iter()
            .map(|(line, totals)| (totals.live_bytes(), totals.allocated_bytes, words::site(line)))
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
                writeln!(out, "{:>10} {:>10}  {site}", bytes(live), bytes(allocated))?;
            }
        }
        writeln!(out)
    }
}

impl Display for Summary {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if !self.provenance.is_empty() {
            self.heading(out)?;
            self.top_sites(out)?;
        }
        let remarks = [self.provenance.warnings(), self.provenance.notes()].concat();
        remarks.iter().try_for_each(|remark| writeln!(out, "{remark}"))
    }
}
