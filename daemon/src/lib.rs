//! The daemon: takes in what hosts report, keeps the books, and answers `heapctl`.
//!
//! It may run as root for every user of a machine, so nothing that a client sends or maps is trusted,
//! and whatever a client can make it spend is charged to that client's account.
//!
//! One thread serves the sockets, one polls the rings, and each user has one for symbols. The review of
//! hosts that have gone, triggers, rules and pruning each have a slow one.

mod accounts;
mod archive;
pub mod attach;
pub mod books;
mod catalog;
mod cgroups;
mod clock;
pub mod config;
mod control;
mod door;
mod feed;
mod framing;
mod http;
mod keeper;
mod lines;
mod peer;
mod poller;
mod recording;
mod registry;
mod residence;
mod rules;
mod service;
mod store;
mod symbols;
mod triggers;

pub use archive::Refusal;
pub use http::Http;
pub use keeper::Inherited;
pub use peer::send;
pub use service::{Audience, Daemon, Facilities};
pub use store::Store;

/// Does a helper's whole work, if this process was started to be one. `shim` is the library's file.
pub fn serve_if_asked(shim: &[u8]) -> Option<std::process::ExitCode> {
    symbols::serve_if_asked().or_else(|| attach::serve_if_asked(shim))
}
