//! Everything that depends on the processor.

mod cpu;
mod learn;
mod rule;
#[cfg(feature = "preload")]
mod strings;

pub use cpu::*;
pub use learn::{Cache, learn};
pub use rule::{Registers, Rule, Step};
