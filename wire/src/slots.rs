//! The exact set of sampled blocks that are live, as a lock-free hash set of their addresses.
//!
//! The index of a block's cell is its *slot*, which names it in records. A slot is given out again
//! only after its free has been reported, so reports about one slot never overtake each other.
//!
//! The set is a series of tables, each twice the size of the one before. An address may lie in one
//! bucket (a cache line) of each, and takes the first with room. Nothing ever moves, and a small heap
//! touches only the first pages.
//!
//! A free that finds no room for its record leaves a mark in the cell instead, so none is ever lost.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::Word;

const BUCKET_CELLS: usize = if cfg!(loom) { 1 } else { 8 };
const FIRST_LEVEL_CELLS: usize = if cfg!(loom) { 1 } else { 1024 };
pub const MAX_LEVELS: u32 = 14;

const EMPTY: u64 = 0;
/// The block is being freed or resized.
const HELD: u64 = 1;
/// The block is freed, and the daemon does not know yet.
const UNREPORTED: u64 = 2;
/// That is being put right.
const COLLECTED: u64 = 3;

/// The number of cells in the first `levels` tables together.
#[inline]
pub const fn cell_count(levels: u32) -> usize {
    (FIRST_LEVEL_CELLS << levels) - FIRST_LEVEL_CELLS
}

#[derive(Clone, Copy)]
pub struct Slots<'a> {
    /// How many tables have ever held an address.
    levels_used: &'a Word,
    cells: &'a [Word],
}

impl<'a> Slots<'a> {
    #[inline]
    pub fn new(levels_used: &'a Word, cells: &'a [Word]) -> Self {
        Self { levels_used, cells }
    }

    /// Adds an address that is not in the set. Returns `None` if all its buckets are full.
    #[inline]
    pub fn insert(&self, address: u64) -> Option<u32> {
        if address <= COLLECTED {
            return None;
        }
        let (level, slot) = self.swap_first(address, MAX_LEVELS, EMPTY, address)?;
        if self.levels_used.load(Relaxed) <= level.into() {
            self.levels_used.fetch_max(u64::from(level) + 1, Relaxed);
        }
        Some(slot)
    }

    /// Takes an address out of the set but keeps its slot, which the caller must then
    /// [`release`](Self::release), [`restore`](Self::restore) or [`defer`](Self::defer).
    #[inline]
    pub fn hold(&self, address: u64) -> Option<u32> {
        if address <= COLLECTED {
            return None;
        }
        // The host's own ordering of a block's free after its allocation makes the count recent enough.
        Some(self.swap_first(address, self.levels(), address, HELD)?.1)
    }

    #[inline]
    pub fn release(&self, slot: u32) {
        self.store(slot, EMPTY);
    }

    pub fn restore(&self, slot: u32, address: u64) {
        self.store(slot, address);
    }

    /// Leaves a held slot marked as freed, for whoever calls [`deferred`](Self::deferred).
    pub fn defer(&self, slot: u32) {
        self.store(slot, UNREPORTED);
    }

    /// Holds and yields each slot that was deferred.
    pub fn deferred(&self) -> impl Iterator<Item = u32> {
        let cells = self.cells.iter().take(self.cells_in_use());
        (0..).zip(cells).filter(|(_, cell)| swap(cell, UNREPORTED, COLLECTED)).map(|(slot, _)| slot)
    }

    /// Defers again what a reader that has died was holding.
    pub fn defer_collected(&self) {
        self.cells.iter().take(self.cells_in_use()).for_each(|cell| _ = swap(cell, COLLECTED, UNREPORTED));
    }

    pub fn address_in(&self, slot: u32) -> Option<u64> {
        Some(self.cells.get(slot as usize)?.load(Relaxed)).filter(|&address| address > COLLECTED)
    }

    pub fn cells_in_use(&self) -> usize {
        cell_count(self.levels()).min(self.cells.len())
    }

    #[inline]
    fn levels(&self) -> u32 {
        self.levels_used.load(Relaxed).min(MAX_LEVELS.into()) as u32
    }

    #[inline]
    fn store(&self, slot: u32, value: u64) {
        self.cells.get(slot as usize).inspect(|cell| cell.store(value, Release));
    }

    /// Changes the first cell of `address`'s buckets that holds `from`. Returns its level and slot.
    #[inline]
    fn swap_first(&self, address: u64, levels: u32, from: u64, to: u64) -> Option<(u32, u32)> {
        let hash = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        for level in 0..levels {
            let bucket = (hash * ((FIRST_LEVEL_CELLS / BUCKET_CELLS) << level)) >> 32;
            let first = cell_count(level) + bucket * BUCKET_CELLS;
            let cells = self.cells.get(first..first + BUCKET_CELLS)?;
            if let Some(index) = cells.iter().position(|cell| swap(cell, from, to)) {
                return Some((level, (first + index) as u32));
            }
        }
        None
    }
}

#[inline]
fn swap(cell: &Word, from: u64, to: u64) -> bool {
    cell.load(Relaxed) == from && cell.compare_exchange(from, to, AcqRel, Acquire).is_ok()
}
