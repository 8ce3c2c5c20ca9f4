//! The time, on the clocks that profiles carry.

use std::time::Duration;

use heapd_profile::Clock;
use nix::time::ClockId;

pub fn now() -> Clock {
    Clock {
        monotonic_ns: monotonic_ns(),
        boot_ns: read(ClockId::CLOCK_BOOTTIME),
        unix_ns: read(ClockId::CLOCK_REALTIME),
    }
}

pub fn monotonic_ns() -> u64 {
    read(ClockId::CLOCK_MONOTONIC)
}

fn read(clock: ClockId) -> u64 {
    clock.now().map_or(0, |time| Duration::from(time).as_nanos() as u64)
}
