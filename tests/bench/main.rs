//! The benchmarks. `docs/performance.md` has their method and results.

mod duel;
mod overhead;

fn main() {
    let filter = std::env::args().skip(1).find(|argument| argument != "--bench").unwrap_or_default();
    overhead::report(&filter);
}
