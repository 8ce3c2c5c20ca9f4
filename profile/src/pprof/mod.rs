//! pprof profiles. `docs/formats.md` describes what is in ours.

mod read;
mod write;

pub(crate) use read::read;
pub use write::write;
