//! One module's symbol table and DWARF.

use std::ops::Range;

use addr2line::Loader;
use heapd_protos::symbols::Module;
use object::{Object, ObjectSymbol, SymbolKind};

use super::demangle::{demangle, is_mangled};
use super::elf::Elf;
use super::locate::Search;

pub struct Table {
    /// It has only the names that it exports.
    pub is_stripped: bool,
    /// In order of address, one for each start.
    functions: Vec<(Range<u64>, Box<str>)>,
    dwarf: Option<Loader>,
}

pub struct SourceLine {
    pub function: String,
    pub file: String,
    pub number: u32,
}

impl Table {
    pub fn load(elf: &Elf, module: &Module, search: &Search) -> Self {
        let has_dwarf = |elf: &&Elf| elf.parse().is_some_and(|parsed| parsed.has_debug_symbols());
        let has_symbols = |elf: &&Elf| elf.parse().is_some_and(|parsed| parsed.symbols().next().is_some());
        let separate = if has_dwarf(&elf) { None } else { search.debug_file(elf, module) };
        let files = || separate.iter().chain([elf]);
        let dwarf = files().find(has_dwarf).and_then(|file| {
            let supplement = search.supplement(file);
            Loader::new_with_sup(file.path(), supplement.as_ref().map(Elf::path)).ok()
        });
        let with_symbols = files().find(has_symbols);
        Self {
            is_stripped: dwarf.is_none() && with_symbols.is_none(),
            functions: functions(with_symbols.unwrap_or(elf)),
            dwarf,
        }
    }

    /// Innermost first. Empty if no function holds `address`.
    pub fn lines(&self, address: u64) -> Vec<SourceLine> {
        let mut lines = Vec::new();
        if let Some(mut frames) = self.dwarf.as_ref().and_then(|dwarf| dwarf.find_frames(address).ok()) {
            while let Ok(Some(frame)) = frames.next() {
                let function =
                    frame.function.as_ref().and_then(|name| name.raw_name().ok()).unwrap_or_default();
                let (file, number) = frame.location.map(|at| (at.file, at.line)).unwrap_or_default();
                lines.push(SourceLine {
                    function: function.into(),
                    file: file.unwrap_or_default().into(),
                    number: number.unwrap_or(0),
                });
            }
        }
        // A plain name in DWARF lacks its namespace, or is an internal alias such as `__GI___strdup`.
        match (lines.last_mut(), self.function_at(address)) {
            (Some(outermost), Some(name)) if !is_mangled(&outermost.function) => {
                outermost.function = name.into()
            }
            (None, Some(name)) => {
                lines.push(SourceLine { function: name.into(), file: String::new(), number: 0 })
            }
            _ => {}
        }
        lines.retain(|line| !line.function.is_empty());
        lines.iter_mut().for_each(|line| line.function = demangle(&line.function));
        lines
    }

    fn function_at(&self, address: u64) -> Option<&str> {
        let before = self.functions.partition_point(|(range, _)| range.start <= address);
        let (range, name) = self.functions[..before].last()?;
        range.contains(&address).then_some(name)
    }
}

/// Of several names for one function, the public one is kept.
fn functions(elf: &Elf) -> Vec<(Range<u64>, Box<str>)> {
    let Some(parsed) = elf.parse() else { return Vec::new() };
    let mut symbols: Vec<_> = (parsed.symbols().chain(parsed.dynamic_symbols()))
        .filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined() && symbol.size() > 0)
        .filter_map(|symbol| {
            let name = symbol.name().ok()?;
            let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
            Some((symbol.address(), symbol.is_local(), underscores, name, symbol.size()))
        })
        .collect();
    symbols.sort_unstable();
    symbols.dedup_by_key(|symbol| symbol.0);
    symbols
        .into_iter()
        .map(|(start, _, _, name, size)| (start..start.saturating_add(size), name.into()))
        .collect()
}
