//! One binary, so that the product is built and linked against once.

mod attach;
mod attach_harm;
mod errors;
mod evidence;
mod fleet;
mod formats;
mod health;
mod hostile;
mod hosts;
mod limits;
mod numbers;
mod outages;
mod rules;
mod run;
mod service;
mod software;
mod stacks;
mod symbols;
mod systemd;
mod users;
