//! Test programs, which say in comments how they are built. `hosts/host.h` lists the directives.

use std::path::PathBuf;

pub struct Source {
    pub path: PathBuf,
    text: String,
}

impl Source {
    /// `path` is relative to `tests/`.
    pub fn new(path: &str) -> Self {
        let path = crate::asset(path);
        Self { text: std::fs::read_to_string(&path).unwrap(), path }
    }

    pub fn directive(&self, name: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix("// ")?.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The number of the line that ends in `comment`.
    pub fn line_of(&self, comment: &str) -> u32 {
        1 + self.text.lines().position(|line| line.ends_with(comment)).expect(comment) as u32
    }
}
