//! Stacks to leave out, in the format of LeakSanitizer's suppression files.

use regex::RegexSet;

#[derive(Clone, Default)]
pub struct Suppressions {
    patterns: Vec<String>,
    set: RegexSet,
}

#[derive(Debug, thiserror::Error)]
pub enum Mistake {
    #[error("line {0} would suppress everything; name a function, a file or a module")]
    Everything(usize),
    #[error("line {0} has a NUL or a lone CR; save the file as UTF-8, with LF or CRLF")]
    NotText(usize),
    #[error("it has too many patterns; join some with *")]
    TooMany,
}

impl Suppressions {
    /// Each line is a pattern, with `leak:` before it or without. `#` begins a line of comment.
    pub fn parse(text: &str) -> Result<Self, Mistake> {
        let mut patterns = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
            let pattern = line.strip_prefix("leak:").unwrap_or(line).trim_start();
            match () {
                () if line.contains(['\0', '\r']) => return Err(Mistake::NotText(number)),
                () if line.is_empty() || line.starts_with('#') => {}
                () if pattern.trim_matches(['*', '^', '$']).is_empty() => {
                    return Err(Mistake::Everything(number));
                }
                () => patterns.push(pattern.to_owned()),
            }
        }
        let set =
            RegexSet::new(patterns.iter().map(|pattern| as_regex(pattern))).map_err(|_| Mistake::TooMany)?;
        Ok(Self { patterns, set })
    }

    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }

    pub(crate) fn first_match(&self, names: [&str; 3]) -> Option<u32> {
        let names = names.into_iter().filter(|_| !self.patterns.is_empty());
        names.filter_map(|name| self.set.matches(name).into_iter().next()).min().map(|index| index as u32)
    }
}

/// Only `*`, a first `^` and a last `$` are special.
fn as_regex(pattern: &str) -> String {
    let (start, rest) = pattern.strip_prefix('^').map_or(("", pattern), |rest| ("^", rest));
    let (end, rest) = rest.strip_suffix('$').map_or(("", rest), |rest| ("$", rest));
    format!("{start}{}{end}", rest.split('*').map(regex::escape).collect::<Vec<_>>().join(".*"))
}
