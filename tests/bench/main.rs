//! The benchmarks. `docs/performance.md` has their method and results.

mod answers;
mod attach;
mod duel;
mod overhead;

fn main() {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let (only, row) = (arguments.next(), arguments.next().unwrap_or_default());
    let benchmarks: [(&str, &dyn Fn()); _] = [
        ("overhead", &|| overhead::report(&row)),
        ("attach", &attach::report),
        ("answers", &answers::report),
    ];
    for (_, report) in benchmarks.iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == name)) {
        report();
    }
}
