// build: -L . --extern heapd_alloc
//! Has an allocator of its own. For each line of stdin it keeps 40 of 100 blocks, and answers "done".

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering};

const BYTES: usize = 16 << 20;

static mut MEMORY: [u8; BYTES] = [0; BYTES];

struct Bump(AtomicUsize);

// SAFETY: each block lies in a part of `MEMORY` that is handed out once.
unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let room = layout.size() + layout.align();
        let offset = self.0.fetch_add(room, Ordering::Relaxed);
        let start = (&raw mut MEMORY).cast::<u8>().wrapping_add(offset);
        if offset + room > BYTES { std::ptr::null_mut() } else { start.wrapping_add(start.align_offset(layout.align())) }
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

#[global_allocator]
static ALLOCATOR: heapd_alloc::Profiled<Bump> = heapd_alloc::Profiled::new(c"bump", Bump(AtomicUsize::new(0)));

#[inline(never)]
fn keep_some() {
    for index in 0..100 {
        let block = std::hint::black_box(vec![1u8; 1000]);
        if index < 40 {
            block.leak();
        }
    }
}

fn main() {
    println!("done");
    for _ in std::io::stdin().lines() {
        keep_some();
        println!("done");
    }
}
