//! One binary, so that the product is built and linked against once.

mod attach;
mod attach_harm;
mod debug_files;
mod errors;
mod evidence;
mod fleet;
mod formats;
mod health;
mod hostile;
mod hosts;
mod inputs;
mod limits;
mod listings;
mod numbers;
mod outages;
mod pages;
mod rules;
mod run;
mod service;
mod software;
mod stacks;
mod symbols;
mod systemd;
mod terminal;
mod top;
mod users;
