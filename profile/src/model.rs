//! A profile is a list of [`Process`]es, each a snapshot of one process image's heap.

use std::borrow::Cow;
use std::iter::Sum;
use std::ops::AddAssign;
use std::sync::Arc;

use foldhash::HashMap;

use crate::health::Health;
use crate::text::{file_name, program_name};

/// One moment on the three clocks that the file formats need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Clock {
    pub monotonic_ns: u64,
    pub boot_ns: u64,
    pub unix_ns: u64,
}

/// The indices in it are always valid.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    /// Tells the snapshots of one process image from those of others, within one daemon or file.
    pub recording: u64,
    pub pid: u32,
    /// 0 if unknown.
    pub ppid: u32,
    pub uid: u32,
    pub cmdline: Vec<String>,
    pub time: Clock,
    /// How long the recording had run by `time`.
    pub duration_ns: u64,
    pub health: Health,
    /// The program comes first.
    pub modules: Vec<Module>,
    pub frames: Vec<Frame>,
    pub samples: Vec<Sample>,
}

impl Process {
    pub fn name(&self) -> &str {
        program_name(&self.cmdline)
    }

    pub fn totals(&self) -> Totals {
        self.samples.iter().map(|sample| sample.totals).sum()
    }

    /// What has happened since `earlier`, a snapshot of the same recording with the same frame indices.
    /// More may have been freed than allocated.
    pub fn since(mut self, earlier: &Self) -> Self {
        let mut before = HashMap::<&[u32], Totals>::default();
        earlier.samples.iter().for_each(|sample| *before.entry(&sample.frames).or_default() += sample.totals);
        for Sample { frames, totals } in &mut self.samples {
            let Some(before) = before.remove(&**frames) else { continue };
            *totals = Totals {
                allocated_bytes: totals.allocated_bytes.saturating_sub(before.allocated_bytes),
                freed_bytes: totals.freed_bytes.saturating_sub(before.freed_bytes),
                allocated_blocks: totals.allocated_blocks.saturating_sub(before.allocated_blocks),
                freed_blocks: totals.freed_blocks.saturating_sub(before.freed_blocks),
                ..Totals::default()
            };
        }
        Self { duration_ns: self.duration_ns.saturating_sub(earlier.duration_ns), ..self }
    }

    pub fn module_of(&self, frame: &Frame) -> Option<&Module> {
        frame.module.map(|index| &self.modules[index as usize])
    }

    /// Innermost first.
    pub fn stack<'a>(&'a self, sample: &'a Sample) -> impl DoubleEndedIterator<Item = &'a Frame> + Clone {
        sample.frames.iter().map(|&index| &self.frames[index as usize])
    }

    /// The frame's lines, or for one without symbols a line that gives its module and offset.
    pub fn lines<'a>(&self, frame: &'a Frame) -> Cow<'a, [Line]> {
        if frame.lines.is_empty() {
            Cow::Owned(vec![Line::named(&address_label(self.module_of(frame), frame.address))])
        } else {
            Cow::Borrowed(&frame.lines)
        }
    }
}

pub(crate) fn address_label(module: Option<&Module>, address: u64) -> String {
    match module {
        Some(module) => format!("{}+{address:#x}", module.name()),
        None => format!("{address:#x}"),
    }
}

/// An executable or a shared library.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Module {
    pub path: String,
    pub build_id: Vec<u8>,
    /// The bounds of its code in the process.
    pub start: u64,
    pub end: u64,
    /// Where `start` lies in the file.
    pub file_offset: u64,
    /// What to add to an address in the file to get the address in the process.
    pub bias: u64,
    /// Why it has no symbols.
    pub missing_symbols: Option<String>,
}

impl Module {
    pub fn name(&self) -> &str {
        file_name(&self.path)
    }
}

/// A call instruction, or a marker such as `[cut short]`, which has a line but no module.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    pub module: Option<u32>,
    /// As the module's file states it. Without a module, the process's own.
    pub address: u64,
    /// The innermost inlined function first. Empty if the address has no symbol.
    pub lines: Arc<[Line]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    /// Demangled.
    pub function: Arc<str>,
    /// Empty if unknown.
    pub file: Arc<str>,
    /// 0 if unknown.
    pub number: u32,
}

impl Line {
    pub fn named(function: &str) -> Self {
        Self { function: function.into(), file: Arc::default(), number: 0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// Innermost first.
    pub frames: Arc<[u32]>,
    pub totals: Totals,
}

/// Estimates, already scaled up from the samples. They count from the start of the recording.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub allocated_bytes: u64,
    pub freed_bytes: u64,
    pub allocated_blocks: u64,
    pub freed_blocks: u64,
    /// Of the estimates of allocated and of live bytes.
    pub allocated_variance: f64,
    pub live_variance: f64,
}

impl Totals {
    pub fn live_bytes(&self) -> u64 {
        self.allocated_bytes.saturating_sub(self.freed_bytes)
    }

    pub fn live_blocks(&self) -> u64 {
        self.allocated_blocks.saturating_sub(self.freed_blocks)
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.allocated_bytes = self.allocated_bytes.saturating_add(other.allocated_bytes);
        self.freed_bytes = self.freed_bytes.saturating_add(other.freed_bytes);
        self.allocated_blocks = self.allocated_blocks.saturating_add(other.allocated_blocks);
        self.freed_blocks = self.freed_blocks.saturating_add(other.freed_blocks);
        self.allocated_variance += other.allocated_variance;
        self.live_variance += other.live_variance;
    }
}

impl Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut sum, part| {
            sum += part;
            sum
        })
    }
}
