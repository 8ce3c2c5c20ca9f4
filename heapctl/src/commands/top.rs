use anyhow::Result;
use heapd_profile::top::Order;

use crate::input::Source;
use crate::question::{Figures, Question, SOURCE_HELP};
use crate::views::ranking::Ranking;

/// Rank functions, lines, modules or stacks by the memory that they hold
#[derive(clap::Args)]
#[command(after_help = "flat is what was allocated right there, and cum adds all that was called from there.

Examples:
  heapctl top app.pftrace
  heapctl top 4242 --by line -n 5
  heapctl top app.pb.gz --profile allocs --cum --focus '^parse'
  heapctl top new.pftrace --base old.pftrace --json")]
pub struct Top {
    #[arg(help = SOURCE_HELP)]
    source: Source,
    /// Subtract this profile
    #[arg(long, value_name = "SOURCE")]
    base: Option<Source>,
    /// Sort by cum, not by flat
    #[arg(long, alias = "cumulative")]
    cum: bool,
    #[command(flatten)]
    ranking: Ranking,
    #[command(flatten)]
    figures: Figures,
    #[command(flatten)]
    question: Question,
}

impl Top {
    pub fn run(self) -> Result<()> {
        let order = if self.cum { Order::Cumulative } else { Order::Flat };
        let sources = (&self.source, self.base.as_ref());
        self.question.ask(sources, self.figures.measure(), |answer| self.ranking.print(answer, order))
    }
}
