//! Finds symbols in the loader's list of modules.
//!
//! `dlsym` would do it, but it takes the loader's lock, allocates when it fails, and may itself be
//! interposed. The list is walked without the lock, so this is for start-up, when nothing unloads.

use core::ffi::{CStr, c_char};

use libc::Elf64_Sym;

use crate::arch::{self, PAGE_BYTES};
use crate::sandbox::Permit;
use crate::sys;

const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const DT_VERSYM: i64 = 0x6fff_fff0;
const STT_GNU_IFUNC: u8 = 10;
const VERSION_HIDDEN: u16 = 0x8000;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// The public part of the loader's `struct link_map`.
#[repr(C)]
pub struct LinkMap {
    pub bias: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: *const LinkMap,
}

#[repr(C)]
struct DebugInterface {
    version: i32,
    first: *const LinkMap,
    breakpoint: usize,
}

unsafe extern "C" {
    /// The shim's own dynamic section.
    static _DYNAMIC: Dynamic;
}

/// Under another libc the hooks only forward.
pub fn is_glibc() -> bool {
    arch::loader_variables().0 != 0
}

/// The address of the first definition of `name`.
pub fn find(name: &[u8]) -> Option<usize> {
    modules().find_map(|module| module.address_of(name))
}

/// The address of the first definition of `name` after the shim's own.
pub fn find_next(name: &[u8]) -> Option<usize> {
    modules().skip_while(|module| !module.is_shim()).skip(1).find_map(|module| module.address_of(name))
}

/// The module, if any, whose definition of `name` outranks the shim's.
pub fn rival(name: &[u8]) -> Option<&'static LinkMap> {
    modules().take_while(|module| !module.is_shim()).find(|module| module.symbol(name).is_some())
}

/// Makes the loader overlook the shim's own definitions of `names` from now on.
pub fn withdraw<'a>(permit: &Permit, names: impl Iterator<Item = &'a [u8]> + Clone) {
    let Some(shim) = modules().find(|module| module.is_shim()) else { return };
    let symbols = names.filter_map(|name| shim.symbol(name)).map(<*const Elf64_Sym>::cast_mut);
    let (Some(first), Some(last)) = (symbols.clone().min(), symbols.clone().max()) else { return };
    let start = first as usize & !(PAGE_BYTES - 1);
    let bytes = last.wrapping_add(1) as usize - start;
    // SAFETY: the shim is linked with its symbols on read-only pages apart from its code, and no other
    // thread is running yet. The loader skips a symbol whose value is 0.
    unsafe {
        if sys::protect(permit, start, bytes, libc::PROT_READ | libc::PROT_WRITE).is_ok() {
            symbols.for_each(|symbol| (&raw mut (*symbol).st_value).write_volatile(0));
            let _ = sys::protect(permit, start, bytes, libc::PROT_READ);
        }
    }
}

/// Some address in the loader's own code.
pub fn address_in_loader() -> Option<usize> {
    debug_interface().map(|interface| interface.breakpoint)
}

fn debug_interface() -> Option<&'static DebugInterface> {
    // SAFETY: each variable has the type that its loader documents for debuggers.
    unsafe {
        match arch::loader_variables() {
            (0, 0) => None,
            (0, musl) => (*(musl as *const *const DebugInterface)).as_ref(),
            (glibc, _) => (glibc as *const DebugInterface).as_ref(),
        }
    }
}

fn modules() -> impl Iterator<Item = &'static LinkMap> {
    // SAFETY: the entries of the modules that a program starts with are never freed.
    unsafe {
        core::iter::successors(debug_interface().and_then(|list| list.first.as_ref()), |module| {
            module.next.as_ref()
        })
    }
}

impl LinkMap {
    /// Empty for the program itself.
    pub fn path(&self) -> &[u8] {
        // SAFETY: the loader keeps a C string there for as long as the entry.
        if self.name.is_null() { b"" } else { unsafe { CStr::from_ptr(self.name) }.to_bytes() }
    }

    fn is_shim(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    fn address_of(&self, name: &[u8]) -> Option<usize> {
        // SAFETY: it points into the module's symbol table.
        let symbol = unsafe { &*self.symbol(name)? };
        let address = self.bias.wrapping_add(symbol.st_value as usize);
        if symbol.st_info & 0xf != STT_GNU_IFUNC {
            return Some(address);
        }
        // SAFETY: an indirect function's symbol names a resolver, which returns the real address.
        Some(unsafe { core::mem::transmute::<usize, extern "C" fn() -> usize>(address)() })
    }

    fn table<T>(&self, tag: i64) -> Option<*const T> {
        // SAFETY: a dynamic section ends with tag 0, and we stop there.
        let entries = (0..).map_while(|index| unsafe { self.dynamic.wrapping_add(index).as_ref() });
        let address = entries.take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag)?.value;
        // glibc adds the bias in place, unless the section is read-only. musl never does.
        Some(if address < self.bias { address.wrapping_add(self.bias) } else { address } as *const T)
    }

    fn symbol(&self, name: &[u8]) -> Option<*const Elf64_Sym> {
        let (symbols, strings) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: these are the tables that the loader itself searches, and we follow them as it does.
        unsafe {
            let defines = |index: &u32| {
                let symbol = &*symbols.add(*index as usize);
                symbol.st_shndx != 0
                    && versions.is_none_or(|versions| *versions.add(*index as usize) & VERSION_HIDDEN == 0)
                    && name
                        .iter()
                        .chain(&[0])
                        .zip(symbol.st_name as usize..)
                        .all(|(&byte, at)| *strings.add(at) as u8 == byte)
            };
            let index = match self.table(DT_GNU_HASH) {
                Some(table) => gnu_chain(table, name).find(defines),
                None => sysv_chain(self.table(DT_HASH)?, name).find(defines),
            };
            Some(symbols.add(index? as usize))
        }
    }
}

/// The indices of the symbols in `name`'s bucket.
///
/// # Safety
/// `table` must be a loaded module's `DT_GNU_HASH`.
unsafe fn gnu_chain(table: *const u32, name: &[u8]) -> impl Iterator<Item = u32> {
    let hash = name.iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
    // SAFETY: four words of header, the Bloom filter, the buckets, then a word for each hashed symbol.
    let word = move |index: u32| unsafe { *table.add(index as usize) };
    let (bucket_count, first_hashed, buckets) = (word(0), word(1), 4 + 2 * word(2));
    let first =
        hash.checked_rem(bucket_count).map(|bucket| word(buckets + bucket)).filter(|&index| index != 0);
    core::iter::successors(first, move |index| {
        (word(buckets + bucket_count + index - first_hashed) & 1 == 0).then_some(index + 1)
    })
}

/// # Safety
/// `table` must be a loaded module's `DT_HASH`.
unsafe fn sysv_chain(table: *const u32, name: &[u8]) -> impl Iterator<Item = u32> {
    let hash = name.iter().fold(0u32, |hash, &byte| {
        let hash = (hash << 4).wrapping_add(byte.into());
        (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
    });
    // SAFETY: two words of header, the buckets, then a word for each symbol.
    let word = move |index: u32| unsafe { *table.add(index as usize) };
    let first = hash.checked_rem(word(0)).map(|bucket| word(2 + bucket));
    core::iter::successors(first, move |index| Some(word(2 + word(0) + index)))
        .take_while(|&index| index != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookups_agree_with_dlsym() {
        // A plain function, an indirect one, one with two versions, and one that does not exist.
        for name in [c"malloc", c"strlen", c"pthread_cond_wait", c"no_such_symbol"] {
            // SAFETY: the name is a C string.
            let expected = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
            assert_eq!(find_next(name.to_bytes()).unwrap_or(0), expected as usize, "{name:?}");
        }
    }
}
