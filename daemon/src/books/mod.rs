//! The books of one recording: what each callstack has allocated and freed.
//!
//! A sample is weighed once, in whole numbers, and its free takes off those same numbers. So totals
//! never fall, and a stack whose blocks are all freed reads exactly zero. Memory follows the live
//! samples and the distinct stacks, not the time.

mod journal;

use std::sync::Arc;

use foldhash::HashMap;
use heapd_profile::health::Health;
use heapd_profile::{Sample, Totals};
use heapd_wire::record::{self, Alloc, Frame, Free, Module, Record, StackEnd};
use heapd_wire::sampling::{MAX_INTERVAL_BYTES, blocks_per_sample, bytes_per_sample};
use indexmap::{IndexMap, IndexSet};

pub use crate::accounts::Charge;
pub(crate) use journal::{Journal, Note};

/// No allocator can hand out more than an address space.
const MAX_BLOCK_BYTES: u64 = 1 << 57;
/// What a stack or a new frame costs, with the slack of its tables and a share of its names.
const STACK_BYTES: u64 = 256;
const FRAME_BYTES: u64 = 128;

const VARIANCE_UNIT: f64 = 1.0 / 1024.0;

/// The two stacks that every recording begins with.
const OVERFLOW: u32 = 0;
const NO_STACK: u32 = 1;

/// Why a recording cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Corrupt,
    OverLimit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Code(Frame),
    /// Stands in for frames that are missing.
    Marker(&'static str),
}

const CUT_SHORT: Place = Place::Marker("[cut short]");

/// A copy of the books at one moment. Modules and places keep their indices from one to the next.
pub struct Sheet {
    pub modules: Vec<Arc<Module>>,
    pub places: Vec<Place>,
    pub samples: Vec<Sample>,
}

struct Stack {
    places: Arc<[u32]>,
    end: StackEnd,
    samples: u64,
    allocated: Weight,
    freed: Weight,
    /// The fraction of a block that rounding has left over.
    carry: f64,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    bytes: u64,
    blocks: u64,
    /// Of the blocks, in units of [`VARIANCE_UNIT`], and of the bytes. Whole numbers cancel exactly.
    variances: [u128; 2],
}

impl Weight {
    fn add(&mut self, sample: Live) {
        self.bytes = self.bytes.saturating_add(sample.bytes);
        self.blocks = self.blocks.saturating_add(sample.blocks);
        // With w = s / p, the unbiased estimate of the variance is w * w * (1 - p).
        let of_bytes = u128::from(sample.bytes) * u128::from(sample.bytes - sample.size_bytes);
        let blocks = (sample.bytes as f64 / sample.size_bytes as f64).max(1.0);
        let of_blocks = (blocks * (blocks - 1.0) / VARIANCE_UNIT) as u64;
        let [a, b] = self.variances;
        self.variances = [a.saturating_add(of_blocks.into()), b.saturating_add(of_bytes)];
    }
}

#[derive(Clone, Copy, Default)]
struct Live {
    stack: u32,
    size_bytes: u64,
    bytes: u64,
    /// 0 if the slot is empty.
    blocks: u64,
}

pub struct Books {
    pub(crate) journal: Option<Journal>,
    modules: IndexMap<u16, Arc<Module>, foldhash::fast::RandomState>,
    places: IndexSet<Place, foldhash::fast::RandomState>,
    stacks: Vec<Stack>,
    by_hash: HashMap<u64, u32>,
    /// By slot.
    live: Vec<Live>,
    live_bytes: u64,
    slot_count: usize,
    max_stacks: u32,
    has_overflowed: bool,
    memory: Charge,
}

impl Books {
    pub fn new(slot_count: usize, max_stacks: u32, memory: Charge) -> Self {
        let mut books = Self {
            modules: IndexMap::default(),
            places: IndexSet::default(),
            stacks: Vec::new(),
            by_hash: HashMap::default(),
            live: Vec::new(),
            live_bytes: 0,
            journal: None,
            slot_count,
            max_stacks,
            has_overflowed: false,
            memory,
        };
        books.push_stack([Place::Marker("[overflow]")].into_iter(), StackEnd::Root);
        books.push_stack([CUT_SHORT].into_iter(), StackEnd::Lost);
        books
    }

    /// Books a record of a kind that both transports carry. `position` is its place in the ring.
    pub fn enter(&mut self, position: Option<u64>, words: &[u64]) -> Result<(), Fault> {
        let has_booked =
            |slot| self.journal.as_ref().zip(position).is_some_and(|(it, at)| it.has_booked(slot, at));
        let known = (self.modules.len(), self.stacks.len());
        match Record::decode(words)? {
            Record::Alloc(Alloc { slot, .. }) | Record::Free(Free { slot, .. }) if has_booked(slot) => {
                return Ok(());
            }
            Record::Alloc(alloc) => return self.allocate(alloc, position),
            Record::Free(free) => return self.free(free.slot, position),
            Record::Stack(stack) => self.add_stack(stack)?,
            Record::Module(module) => self.add_module(module)?,
            Record::Status(_) | Record::Goodbye { .. } => return Err(Fault::Corrupt),
        }
        let Some(journal) = &self.journal else { return Ok(()) };
        journal.set(Note::HasOverflowed, self.has_overflowed.into());
        let is_new = known != (self.modules.len(), self.stacks.len());
        if is_new { journal.append(words).map_err(|_| Fault::OverLimit) } else { Ok(()) }
    }

    fn add_module(&mut self, module: Module) -> Result<(), Fault> {
        if !self.modules.contains_key(&module.id) {
            self.charge(STACK_BYTES + module.path.len() as u64)?;
            self.modules.insert(module.id, Arc::new(module));
        }
        Ok(())
    }

    pub fn add_stack(&mut self, stack: record::Stack) -> Result<(), Fault> {
        if self.by_hash.contains_key(&stack.hash) {
            return Ok(());
        }
        let mut new_places = 0;
        for frame in stack.frames.iter().map(|&word| Frame(word)) {
            if !self.places.contains(&Place::Code(frame)) {
                if frame.module() != 0 && !self.modules.contains_key(&frame.module()) {
                    return Err(Fault::Corrupt);
                }
                new_places += 1;
            }
        }
        let bytes = STACK_BYTES + 4 * stack.frames.len() as u64 + FRAME_BYTES * new_places;
        if self.by_hash.len() >= self.max_stacks as usize || !self.memory.add_optional(bytes * self.copies())
        {
            self.has_overflowed = true;
            return Ok(());
        }
        let is_whole = matches!(stack.end, StackEnd::Root | StackEnd::Guessed) && !stack.frames.is_empty();
        let places = stack.frames.iter().map(|&word| Place::Code(Frame(word)));
        self.by_hash.insert(stack.hash, self.stacks.len() as u32);
        self.push_stack(places.chain((!is_whole).then_some(CUT_SHORT)), stack.end);
        Ok(())
    }

    pub fn allocate(&mut self, alloc: Alloc, position: Option<u64>) -> Result<(), Fault> {
        let Alloc { slot, size_bytes, interval_bytes, .. } = alloc;
        let index = match self.by_hash.get(&alloc.stack) {
            Some(&index) => index,
            None if alloc.stack == 0 => NO_STACK,
            None if self.has_overflowed => OVERFLOW,
            None => return Err(Fault::Corrupt),
        };
        self.make_room(slot as usize)?;
        let (live, stack) = (&mut self.live[slot as usize], &mut self.stacks[index as usize]);
        if live.blocks != 0 || size_bytes > MAX_BLOCK_BYTES || interval_bytes > MAX_INTERVAL_BYTES {
            return Err(Fault::Corrupt);
        }
        let blocks = blocks_per_sample(size_bytes, interval_bytes);
        let owed = stack.carry + blocks;
        *live = Live {
            stack: index,
            size_bytes,
            bytes: bytes_per_sample(size_bytes, blocks),
            blocks: owed as u64,
        };
        stack.carry = owed - live.blocks as f64;
        stack.samples += 1;
        stack.allocated.add(*live);
        self.live_bytes = self.live_bytes.wrapping_add(live.bytes);
        if let Some(journal) = &self.journal {
            journal.write_slot(slot, position, *live);
            journal.write_stack(index, stack);
        }
        Ok(())
    }

    pub fn free(&mut self, slot: u32, position: Option<u64>) -> Result<(), Fault> {
        let live = self.live.get_mut(slot as usize).filter(|live| live.blocks != 0).ok_or(Fault::Corrupt)?;
        self.live_bytes = self.live_bytes.wrapping_sub(live.bytes);
        self.stacks[live.stack as usize].freed.add(std::mem::take(live));
        self.journal.iter().for_each(|journal| journal.write_slot(slot, position, Live::default()));
        Ok(())
    }

    /// The modules after the first `known`.
    pub fn modules_after(&self, known: usize) -> impl Iterator<Item = &Arc<Module>> {
        self.modules[known..].values()
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    pub fn totals(&self) -> Totals {
        self.stacks.iter().map(Stack::totals).sum()
    }

    /// The counts of samples. The other fields are left empty.
    pub fn health(&self) -> Health {
        let mut health =
            Health { overflow_samples: self.stacks[OVERFLOW as usize].samples, ..Health::default() };
        health.daemon_kills = self.journal.as_ref().map_or(0, |journal| journal.get(Note::Kills));
        for stack in &self.stacks {
            health.samples += stack.samples;
            match stack.end {
                StackEnd::Root => {}
                StackEnd::Guessed => health.guessed_samples += stack.samples,
                StackEnd::Lost | StackEnd::TooDeep => health.cut_short_samples += stack.samples,
            }
        }
        health
    }

    pub fn sheet(&self) -> Sheet {
        let used = self.stacks.iter().filter(|stack| stack.samples > 0);
        Sheet {
            modules: self.modules.values().cloned().collect(),
            places: self.places.iter().copied().collect(),
            samples: used
                .map(|stack| Sample { frames: stack.places.clone(), totals: stack.totals() })
                .collect(),
        }
    }

    fn push_stack(&mut self, places: impl Iterator<Item = Place>, end: StackEnd) {
        let places = places.map(|place| self.places.insert_full(place).0 as u32).collect();
        let (allocated, freed) = Default::default();
        self.stacks.push(Stack { places, end, samples: 0, allocated, freed, carry: 0.5 });
    }

    fn make_room(&mut self, slot: usize) -> Result<(), Fault> {
        if slot < self.live.len() {
            return Ok(());
        }
        if slot >= self.slot_count {
            return Err(Fault::Corrupt);
        }
        let more = (slot + 1).next_power_of_two().min(self.slot_count) - self.live.len();
        self.charge((more * size_of::<Live>()) as u64)?;
        self.live.reserve_exact(more);
        self.live.resize(self.live.len() + more, Live::default());
        Ok(())
    }

    fn charge(&mut self, bytes: u64) -> Result<(), Fault> {
        if self.memory.add(bytes * self.copies()) { Ok(()) } else { Err(Fault::OverLimit) }
    }

    fn copies(&self) -> u64 {
        1 + u64::from(self.journal.is_some())
    }
}

impl Stack {
    fn totals(&self) -> Totals {
        let ([blocks, bytes], [freed_blocks, freed_bytes]) = (self.allocated.variances, self.freed.variances);
        let [a, b, c, d] = [blocks, bytes, blocks - freed_blocks, bytes - freed_bytes].map(|it| it as f64);
        Totals {
            allocated_bytes: self.allocated.bytes,
            freed_bytes: self.freed.bytes,
            allocated_blocks: self.allocated.blocks,
            freed_blocks: self.freed.blocks,
            variances: [a * VARIANCE_UNIT, b, c * VARIANCE_UNIT, d],
        }
    }
}

impl From<heapd_wire::Corrupt> for Fault {
    fn from(_: heapd_wire::Corrupt) -> Self {
        Self::Corrupt
    }
}
