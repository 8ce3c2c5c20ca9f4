//! Shows heapd what a global allocator hands out that does not go through `malloc`.
//!
//! ```
//! # use std::alloc::System as MiMalloc;
//! #[global_allocator]
//! static ALLOCATOR: heapd_alloc::Profiled<MiMalloc> = heapd_alloc::Profiled::new(c"mimalloc", MiMalloc);
//! ```
//!
//! Without the shim in the process, each call costs a load and a branch. `include/heapd.h` is the same for C.

#![no_std]

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::c_char;
use core::sync::atomic::AtomicU32;

/// An allocator whose blocks are sampled as a heap of their own.
pub struct Profiled<A> {
    inner: A,
    heap: Heap,
}

#[repr(C)]
struct Heap {
    name: *const c_char,
    number: AtomicU32,
}

// SAFETY: the name is a constant, and is only read.
unsafe impl Sync for Heap {}

#[repr(C)]
struct Api {
    version: u64,
    allocated: extern "C" fn(&Heap, *mut u8, usize),
    freed: extern "C" fn(&Heap, *mut u8),
}

impl<A> Profiled<A> {
    /// `name` is what profiles call the heap. Its first 64 bytes are kept.
    pub const fn new(name: &'static core::ffi::CStr, inner: A) -> Self {
        Self { inner, heap: Heap { name: name.as_ptr(), number: AtomicU32::new(0) } }
    }

    #[inline]
    fn allocated(&self, block: *mut u8, size: usize) -> *mut u8 {
        shim().inspect(|shim| (shim.allocated)(&self.heap, block, size));
        block
    }

    /// It must come before the real free, after which another thread may be given the address.
    #[inline]
    fn freed(&self, block: *mut u8) {
        shim().inspect(|shim| (shim.freed)(&self.heap, block));
    }
}

// SAFETY: every call goes to `inner` as it came, and the shim neither allocates nor touches the blocks.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Profiled<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: by the caller.
        self.allocated(unsafe { self.inner.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: by the caller.
        self.allocated(unsafe { self.inner.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.freed(block);
        // SAFETY: by the caller.
        unsafe { self.inner.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.freed(block);
        // SAFETY: by the caller.
        let resized = unsafe { self.inner.realloc(block, layout, size) };
        let (live, size) = if resized.is_null() { (block, layout.size()) } else { (resized, size) };
        self.allocated(live, size);
        resized
    }
}

// The pointer that the shim fills in, and the note by which it finds that. They are in one piece of assembly
// so that the linker takes both or neither.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
core::arch::global_asm!(
    ".weak heapshim_api",
    ".pushsection .data.heapd_alloc_shim,\"aw\"",
    ".balign 8",
    ".weak heapd_alloc_shim",
    ".hidden heapd_alloc_shim",
    "heapd_alloc_shim: .quad heapshim_api",
    ".popsection",
    ".pushsection .note.heapd,\"a\",%note",
    ".balign 4",
    ".long 6, 4, 1",
    ".asciz \"heapd\"",
    ".balign 4",
    ".long heapd_alloc_shim - .",
    ".popsection",
);

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[inline]
fn shim() -> Option<&'static Api> {
    unsafe extern "C" {
        safe static heapd_alloc_shim: core::sync::atomic::AtomicPtr<Api>;
    }
    // SAFETY: it is null, or leads to a constant of the shim's, which is never unloaded.
    unsafe { heapd_alloc_shim.load(core::sync::atomic::Ordering::Acquire).as_ref() }
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
fn shim() -> Option<&'static Api> {
    None
}
