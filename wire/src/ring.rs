//! A lock-free ring of records, with many writers and one reader.
//!
//! `head` and `tail` count words from the start and never wrap. A writer reserves words by moving
//! `head`, fills in the payload, and writes the header last, stamped with the lap that it lies in.
//! No other word of the ring can look like a header of the current lap.
//!
//! So the reader can step over a record that is not finished, whose writer may be stopped or dead:
//! it searches on for the next header, and remembers the hole. `tail` stays before the first hole.
//!
//! Records that depend on each other are read in order. If record A was finished before record B was
//! reserved, then a reader whose snapshot of `head` covers B sees A as finished too, and A lies first.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::{Corrupt, Word, record};

/// Enough for hundreds of threads that all stopped in the middle of the longest record.
const MAX_HOLE_WORDS: u64 = 256 * record::MAX_WORDS as u64;

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    head: &'a Word,
    tail: &'a Word,
    words: &'a [Word],
}

impl<'a> Ring<'a> {
    /// The number of `words` must be a power of two. All start as zero.
    #[inline]
    pub fn new(head: &'a Word, tail: &'a Word, words: &'a [Word]) -> Self {
        Self { head, tail, words }
    }

    /// Appends a record. Returns false if there is no room.
    #[inline]
    pub fn push(&self, record: &[u64]) -> bool {
        let Some((header, payload)) = record.split_first() else { return false };
        let reserve =
            |head: u64| self.fits(head, record.len()).then(|| head.wrapping_add(record.len() as u64));
        let Ok(start) = self.head.fetch_update(AcqRel, Acquire, reserve) else { return false };
        let mut position = start;
        for &value in payload {
            position = position.wrapping_add(1);
            self.word(position).inspect(|word| word.store(value, Relaxed));
        }
        self.word(start).inspect(|word| word.store(header | self.stamp(start) << 56, Release));
        true
    }

    #[inline]
    pub fn has_room(&self, words: usize) -> bool {
        self.fits(self.head.load(Acquire), words)
    }

    /// How full it is, from 0 to `parts`.
    #[inline]
    pub fn fullness(&self, parts: u64) -> u64 {
        let unread_words = self.head.load(Relaxed).saturating_sub(self.tail.load(Relaxed));
        (unread_words.saturating_mul(parts) >> self.words.len().trailing_zeros()).min(parts)
    }

    /// How many words the reader has given back.
    pub fn consumed_words(&self) -> u64 {
        self.tail.load(Relaxed)
    }

    #[inline]
    fn fits(&self, head: u64, words: usize) -> bool {
        // `head` may be stale, and so behind `tail`. The reservation then fails and is tried again.
        head.saturating_sub(self.tail.load(Acquire)).saturating_add(words as u64) <= self.words.len() as u64
    }

    #[inline]
    fn word(&self, position: u64) -> Option<&Word> {
        self.words.get(position as usize & self.words.len().wrapping_sub(1))
    }

    /// The top byte of a header at `position`.
    #[inline]
    fn stamp(&self, position: u64) -> u64 {
        0x80 | position.wrapping_shr(self.words.len().trailing_zeros()) & 0x7f
    }
}

/// The reader's place in a ring. It lives in the reader's own memory, out of the writers' reach.
#[derive(Default)]
pub struct Reader {
    scanned: u64,
    holes: Vec<Range<u64>>,
    record: Vec<u64>,
}

impl Reader {
    /// Goes on after another reader. What that one read last, and had not given back, comes again.
    pub fn resume(ring: Ring) -> Self {
        Self { scanned: ring.consumed_words().min(u64::MAX / 4), ..Self::default() }
    }

    /// Visits finished records, with their positions, until there are no more or about `budget_words` new words are read.
    /// Returns the number of new words.
    pub fn drain<E: From<Corrupt>>(
        &mut self,
        ring: Ring,
        budget_words: u64,
        mut visit: impl FnMut(u64, &[u64]) -> Result<(), E>,
    ) -> Result<u64, E> {
        let (head, before) = (ring.head.load(Acquire), self.scanned);
        if head < before || head - self.tail() > ring.words.len() as u64 {
            return Err(Corrupt.into());
        }
        if head == before && self.holes.is_empty() {
            return Ok(0);
        }
        for hole in core::mem::take(&mut self.holes) {
            self.scan(ring, hole, u64::MAX, &mut visit)?;
        }
        self.scanned = self.scan(ring, before..head, before.saturating_add(budget_words), &mut visit)?;
        if self.holes.iter().map(|hole| hole.end - hole.start).sum::<u64>() > MAX_HOLE_WORDS {
            return Err(Corrupt.into());
        }
        ring.tail.store(self.tail(), Release);
        Ok(self.scanned - before)
    }

    /// How many words have been looked at since the start.
    pub fn scanned_words(&self) -> u64 {
        self.scanned
    }

    fn tail(&self) -> u64 {
        self.holes.first().map_or(self.scanned, |hole| hole.start)
    }

    /// Reads `range` up to the first end of a record past `pause_at`, and returns how far it came.
    fn scan<E: From<Corrupt>>(
        &mut self,
        ring: Ring,
        range: Range<u64>,
        pause_at: u64,
        visit: &mut impl FnMut(u64, &[u64]) -> Result<(), E>,
    ) -> Result<u64, E> {
        let load = |position, order| ring.word(position).map_or(0, |word| word.load(order));
        let mut position = range.start;
        while position < range.end {
            let header = load(position, Acquire);
            if header >> 56 != ring.stamp(position) {
                match self.holes.last_mut() {
                    Some(hole) if hole.end == position => hole.end += 1,
                    _ => self.holes.push(position..position + 1),
                }
                position += 1;
                continue;
            }
            let end = position + record::length_words(header)? as u64;
            if end > range.end {
                return Err(Corrupt.into());
            }
            self.record.clear();
            self.record.push(header);
            self.record.extend((position + 1..end).map(|position| load(position, Relaxed)));
            visit(position, &self.record)?;
            position = end;
            if position >= pause_at {
                break;
            }
        }
        Ok(position)
    }
}
