//! Decides which allocations are sampled, by the model of [`heapd_wire::sampling`].
//!
//! Each thread counts down the bytes to its next sampled one. The hooks do the subtraction
//! ([`crate::arch::count_down`]) and come here when it runs out.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use heapd_wire::identity::mix;
use heapd_wire::sampling::countdown_bytes;

use crate::thread::{self, Thread};

/// How often a thread that is not recording looks whether it should be.
const DORMANT_BYTES: u64 = 16 << 20;

/// Gives each thread and each fork its own stream of random numbers.
static SEEDS: AtomicU64 = AtomicU64::new(0);

/// Starts this thread over, in a process whose streams now derive from `entropy` too.
pub fn reseed(entropy: u64) {
    SEEDS.store(mix(SEEDS.load(Relaxed), entropy), Relaxed);
    let thread = thread::current();
    thread.random.set(0);
    thread.interval_bytes.set(0);
    thread.countdown_bytes.set(0);
}

/// Keeps the children of one parent apart.
pub fn before_fork() {
    SEEDS.fetch_add(1, Relaxed);
}

/// The countdown ran out on a block of `size_bytes`. Draws the next one with `next_interval_bytes`,
/// which is `None` if nothing is recording. If the block is sampled, returns the interval that picked it.
#[inline]
pub fn expire(size_bytes: u64, next_interval_bytes: Option<u64>) -> Option<u64> {
    let thread = thread::current();
    let Some(next) = next_interval_bytes else {
        thread.interval_bytes.set(0);
        thread.countdown_bytes.set(DORMANT_BYTES);
        return None;
    };
    let mut picked_with = thread.interval_bytes.replace(next);
    if picked_with == 0 {
        // That countdown was not random, so the block gets its fair chance now.
        let countdown = countdown_bytes(random(thread), next);
        if size_bytes < countdown {
            thread.countdown_bytes.set(countdown - size_bytes);
            return None;
        }
        picked_with = next;
    }
    thread.countdown_bytes.set(countdown_bytes(random(thread), next));
    Some(picked_with)
}

/// SplitMix64.
#[inline]
fn random(thread: &Thread) -> u64 {
    let state = match thread.random.get() {
        0 => mix(mix(0, SEEDS.fetch_add(1, Relaxed)), 0),
        state => state.wrapping_add(0x9e37_79b9_7f4a_7c15),
    };
    thread.random.set(state);
    let bits = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
