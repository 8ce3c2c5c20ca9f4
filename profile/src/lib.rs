//! The one profile model. Every reader makes it, and every writer and analysis is a function of it.

#![forbid(unsafe_code)]

pub mod blame;
pub mod health;
mod model;
pub mod perfetto;
pub mod pprof;
mod table;
pub mod text;

pub use model::{Clock, Frame, Line, Module, Process, Sample, Totals};
