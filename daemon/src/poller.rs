//! Drains the rings. Hosts make no system call to wake us, so we look as often as the busiest needs.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::clock;
use crate::door::Door;
use crate::recording::Recording;
use crate::service::Audience;

const MIN_PAUSE: Duration = Duration::from_micros(250);
const MAX_PAUSE: Duration = Duration::from_millis(16);
const REVIEW_PERIOD: Duration = Duration::from_millis(250);
/// What one sweep books for one user, and for one process: a few milliseconds' work at most.
const USER_BUDGET_WORDS: u64 = 1 << 18;
const PROCESS_BUDGET_WORDS: u64 = 1 << 16;
/// The pause shrinks once a ring gathers more than this part of its size during one.
const BUSY_SHARE: u64 = 32;

/// Runs until the door is gone.
pub fn run(door: &Weak<Door>) {
    let (mut pause, mut reviewed) = (MIN_PAUSE, Instant::now());
    for turn in 0.. {
        let Some(door) = door.upgrade() else { return };
        if reviewed.elapsed() >= REVIEW_PERIOD {
            door.review();
            reviewed = Instant::now();
        }
        let (recordings, now_ns) = (door.registry.recordings(), clock::monotonic_ns());
        let load = sweep(&recordings, turn);
        let surveys = matches!(door.registry.audience, Audience::Run { .. });
        recordings.into_iter().for_each(|recording| recording.tick(now_ns, surveys));
        match load {
            Load::Behind => {
                pause = MIN_PAUSE;
                continue;
            }
            Load::Busy => pause = (pause / 4).max(MIN_PAUSE),
            Load::Calm => pause = (pause * 5 / 4).min(MAX_PAUSE),
        }
        drop(door);
        std::thread::sleep(pause);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Load {
    Calm,
    Busy,
    Behind,
}

/// Each `turn` starts with another recording, so that none is always last in its user's budget.
fn sweep(recordings: &[Arc<Recording>], turn: usize) -> Load {
    let (later, first) = recordings.split_at(turn % recordings.len().max(1));
    let mut spent_words = BTreeMap::<u32, u64>::new();
    let rings = first.iter().chain(later).filter(|recording| recording.hello.layout.ring_words() > 0);
    let loads = rings.map(|recording| {
        let spent = spent_words.entry(recording.uid()).or_default();
        if *spent >= USER_BUDGET_WORDS {
            return Load::Behind;
        }
        let words = recording.try_drain(PROCESS_BUDGET_WORDS).unwrap_or(0);
        *spent += words;
        match words {
            PROCESS_BUDGET_WORDS.. => Load::Behind,
            _ if words * BUSY_SHARE > recording.hello.layout.ring_words() as u64 => Load::Busy,
            _ => Load::Calm,
        }
    });
    loads.max().unwrap_or(Load::Calm)
}
