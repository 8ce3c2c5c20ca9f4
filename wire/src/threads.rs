//! Finds a thread's stack without `pthread_getattr_np`, which allocates and locks.

use core::ops::Range;

/// The descriptor is larger than this in every version.
const SEARCHED_WORDS: u64 = 220;
/// Room for the descriptor and its alignment.
const TOP_BYTES: u64 = 8192;
const MIN_STACK_BYTES: u64 = 16384;

/// glibc puts a thread's descriptor at the top of its stack, and the stack's base and size side by side in
/// the descriptor, so they can be recognised. `read` is given only addresses of words in the descriptor.
/// The first thread has no such stack.
#[inline]
pub fn stack(descriptor: u64, read: impl Fn(u64) -> u64) -> Option<Range<u64>> {
    let word = |index: u64| read(descriptor.wrapping_add(8 * index));
    (0..SEARCHED_WORDS).find_map(|index| {
        let (base, end) = (word(index), word(index).checked_add(word(index + 1))?);
        let fits = base > 4096 && base < descriptor && end.wrapping_sub(descriptor) <= TOP_BYTES;
        (fits && end - base >= MIN_STACK_BYTES && end - base < base).then_some(base..descriptor)
    })
}
