//! The functions that the shim exports.
//!
//! Each forwards to the next definition of its own name, so the host keeps its allocator. Every
//! argument and result here is an integer or a pointer, and is passed on as a machine word.
//!
//! An unsampled call ends in a jump. A sampled one has frames of ours below the real allocator, through
//! which `bad_alloc` and thread cancellation unwind: they hold nothing, and have unwind tables.

/// Declares `NEXT`, the next definition of `$symbol`, in the enclosing module, with `next()` to call it.
/// `$missing` stands in if there is none.
macro_rules! next_definition {
    ($symbol:expr, ($($argument:ident),*), $missing:expr) => {
        type Function = unsafe extern "C" fn($($argument: usize),*) -> usize;

        pub(in crate::hooks) static NEXT: crate::hooks::Next =
            crate::hooks::Next::new($symbol, hook as *mut (), first_call as *mut (), missing as *mut ());

        /// The loader may allocate before our constructor has run.
        unsafe extern "C" fn first_call($($argument: usize),*) -> usize {
            NEXT.resolve();
            // SAFETY: the hook's caller meant these arguments for this function.
            unsafe { next()($($argument),*) }
        }

        #[allow(unused_variables, unused_unsafe, reason = "most stand-ins need few of the arguments")]
        unsafe extern "C" fn missing($($argument: usize),*) -> usize {
            // SAFETY: each stand-in does what the missing function would, by way of another one.
            unsafe { $missing }
        }

        #[inline(always)]
        fn next() -> Function {
            // SAFETY: `NEXT` holds one of the two functions above, or a definition of the same symbol.
            unsafe { core::mem::transmute::<*mut (), Function>(NEXT.get()) }
        }
    };
}

/// Defines `$name`, which reports its first argument as freed and calls `next()`.
macro_rules! freeing_function {
    ($(#[$attribute:meta])* $name:ident, ($block:ident $(, $argument:ident)*)) => {
        /// # Safety
        /// As for the function that it stands in for.
        $(#[$attribute])*
        pub unsafe extern "C" fn $name($block: usize $(, $argument: usize)*) -> usize {
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn maybe_sampled($block: usize $(, $argument: usize)*) -> usize {
                crate::recorder::release($block);
                // SAFETY: by the hook's caller.
                unsafe { next()($block $(, $argument)*) }
            }

            // SAFETY: by the caller.
            unsafe {
                if crate::per_image::PER_IMAGE.tables.filter.may_hold($block) {
                    return maybe_sampled($block $(, $argument)*);
                }
                next()($block $(, $argument)*)
            }
        }
    };
}

/// Defines a module with a hook that reports its first argument as freed. Here and below, `if` is followed
/// by the condition under which the hook is exported.
macro_rules! freeing_hook {
    ($name:ident, ($($argument:ident),*)) => {
        freeing_hook!($name, ($($argument),*), if feature = "preload");
    };
    ($name:ident, ($block:ident $(, $argument:ident)*), if $is_exported:meta) => {
        pub mod $name {
            next_definition!(stringify!($name), ($block $(, $argument)*), crate::hooks::c::FIRST_FREE.call($block, 0));
            freeing_function!(
                #[cfg_attr($is_exported, unsafe(export_name = stringify!($name)))]
                hook, ($block $(, $argument)*)
            );
        }
    };
}

/// Defines `$name`, which calls `next()` and counts the block that it returns as `$size` bytes.
macro_rules! counting_function {
    ($(#[$attribute:meta])* $name:ident, ($($argument:ident),*), $size:expr) => {
        /// # Safety
        /// As for the function that it stands in for.
        $(#[$attribute])*
        pub unsafe extern "C" fn $name($($argument: usize),*) -> usize {
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn expired($($argument: usize),*) -> usize {
                // SAFETY: by the hook's caller.
                crate::recorder::allocate($size, || unsafe { next()($($argument),*) })
            }

            // SAFETY: by the caller.
            unsafe {
                if crate::arch::count_down($size) {
                    return expired($($argument),*);
                }
                next()($($argument),*)
            }
        }
    };
}

/// Defines a module with a hook that counts the block which it returns as `$size` bytes.
macro_rules! allocating_hook {
    ($name:ident, ($($argument:ident),*), $size:expr) => {
        allocating_hook!($name, ($($argument),*), $size, if feature = "preload");
    };
    ($name:ident, ($($argument:ident),*), $size:expr, if $is_exported:meta) => {
        pub mod $name {
            next_definition!(stringify!($name), ($($argument),*), 0);
            counting_function!(
                #[cfg_attr($is_exported, unsafe(export_name = stringify!($name)))]
                hook, ($($argument),*), $size
            );
        }
    };
}

/// Defines a module with a hook like `realloc`'s. A success counts as a free, and an allocation of the whole
/// new size. `$resized` makes the new block's address, or 0, from the real function's `$result`.
macro_rules! resizing_hook {
    ($name:ident, ($block:ident, $size:ident $(, $argument:ident)*), |$result:ident| $resized:expr, if $is_exported:meta) => {
        pub mod $name {
            use crate::per_image::PER_IMAGE;
            use crate::recorder::{self, Held};

            next_definition!(stringify!($name), ($block, $size $(, $argument)*), 0);

            /// # Safety
            /// As for the function that it stands in for.
            #[cfg_attr($is_exported, unsafe(export_name = stringify!($name)))]
            pub unsafe extern "C" fn hook($block: usize, $size: usize $(, $argument: usize)*) -> usize {
                // SAFETY: by the caller.
                unsafe {
                    if crate::arch::count_down($size) {
                        expired($block, $size $(, $argument)*)
                    } else if PER_IMAGE.tables.filter.may_hold($block) {
                        resize($block, $size $(, $argument)*)
                    } else {
                        next()($block, $size $(, $argument)*)
                    }
                }
            }

            #[cold]
            #[inline(never)]
            unsafe extern "C" fn expired($block: usize, $size: usize $(, $argument: usize)*) -> usize {
                let mut $result = 0;
                recorder::allocate($size, || {
                    // SAFETY: by the hook's caller.
                    $result = unsafe { resize($block, $size $(, $argument)*) };
                    $resized
                });
                $result
            }

            #[cold]
            #[inline(never)]
            unsafe extern "C" fn resize($block: usize, $size: usize $(, $argument: usize)*) -> usize {
                let held = Held::take($block);
                // SAFETY: by the hook's caller.
                let $result = unsafe { next()($block, $size $(, $argument)*) };
                match held {
                    Some(held) if $resized == 0 && $size != 0 => held.put_back(),
                    Some(held) => held.report_freed(),
                    None => {}
                }
                $result
            }
        }
    };
}

pub mod c;
pub mod cxx;
mod extensions;
pub mod fork;
pub mod mmap;
pub mod seccomp;

use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use crate::linker::{self, patch};
use crate::sandbox::Permit;
use crate::sys;

/// The function that a hook forwards to.
struct Next {
    function: AtomicPtr<()>,
    symbol: &'static str,
    hook: AtomicPtr<()>,
    find: fn(&[u8]) -> Option<usize>,
    missing: AtomicPtr<()>,
}

impl Next {
    /// The definition after ours. It is `first_call` until it is resolved, and `missing` if there is none.
    const fn new(symbol: &'static str, hook: *mut (), first_call: *mut (), missing: *mut ()) -> Self {
        Self {
            function: AtomicPtr::new(first_call),
            symbol,
            hook: AtomicPtr::new(hook),
            find: linker::find_next,
            missing: AtomicPtr::new(missing),
        }
    }

    /// The definition that the program itself calls: its own if that outranks `hook`.
    const fn first(symbol: &'static str, hook: *mut ()) -> Self {
        Self {
            find: |name| linker::rival(name)?.address_of(name),
            ..Self::new(symbol, hook, null_mut(), hook)
        }
    }

    #[inline(always)]
    fn get(&self) -> *mut () {
        self.function.load(Relaxed)
    }

    /// For one that has no `first_call`.
    fn resolved(&self) -> *mut () {
        if self.get().is_null() {
            self.resolve();
        }
        self.get()
    }

    /// # Safety
    /// The function must take these arguments, or only the first.
    unsafe fn call(&self, first: usize, second: usize) -> usize {
        // SAFETY: by the caller.
        unsafe {
            core::mem::transmute::<*mut (), unsafe extern "C" fn(usize, usize) -> usize>(self.resolved())(
                first, second,
            )
        }
    }

    fn resolve(&self) {
        let found = (self.find)(self.symbol.as_bytes());
        self.function.store(found.map_or(self.missing.load(Relaxed), |address| address as *mut ()), Relaxed);
    }

    fn is_missing(&self) -> bool {
        self.get() == self.missing.load(Relaxed)
    }
}

/// Stands in for a system call's wrapper that this libc lacks.
extern "C" fn unsupported() -> libc::c_long {
    -1
}

fn all() -> impl Iterator<Item = &'static Next> + Clone {
    c::ALL
        .iter()
        .chain(&cxx::ALL)
        .chain(&fork::ALL)
        .chain(&mmap::ALL)
        .chain(&seccomp::ALL)
        .chain(&extensions::ALL)
        .copied()
}

/// Finds every next definition, while no thread can be loading or unloading a library.
pub(crate) fn resolve(permit: &Permit) {
    all().chain(c::FIRSTS).for_each(Next::resolve);
    // A C program may load a C++ plugin later, whose own `operator new` is not in our sight and must be
    // the one that runs. It calls `malloc`, so nothing is missed.
    let absent = cxx::ALL.iter().chain(&fork::ALL).filter(|next| next.is_missing());
    patch::withdraw(permit, absent.map(|next| next.symbol.as_bytes()));
}

/// Puts the hooks in the way of the host's calls, or takes them out again. The loader has done that for
/// those that a preloaded shim exports.
pub(crate) fn divert(permit: &Permit, to_hooks: bool) -> sys::Result<()> {
    let exported = if linker::is_injected() { 0 } else { all().count() - extensions::ALL.len() };
    let diversions = all().skip(exported).filter(|next| !next.is_missing()).map(|next| {
        let (real, hook) = (next.get() as usize, next.hook.load(Relaxed) as usize);
        let (from, to) = if to_hooks { (real, hook) } else { (hook, real) };
        patch::Diversion { name: next.symbol.as_bytes(), from, to }
    });
    if diversions.clone().next().is_some() { patch::divert(permit, diversions) } else { Ok(()) }
}
