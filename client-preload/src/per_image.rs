//! State that belongs to one process image.
//!
//! The kernel zeroes it in a child, whether that came from `fork` or from a raw `clone`, and whatever
//! other threads were doing to it. Zero means "not recording, and no block is sampled".

use core::sync::atomic::{AtomicU16, AtomicU64, AtomicUsize};

use heapd_wire::record::MAX_MODULES;
use heapd_wire::slots::MAX_LEVELS;

use crate::filter::Filter;
use crate::pace::Pace;
use crate::sandbox::Permit;
use crate::sys;

#[repr(C)]
pub struct PerImage {
    pub tables: Tables,
    /// See [`crate::recording::Handle`].
    pub current: AtomicU64,
    /// Where rings have been mapped: by slot levels, then for even and odd generations.
    pub places: [[AtomicUsize; 2]; MAX_LEVELS as usize + 1],
    /// The setbacks that the socket transport has caught up with, and those that it has owned up to.
    pub settled: AtomicU64,
    pub announced: AtomicU64,
    /// While the daemon's progress is one below this, waiting for it has proved useless.
    pub gave_up_at: AtomicU64,
}

/// What is known about the current recording. A thread that still works for an earlier one can write
/// here at any time, so entries carry their recording's generation.
#[repr(C, align(4096))]
pub struct Tables {
    pub filter: Filter,
    pub pace: Pace,
    pub reported_modules: [AtomicU16; MAX_MODULES],
    /// By number.
    pub reported_heaps: [AtomicU16; 256],
    /// A cache of the hashes of stacks that the daemon has.
    pub reported_stacks: [AtomicU64; 1 << 14],
}

// SAFETY: every field is made of atomics, for which zero is valid.
pub static PER_IMAGE: PerImage = unsafe { core::mem::zeroed() };

/// Returns false if the kernel is too old (before 4.14), and recording would not be safe.
pub fn arm(permit: &Permit) -> bool {
    // SAFETY: the type's alignment makes it whole pages, and it starts out as zeros.
    unsafe { sys::wipe_on_fork(permit, &raw const PER_IMAGE as usize, size_of::<PerImage>()) }.is_ok()
}

/// Empties the tables, and gives their pages back. Locked pages stay as they are, which costs only time.
pub fn clear_tables(permit: &Permit) {
    // SAFETY: as in `arm`.
    let _ = unsafe { sys::wipe(permit, &raw const PER_IMAGE.tables as usize, size_of::<Tables>()) };
}
