//! Finds a heap's highest moment.
//!
//! The maximum of a noisy estimate is too high, since it picks the luckiest moment. So the samples are split
//! at random. One half picks the moment, and the other half, the *witnesses*, measures it: they are
//! independent of that luck. Each stack saves what it held at its first change after a peak, so a new peak
//! costs nothing more than a count.

use super::stack::Live;

#[derive(Clone, Copy, Default)]
pub struct Peak {
    /// How many there have been.
    pub number: u64,
    pub time_ns: u64,
    /// Now, from all samples.
    pub live_bytes: u64,
    /// Now and at the most, from those that are no witnesses.
    level: u64,
    highest: u64,
}

impl Peak {
    pub fn add(&mut self, live: &Live, time_ns: u64) {
        self.live_bytes = self.live_bytes.wrapping_add(live.bytes);
        self.level = self.level.wrapping_add(live.half(false)[1]);
        if self.level > self.highest {
            (self.number, self.time_ns, self.highest) = (self.number + 1, time_ns, self.level);
        }
    }

    pub fn remove(&mut self, live: &Live) {
        self.live_bytes = self.live_bytes.wrapping_sub(live.bytes);
        self.level = self.level.wrapping_sub(live.half(false)[1]);
    }
}
