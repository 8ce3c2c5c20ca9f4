//! Numbers and other people's strings, as they are shown.

use std::borrow::Cow;

use bytesize::ByteSize;

pub fn bytes(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// With a comma between thousands.
pub fn count(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// `1 sample`, `2,000 samples`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn program_name(cmdline: &[String]) -> &str {
    cmdline.first().map_or("unknown", |program| file_name(program))
}

/// The start of `name`, as far as a file can be called that and a shell needs no quotes for it.
pub fn file_stem(name: &str) -> String {
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "._+-".contains(*c);
    let stem: String = name.trim_start_matches(['.', '-']).chars().take_while(is_plain).take(64).collect();
    if stem.is_empty() { "heap".into() } else { stem }
}

/// Spells out the characters that a terminal would obey, or that would reorder the line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(acts) {
        return text.into();
    }
    text.chars().map(|c| if acts(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_separated() {
        assert_eq!([999, 1000, 12_003_045].map(count), ["999", "1,000", "12,003,045"]);
    }

    #[test]
    fn terminal_escapes_become_text() {
        assert_eq!(printable("né\x1b[2J\n"), r"né\u{1b}[2J\n");
    }
}
