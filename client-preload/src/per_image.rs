//! State that belongs to one process image.
//!
//! The kernel zeroes it in a child, whether that came from `fork` or from a raw `clone`, and whatever
//! other threads were doing to it. Zero means "not recording, and no block is sampled".

use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use heapd_wire::Word;
use heapd_wire::record::MAX_MODULES;

use crate::filter::Filter;
use crate::sandbox::Permit;
use crate::sys;

#[repr(C, align(4096))]
pub struct PerImage {
    pub filter: Filter,
    /// The recording's memory, or null.
    pub memory: AtomicPtr<Word>,
    pub has_ring: AtomicBool,
    /// The setbacks that the socket transport has caught up with.
    pub settled: AtomicU64,
    /// While the daemon's progress is one below this, waiting for it has proved useless.
    pub gave_up_at: AtomicU64,
    pub reported_modules: [AtomicBool; MAX_MODULES],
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
