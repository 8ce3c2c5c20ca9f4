//! Everything about unwinding that depends on the processor.

mod learn;
mod rule;

pub use learn::{Cache, learn};
pub use rule::{Registers, is_signal_return};
