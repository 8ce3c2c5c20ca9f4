//! The daemon: takes in what hosts report, keeps the books, and answers `heapctl`.
//!
//! It may run as root for every user of a machine, so nothing that a client sends or maps is trusted,
//! and whatever a client can make it spend is charged to that client's [account](accounts).
//!
//! One thread serves the sockets, one polls the rings, and each user has one for [`symbols`].

mod accounts;
mod archive;
pub mod books;
mod clock;
pub mod config;
mod control;
mod door;
mod feed;
mod peer;
mod poller;
mod recording;
mod registry;
mod service;
pub mod symbols;

pub use archive::Refusal;
pub use service::{Audience, Daemon};
