//! The two ways that records arrive, and their entry into the books.

mod memory;
mod ring;
mod stream;

use heapd_wire::record::{Record, Status};

pub use memory::{Memory, turn_away};
pub use ring::RingFeed;
pub use stream::StreamFeed;

use crate::books::{Books, Fault};

pub enum Feed {
    Ring(RingFeed),
    Stream(StreamFeed),
}

/// How a host's side of the feed has closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closing {
    /// The process image is gone, and all that it reported is booked.
    Complete,
    /// The process lives on without the recording.
    Detached,
    Unexplained,
}

impl Feed {
    /// Books about `budget_words` of what has arrived, and returns how many it was.
    pub fn drain(&mut self, books: &mut Books, budget_words: u64) -> Result<u64, Fault> {
        match self {
            Self::Ring(feed) => feed.drain(books, budget_words),
            Self::Stream(feed) => feed.drain(books, budget_words),
        }
    }

    /// Books everything that the host had reported before this call.
    pub fn catch_up(&mut self, books: &mut Books) -> Result<(), Fault> {
        match self {
            Self::Ring(feed) => feed.catch_up(books),
            Self::Stream(feed) => feed.catch_up(books),
        }
    }

    pub fn closing(&self) -> Option<Closing> {
        match self {
            Self::Ring(feed) => feed.closing(),
            Self::Stream(feed) => feed.closing(),
        }
    }

    pub fn status(&self) -> Status {
        match self {
            Self::Ring(feed) => feed.status(),
            Self::Stream(feed) => feed.status(),
        }
    }
}

/// Books a record of a kind that both transports carry.
fn book(books: &mut Books, record: Record) -> Result<(), Fault> {
    match record {
        Record::Alloc(alloc) => books.allocate(alloc),
        Record::Free(free) => books.free(free.slot),
        Record::Stack(stack) => books.add_stack(stack),
        Record::Module(module) => books.add_module(module),
        Record::Status(_) | Record::Goodbye { .. } => Err(Fault::Corrupt),
    }
}

impl From<heapd_wire::Corrupt> for Fault {
    fn from(_: heapd_wire::Corrupt) -> Self {
        Self::Corrupt
    }
}
