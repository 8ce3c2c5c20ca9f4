//! C++'s `operator new` and `operator delete`.
//!
//! libstdc++'s `new` calls `malloc`, where the block is counted. tcmalloc's does not, and jemalloc's does
//! for some forms only. So each form of `new` watches its first call, and from then on either jumps
//! straight to the real one or counts the block itself.
//!
//! `delete` needs no such care, since reporting a free twice does nothing.

use super::Next;
use crate::thread;

pub(super) static ALL: [&Next; 20] = [
    &new::NEXT,
    &new_nothrow::NEXT,
    &new_aligned::NEXT,
    &new_aligned_nothrow::NEXT,
    &new_array::NEXT,
    &new_array_nothrow::NEXT,
    &new_array_aligned::NEXT,
    &new_array_aligned_nothrow::NEXT,
    &delete::NEXT,
    &delete_sized::NEXT,
    &delete_nothrow::NEXT,
    &delete_aligned::NEXT,
    &delete_sized_aligned::NEXT,
    &delete_aligned_nothrow::NEXT,
    &delete_array::NEXT,
    &delete_array_sized::NEXT,
    &delete_array_nothrow::NEXT,
    &delete_array_aligned::NEXT,
    &delete_array_sized_aligned::NEXT,
    &delete_array_aligned_nothrow::NEXT,
];

/// Whether a real `operator new` went through one of the counting hooks.
enum Inner {
    Counted,
    NotCounted,
    /// It failed, asked for nothing, or something else allocated meanwhile, such as a `new_handler`.
    Unclear,
}

#[inline(always)]
fn watch(size: usize, alignment: usize, real_new: impl FnOnce() -> usize) -> (usize, Inner) {
    let thread = thread::current();
    let before = thread.countdown_bytes.get();
    thread.last_block.set(1);
    let block = real_new();
    let counted_bytes = before.wrapping_sub(thread.countdown_bytes.get()) as usize;
    let inner = match thread.last_block.get() {
        _ if block == 0 || size == 0 => Inner::Unclear,
        last if last == block => Inner::Counted,
        1 if counted_bytes == 0 => Inner::NotCounted,
        1 if counted_bytes.wrapping_sub(size) < alignment => Inner::Counted,
        _ => Inner::Unclear,
    };
    (block, inner)
}

macro_rules! new_hook {
    ($module:ident, $symbol:literal, ($size:ident $(, $argument:ident)*), $alignment:expr) => {
        pub mod $module {
            use core::sync::atomic::AtomicPtr;
            use core::sync::atomic::Ordering::Relaxed;

            use super::{Inner, watch};

            next_definition!($symbol, ($size $(, $argument)*), crate::hooks::c::FIRST_MEMALIGN.call($alignment, $size));
            counting_function!(counting, ($size $(, $argument)*), $size);

            static ROUTE: AtomicPtr<()> = AtomicPtr::new(undecided as *mut ());

            /// # Safety
            /// As for the operator that it stands in for.
            #[cfg_attr(feature = "preload", unsafe(export_name = $symbol))]
            pub unsafe extern "C" fn hook($size: usize $(, $argument: usize)*) -> usize {
                // SAFETY: `ROUTE` holds `undecided`, `counting` or `next()`, which have this signature.
                unsafe { core::mem::transmute::<*mut (), Function>(ROUTE.load(Relaxed))($size $(, $argument)*) }
            }

            unsafe extern "C" fn undecided($size: usize $(, $argument: usize)*) -> usize {
                // SAFETY: by the hook's caller.
                let (block, inner) = watch($size, $alignment, || unsafe { next()($size $(, $argument)*) });
                match inner {
                    Inner::Counted => ROUTE.store(NEXT.get(), Relaxed),
                    Inner::NotCounted => {
                        ROUTE.store(counting as *mut (), Relaxed);
                        if crate::arch::count_down($size) {
                            crate::recorder::allocate($size, || block);
                        }
                    }
                    Inner::Unclear => {}
                }
                block
            }
        }
    };
}

new_hook!(new, "_Znwm", (size), 16);
new_hook!(new_nothrow, "_ZnwmRKSt9nothrow_t", (size, tag), 16);
new_hook!(new_aligned, "_ZnwmSt11align_val_t", (size, alignment), alignment);
new_hook!(new_aligned_nothrow, "_ZnwmSt11align_val_tRKSt9nothrow_t", (size, alignment, tag), alignment);
new_hook!(new_array, "_Znam", (size), 16);
new_hook!(new_array_nothrow, "_ZnamRKSt9nothrow_t", (size, tag), 16);
new_hook!(new_array_aligned, "_ZnamSt11align_val_t", (size, alignment), alignment);
new_hook!(new_array_aligned_nothrow, "_ZnamSt11align_val_tRKSt9nothrow_t", (size, alignment, tag), alignment);

freeing_hook!(delete, "_ZdlPv", (block));
freeing_hook!(delete_sized, "_ZdlPvm", (block, size));
freeing_hook!(delete_nothrow, "_ZdlPvRKSt9nothrow_t", (block, tag));
freeing_hook!(delete_aligned, "_ZdlPvSt11align_val_t", (block, alignment));
freeing_hook!(delete_sized_aligned, "_ZdlPvmSt11align_val_t", (block, size, alignment));
freeing_hook!(delete_aligned_nothrow, "_ZdlPvSt11align_val_tRKSt9nothrow_t", (block, alignment, tag));
freeing_hook!(delete_array, "_ZdaPv", (block));
freeing_hook!(delete_array_sized, "_ZdaPvm", (block, size));
freeing_hook!(delete_array_nothrow, "_ZdaPvRKSt9nothrow_t", (block, tag));
freeing_hook!(delete_array_aligned, "_ZdaPvSt11align_val_t", (block, alignment));
freeing_hook!(delete_array_sized_aligned, "_ZdaPvmSt11align_val_t", (block, size, alignment));
freeing_hook!(delete_array_aligned_nothrow, "_ZdaPvSt11align_val_tRKSt9nothrow_t", (block, alignment, tag));
