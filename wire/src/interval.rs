//! The interval that a user asks for: a number of bytes, or `auto`.

use core::fmt;

use crate::Corrupt;

pub const MAX_INTERVAL_BYTES: u64 = 1 << 40;
/// Where `auto` begins, and the finest that it gets.
pub const FINEST_AUTO_BYTES: u64 = 4096;

const AUTO_WORD: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Interval {
    /// The shim follows the program.
    #[default]
    Auto,
    /// From 1 to [`MAX_INTERVAL_BYTES`].
    Bytes(u64),
}

impl Interval {
    pub fn of_bytes(bytes: u64) -> Option<Self> {
        (1..=MAX_INTERVAL_BYTES).contains(&bytes).then_some(Self::Bytes(bytes))
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.trim_ascii().eq_ignore_ascii_case(b"auto") {
            return Some(Self::Auto);
        }
        Self::of_bytes(crate::size::parse(text)?)
    }

    /// Never 0.
    pub fn word(self) -> u64 {
        match self {
            Self::Auto => AUTO_WORD,
            Self::Bytes(bytes) => bytes,
        }
    }

    #[inline]
    pub fn from_word(word: u64) -> Result<Self, Corrupt> {
        if word == AUTO_WORD { Ok(Self::Auto) } else { Self::of_bytes(word).ok_or(Corrupt) }
    }

    /// What the first sample is drawn with.
    pub fn first_bytes(self) -> u64 {
        match self {
            Self::Auto => FINEST_AUTO_BYTES,
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// As [`parse`](Self::parse) reads it.
impl fmt::Display for Interval {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Bytes(bytes) => bytes.fmt(formatter),
        }
    }
}
