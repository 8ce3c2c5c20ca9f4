//! Symbol names as their authors wrote them.

use cpp_demangle::{DemangleOptions, Symbol};

/// What compilers and linkers add to the name of a function's copy, part or version.
const SUFFIXES: [&str; 7] = [".cold", ".constprop.", ".isra.", ".llvm.", ".lto_priv.", ".part.", "@"];

pub fn is_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

/// A name that is not mangled stays as it is.
pub fn demangle(name: &str) -> String {
    if is_mangled(name) { symbol(name) } else { name.into() }
}

/// A name from an ELF file, which may also have a suffix.
pub fn symbol(name: &str) -> String {
    // A legacy Rust name has dots of its own, and is also valid as C++.
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}");
    }
    let name = &name[..SUFFIXES.iter().filter_map(|suffix| name.find(suffix)).min().unwrap_or(name.len())];
    let cpp = name.starts_with("_Z").then(|| Symbol::new(name).ok()).flatten();
    cpp.and_then(|symbol| symbol.demangle_with_options(&DemangleOptions::new().no_return_type()).ok())
        .unwrap_or_else(|| name.into())
}

#[cfg(test)]
mod tests {

    #[test]
    fn each_language_reads_as_its_source() {
        for (symbol, name) in [
            ("_ZN4shop4Cart3addEi", "shop::Cart::add(int)"),
            ("_ZN4shop4Cart3addEi.cold", "shop::Cart::add(int)"),
            ("_Z4growIiEPT_m", "grow<int>(unsigned long)"),
            ("_ZN4shop4cart3add17h0123456789abcdefE", "shop::cart::add"),
            ("_RNvNtCs1234_4shop4cart3add", "shop::cart::add"),
            ("parse.constprop.0", "parse"),
            ("fopen@@GLIBC_2.2.5", "fopen"),
            // As a C++ type, this would be `float`.
            ("f", "f"),
        ] {
            assert_eq!(super::symbol(symbol), name);
        }
    }
}
