//! The slow path: what happens to a block that is sampled, from its allocation to its free.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use heapd_wire::record::{Alloc, Buffer, Free, Losses, StackBuilder};
use heapd_wire::sampling::{blocks_per_sample, bytes_per_sample};

use crate::lifecycle::MISSED_ALLOCATIONS;
use crate::per_image::PER_IMAGE;
use crate::pool::Pool;
use crate::recording::Recording;
use crate::{clock, sampler, thread, unwind};

pub static BUFFERS: Pool<Buffer, 128> = Pool::new();

/// Makes an allocation that the thread's countdown ran out on, and records it if it is sampled.
/// `allocate` returns the block's address, or 0. It may unwind.
#[inline(always)]
pub fn allocate(size_bytes: usize, allocate: impl FnOnce() -> usize) -> usize {
    let picked_with = draw(size_bytes as u64);
    let block = allocate();
    thread::current().last_block.set(block);
    if let Some(interval_bytes) = picked_with.filter(|_| block != 0) {
        record(block, size_bytes as u64, interval_bytes);
    }
    block
}

#[inline(never)]
fn draw(size_bytes: u64) -> Option<u64> {
    let interval_bytes = Recording::current().and_then(|recording| recording.interval_bytes());
    if interval_bytes.is_none() && !MISSED_ALLOCATIONS.load(Relaxed) {
        MISSED_ALLOCATIONS.store(true, Relaxed);
    }
    sampler::expire(size_bytes, interval_bytes)
}

#[inline(never)]
fn record(block: usize, size_bytes: u64, interval_bytes: u64) {
    let Some(recording) = Recording::current() else { return };
    if let Some(stale) = Held::take(block) {
        stale.report_freed();
        recording.count_losses(Losses { missed_frees: 1, ..Losses::default() });
    }
    if try_record(&recording, block, size_bytes, interval_bytes).is_none() {
        let dropped_bytes = bytes_per_sample(size_bytes, blocks_per_sample(size_bytes, interval_bytes));
        recording.count_losses(Losses { dropped_samples: 1, dropped_bytes, ..Losses::default() });
    }
}

#[inline(always)]
fn try_record(recording: &Recording, block: usize, size_bytes: u64, interval_bytes: u64) -> Option<()> {
    if !recording.may_have_room() {
        return None;
    }
    let stack = report_stack(recording)?;
    let slots = recording.shared.slots();
    let slot = slots.insert(block as u64)?;
    if !recording.send(&Alloc { slot, stack, size_bytes, interval_bytes, time_ns: clock::now_ns() }.encode())
    {
        slots.release(slot);
        return None;
    }
    PER_IMAGE.filter.add(block);
    Some(())
}

/// Makes sure that the daemon has the current stack, and returns its hash.
#[inline(always)]
fn report_stack(recording: &Recording) -> Option<u64> {
    // The bytes are still worth counting without their stack.
    let Some(mut buffer) = BUFFERS.borrow() else { return Some(0) };
    let mut stack = StackBuilder::new(&mut buffer);
    let end = unwind::walk(&mut stack, |module| module.report(recording))?;
    let (hash, record) = stack.finish(end);
    let reported = PER_IMAGE.reported_stacks.get(hash as usize % PER_IMAGE.reported_stacks.len())?;
    if reported.load(Acquire) != hash {
        recording.send(record).then(|| reported.store(hash, Release))?;
    }
    Some(hash)
}

/// A sampled block that is on its way to the real `free` or `realloc`. It has left the set of live
/// addresses already, because another thread may be given its address as soon as that call is made.
pub struct Held {
    recording: Recording,
    block: usize,
    slot: u32,
}

impl Held {
    /// Returns `None` if the block was not sampled.
    #[inline]
    pub fn take(block: usize) -> Option<Self> {
        if !PER_IMAGE.filter.may_hold(block) {
            return None;
        }
        let recording = Recording::current()?;
        Some(Self { recording, block, slot: recording.shared.slots().hold(block as u64)? })
    }

    #[inline]
    pub fn report_freed(self) {
        let Self { recording, block, slot } = self;
        PER_IMAGE.filter.remove(block);
        if recording.shared.is_stopped() || recording.send(&Free { slot, time_ns: clock::now_ns() }.encode())
        {
            recording.shared.slots().release(slot);
        } else {
            recording.shared.slots().defer(slot);
            recording.count_setback();
        }
    }

    /// The block lives on after all.
    pub fn put_back(self) {
        self.recording.shared.slots().restore(self.slot, self.block as u64);
    }
}

/// Reports the free of a block if it was sampled. A second call for the same block does nothing.
#[inline(never)]
pub fn release(block: usize) {
    if let Some(held) = Held::take(block) {
        held.report_freed();
    }
}
