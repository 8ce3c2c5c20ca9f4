//! The configuration file. `docs/reference.md` describes each key.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, de};

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub limits: Limits,
    pub symbols: Symbols,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub stacks_per_process: u32,
    pub processes_per_user: u64,
    /// Those that have not said who they are yet, and those of `heapctl`.
    pub connections_per_user: u64,
    #[serde(deserialize_with = "size")]
    pub memory_per_user: u64,
    pub ended_processes_per_user: usize,
    #[serde(deserialize_with = "size")]
    pub ended_memory_per_user: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            stacks_per_process: 1_000_000,
            processes_per_user: 4096,
            connections_per_user: 128,
            memory_per_user: 2 << 30,
            ended_processes_per_user: 256,
            ended_memory_per_user: 256 << 20,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct Symbols {
    /// Searched for debug files before `/usr/lib/debug`.
    pub debug_dirs: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {reason}; name a UTF-8 text file with --config", path.display())]
    Unreadable { path: PathBuf, reason: std::io::Error },
    #[error("{}, line {line}: {mistake}", path.display())]
    Mistake { path: PathBuf, line: usize, mistake: String },
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = std::fs::read_to_string(path)
            .map_err(|reason| ConfigError::Unreadable { path: path.into(), reason })?;
        toml::from_str(&text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&byte| byte == b'\n').count();
            ConfigError::Mistake { path: path.into(), line, mistake: error.message().into() }
        })
    }
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a size, such as \"512MiB\"")]
    enum Size {
        Bytes(u64),
        Text(String),
    }

    match Size::deserialize(deserializer)? {
        Size::Bytes(bytes) => Ok(bytes),
        Size::Text(text) => heapd_wire::size::parse(text.as_bytes()).ok_or_else(|| {
            de::Error::custom(format!("{text:?} is not a size; write one such as \"512MiB\""))
        }),
    }
}
