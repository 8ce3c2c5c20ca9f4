//! The time, on the clocks that profiles carry.

use std::time::Duration;

use heapd_profile::Clock;
use nix::time::ClockId;

pub fn now() -> Clock {
    let read = |clock: ClockId| clock.now().map_or(0, |time| Duration::from(time).as_nanos() as u64);
    Clock {
        monotonic_ns: read(ClockId::CLOCK_MONOTONIC),
        boot_ns: read(ClockId::CLOCK_BOOTTIME),
        unix_ns: read(ClockId::CLOCK_REALTIME),
    }
}
