//! Changes what the loader has bound, and what it will bind.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, Release};

use super::link_map::is_indirect;
use crate::arch::PAGE_BYTES;
use crate::sandbox::Permit;
use crate::sys;
use crate::unwind::image::Image;

/// A symbol whose users are to go to another function.
pub struct Diversion {
    pub name: &'static [u8],
    pub from: usize,
    pub to: usize,
}

/// Rewrites each definition's own symbol, so that lazy bindings, `dlsym` and libraries that are loaded
/// later all find the new function. Then rewrites the words that are bound already.
///
/// The caller must hold the loader's lock. On an error, the rest is still done.
pub fn divert(permit: &Permit, diversions: impl Iterator<Item = Diversion> + Clone) -> sys::Result<()> {
    let mut result = Ok(());
    super::for_each_module(|module, image, is_permanent| {
        for Diversion { name, from, to } in diversions.clone().filter(|_| is_permanent && !module.is_shim()) {
            // SAFETY: it points into the module's symbol table.
            if let Some(symbol) = module.symbol(name).filter(|&symbol| !is_indirect(unsafe { &*symbol })) {
                let value = symbol as usize + core::mem::offset_of!(libc::Elf64_Sym, st_value);
                let [from, to] = [from, to].map(|address| address.wrapping_sub(module.bias));
                // SAFETY: the caller's two functions can stand in for each other.
                result = result.and(unsafe { replace(permit, image, value, from, to) });
            }
        }
    });
    let sources = diversions.clone().map(|diversion| diversion.from);
    let bounds = sources.clone().min().unwrap_or(0)..=sources.max().unwrap_or(0);
    super::for_each_module(|module, image, _| {
        let words = module.bound_words().filter(|(word, _)| !module.is_shim() && word.is_multiple_of(8));
        for (word, name) in words {
            // SAFETY: the loader wrote this word, and it is aligned.
            let value = unsafe { AtomicUsize::from_ptr(word as *mut usize) }.load(Relaxed);
            let name = bounds.contains(&value).then(name).flatten();
            if let Some(diversion) = name.and_then(|name| diversions.clone().find(|it| it.name == name)) {
                // SAFETY: as above.
                result = result.and(unsafe { replace(permit, image, word, diversion.from, diversion.to) });
            }
        }
    });
    result
}

/// Makes the loader overlook the shim's own definitions of `names` from now on. It skips a symbol whose
/// value is 0.
pub fn withdraw<'a>(permit: &Permit, names: impl Iterator<Item = &'a [u8]> + Clone) {
    let Some(shim) = super::modules().find(|module| module.is_shim()) else { return };
    let symbols = names.filter_map(|name| shim.symbol(name)).map(<*const libc::Elf64_Sym>::cast_mut);
    let (Some(first), Some(last)) = (symbols.clone().min(), symbols.clone().max()) else { return };
    let start = first as usize & !(PAGE_BYTES - 1);
    let bytes = last.wrapping_add(1) as usize - start;
    // SAFETY: the shim is linked with its symbols on read-only pages apart from its code.
    unsafe {
        if sys::protect(permit, start, bytes, libc::PROT_READ | libc::PROT_WRITE).is_ok() {
            symbols.for_each(|symbol| (&raw mut (*symbol).st_value).write_volatile(0));
            let _ = sys::protect(permit, start, bytes, libc::PROT_READ);
        }
    }
}

/// Changes the word at `address` if it holds `from`, even on a read-only page.
///
/// # Safety
/// It must be an aligned word of `image`, whose users can do with either value.
unsafe fn replace(permit: &Permit, image: Image, address: usize, from: usize, to: usize) -> sys::Result<()> {
    // SAFETY: by the caller. The page only gains a right, and then gets back those that it had.
    unsafe {
        let word = AtomicUsize::from_ptr(address as *mut usize);
        let write = || _ = word.compare_exchange(from, to, Release, Relaxed);
        if word.load(Relaxed) != from {
            return Ok(());
        }
        if sys::is_writable(permit, address)? {
            write();
            return Ok(());
        }
        let page = address & !(PAGE_BYTES - 1);
        let rights = libc::PROT_READ | if image.is_executable(address as u64) { libc::PROT_EXEC } else { 0 };
        sys::protect(permit, page, PAGE_BYTES, rights | libc::PROT_WRITE)?;
        write();
        sys::protect(permit, page, PAGE_BYTES, rights).map(drop)
    }
}
