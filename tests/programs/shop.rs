//! Fills standard containers from the main thread and from another.

use std::collections::HashMap;

#[derive(Default)]
struct Cart(HashMap<u32, Vec<String>>);

impl Cart {
    #[inline(never)]
    fn add(&mut self, id: u32) {
        self.0.entry(id % 1000).or_default().push("x".repeat(200)); // add line
    }
}

fn fill() {
    let cart = Box::leak(Box::<Cart>::default());
    (0..50_000).for_each(|id| cart.add(id));
    std::hint::black_box(cart);
}

fn main() {
    let other = std::thread::spawn(fill);
    fill();
    other.join().unwrap();
}
