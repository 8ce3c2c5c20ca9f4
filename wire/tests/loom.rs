//! Every interleaving of the ring and the slots. `tests/run` builds this with `--cfg loom`.
//!
//! The reader is always the last thread to be spawned. If its load comes first, loom sees no race with
//! a writer that loads and then swaps, and tries no other order.

#![cfg(loom)]

use heapd_wire::record::{Alloc, Free, Record};
use heapd_wire::ring::{Reader, Ring};
use heapd_wire::slots::{Slots, cell_count};
use heapd_wire::{Corrupt, Word};
use loom::sync::Arc;
use loom::thread;

struct Memory {
    head: Word,
    tail: Word,
    words: Vec<Word>,
    levels_used: Word,
    cells: Vec<Word>,
}

impl Memory {
    fn new(ring_words: usize, levels: u32) -> Arc<Self> {
        let zeros = |count| (0..count).map(|_| Word::new(0)).collect();
        let (head, tail, levels_used) = (Word::new(0), Word::new(0), Word::new(0));
        Arc::new(Self { head, tail, words: zeros(ring_words), levels_used, cells: zeros(cell_count(levels)) })
    }

    fn ring(&self) -> Ring<'_> {
        Ring::new(&self.head, &self.tail, &self.words)
    }

    fn slots(&self) -> Slots<'_> {
        Slots::new(&self.levels_used, &self.cells)
    }

    /// Sends a record whose two words both say `number`.
    fn send(&self, number: u32) -> bool {
        self.ring().push(&Free { slot: number, time_ns: number.into() }.encode())
    }

    fn read(&self, reader: &mut Reader, mut visit: impl FnMut(Record)) {
        let read = reader.drain(self.ring(), u64::MAX, |_, words| Record::decode(words).map(&mut visit));
        assert_ne!(read, Err(Corrupt));
    }

    fn receive(&self, reader: &mut Reader, numbers: &mut Vec<u32>) {
        self.read(reader, |record| match record {
            Record::Free(free) if free.time_ns == free.slot.into() => numbers.push(free.slot),
            torn => panic!("{torn:?}"),
        });
    }
}

fn spawn<T: 'static>(
    memory: &Arc<Memory>,
    work: impl FnOnce(&Memory) -> T + 'static,
) -> thread::JoinHandle<T> {
    let memory = memory.clone();
    thread::spawn(move || work(&memory))
}

fn receive_meanwhile(memory: &Arc<Memory>, times: usize) -> (Reader, Vec<u32>) {
    let receive = move |memory: &Memory| {
        let (mut reader, mut numbers) = Default::default();
        (0..times).for_each(|_| memory.receive(&mut reader, &mut numbers));
        (reader, numbers)
    };
    spawn(memory, receive).join().unwrap()
}

fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

#[test]
fn each_record_of_two_writers_arrives_once_and_whole() {
    model(|| {
        let memory = Memory::new(4, 1);
        let writers = [1, 2].map(|number| spawn(&memory, move |memory| assert!(memory.send(number))));
        let (mut reader, mut numbers) = receive_meanwhile(&memory, 1);
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        memory.receive(&mut reader, &mut numbers);
        numbers.sort_unstable();
        assert_eq!(numbers, [1, 2]);
    });
}

#[test]
fn a_writer_on_its_second_lap_keeps_its_order_and_overwrites_nothing() {
    model(|| {
        let memory = Memory::new(4, 1);
        let writer = spawn(&memory, |memory| (1..=3).filter(|&it| memory.send(it)).collect::<Vec<_>>());
        let (mut reader, mut numbers) = receive_meanwhile(&memory, 2);
        let sent = writer.join().unwrap();
        memory.receive(&mut reader, &mut numbers);
        assert_eq!(numbers, sent);
    });
}

#[test]
fn two_addresses_never_share_a_slot() {
    model(|| {
        let memory = Memory::new(0, 2);
        let threads = [16, 32].map(|address| {
            spawn(&memory, move |memory| {
                let slot = memory.slots().insert(address).unwrap();
                assert_eq!(memory.slots().hold(address), Some(slot));
                slot
            })
        });
        let [first, second] = threads.map(|thread| thread.join().unwrap());
        assert_ne!(first, second);
    });
}

/// One thread frees the only slot's block, by record or by mark, while another wants the slot.
#[test]
fn the_books_see_each_slot_allocated_and_freed_in_turn() {
    fn allocate(memory: &Memory, address: u64) -> bool {
        let Some(slot) = memory.slots().insert(address) else { return false };
        let alloc = Alloc { slot, stack: 0, size_bytes: 1, interval_bytes: 1, time_ns: 0 };
        assert!(memory.ring().push(&alloc.encode()));
        true
    }

    fn book(memory: &Memory, reader: &mut Reader, is_live: &mut bool) {
        let mut turn = |to: bool| assert_ne!(std::mem::replace(is_live, to), to);
        let deferred: Vec<u32> = memory.slots().deferred().collect();
        memory.read(reader, |record| turn(matches!(record, Record::Alloc(_))));
        for slot in deferred {
            turn(false);
            memory.slots().release(slot);
        }
    }

    fn scenario<const HAS_ROOM: bool>() {
        let (memory, mut reader, mut is_live) = (Memory::new(16, 1), Reader::default(), false);
        assert!(allocate(&memory, 16));
        let freer = spawn(&memory, |memory| {
            let slot = memory.slots().hold(16).unwrap();
            if HAS_ROOM && memory.send(slot) {
                memory.slots().release(slot)
            } else {
                memory.slots().defer(slot)
            }
        });
        let allocator = spawn(&memory, |memory| allocate(memory, 32));
        let daemon = spawn(&memory, move |memory| {
            book(memory, &mut reader, &mut is_live);
            (reader, is_live)
        });
        let (mut reader, mut is_live) = daemon.join().unwrap();
        freer.join().unwrap();
        let was_allocated = allocator.join().unwrap();
        book(&memory, &mut reader, &mut is_live);
        assert_eq!(is_live, was_allocated);
    }

    model(scenario::<true>);
    model(scenario::<false>);
}
