//! pprof profiles. `docs/formats.md` describes what is in ours.

mod write;

pub use write::write;

/// The sample type that pprof opens on. The data is the same in each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    /// What is live.
    #[default]
    Heap,
    /// All that was allocated.
    Allocs,
}
