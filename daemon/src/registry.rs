//! Every recording, from its admission to the archive.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use heapd_profile::perfetto;
use heapd_wire::hello::Hello;
use heapd_wire::slots;
use parking_lot::Mutex;

use crate::accounts::{Accounts, Resource};
use crate::archive::{Archive, Kept, Refusal};
use crate::books::Books;
use crate::config::{Config, Limits};
use crate::feed::{self, Feed, Memory, RingFeed, StreamFeed};
use crate::peer::{Connection, Foreign, Peer};
use crate::recording::{Parts, Recording};
use crate::service::Audience;
use crate::symbols::{Helpers, Workers};

pub struct Registry {
    pub accounts: Accounts,
    pub audience: Audience,
    limits: Limits,
    workers: Arc<Workers>,
    entries: Mutex<Entries>,
}

struct Entries {
    last_id: u64,
    /// By id. One that has ended stays until its last profile is made.
    recordings: BTreeMap<u64, Arc<Recording>>,
    concluding: BTreeSet<u64>,
    archive: Archive,
}

/// Something that is known of a process.
pub enum Found {
    Recording(Arc<Recording>),
    Kept(Arc<Kept>),
    Refusal(Refusal),
}

impl Found {
    /// Later ones have higher ids.
    fn id(&self) -> u64 {
        match self {
            Self::Recording(recording) => recording.id,
            Self::Kept(kept) => kept.id,
            Self::Refusal(refusal) => refusal.id,
        }
    }

    pub fn pid(&self) -> u32 {
        match self {
            Self::Recording(recording) => recording.pid(),
            Self::Kept(kept) => kept.entry.pid,
            Self::Refusal(refusal) => refusal.pid,
        }
    }
}

impl Registry {
    pub fn new(config: Config, audience: Audience) -> Self {
        let Config { limits, symbols } = config;
        let archive = Archive::new(limits);
        Self {
            accounts: Accounts::new(limits),
            workers: Workers::new(symbols.debug_dirs, matches!(audience, Audience::Machine)),
            audience,
            limits,
            entries: Mutex::new(Entries {
                last_id: 0,
                recordings: BTreeMap::new(),
                concluding: BTreeSet::new(),
                archive,
            }),
        }
    }

    /// Begins a recording, or notes why not.
    pub fn admit(
        &self,
        connection: &Arc<Connection>,
        hello: Hello,
        sent: &mut Foreign,
    ) -> Option<Arc<Recording>> {
        if matches!(self.audience, Audience::Run { token, .. } if token != hello.token) {
            feed::turn_away(sent);
            return None;
        }
        let parts = self.prepare(connection, hello, sent);
        let parts = parts.map_err(|reason| self.refuse(&connection.peer, sent, reason)).ok()?;
        let mut entries = self.entries.lock();
        entries.last_id += 1;
        let recording = Recording::new(entries.last_id, parts);
        let earlier = entries.recordings.values().filter(|earlier| self.succeeds(&recording, earlier));
        earlier.for_each(|earlier| earlier.mark_succeeded());
        entries.recordings.insert(recording.id, recording.clone());
        tracing::debug!(pid = recording.pid(), uid = recording.uid(), "began a recording");
        Some(recording)
    }

    pub fn refuse(&self, peer: &Peer, sent: &mut Foreign, reason: String) {
        feed::turn_away(sent);
        let (pid, uid) = (peer.pid, peer.rights.uid);
        tracing::debug!(pid, uid, reason, "refused a process");
        let mut entries = self.entries.lock();
        entries.last_id += 1;
        let id = entries.last_id;
        entries.archive.note(Refusal { id, pid, uid, reason });
    }

    /// Oldest first.
    pub fn recordings(&self) -> Vec<Arc<Recording>> {
        self.entries.lock().recordings.values().cloned().collect()
    }

    pub fn refusals(&self) -> Vec<Refusal> {
        self.entries.lock().archive.refusals().cloned().collect()
    }

    /// All that `viewer` may see, oldest first.
    pub fn visible_to(&self, viewer: &Peer) -> Vec<Found> {
        let entries = self.entries.lock();
        let recordings = entries.recordings.values().filter(|recording| viewer.may_see(recording.uid()));
        let kept = entries.archive.kept().filter(|kept| viewer.may_see(kept.entry.uid));
        let refusals = entries.archive.refusals().filter(|refusal| viewer.may_see(refusal.uid));
        let mut found: Vec<Found> = (recordings.cloned().map(Found::Recording))
            .chain(kept.cloned().map(Found::Kept))
            .chain(refusals.cloned().map(Found::Refusal))
            .collect();
        found.sort_by_key(Found::id);
        found
    }

    /// Has the recording's worker make its last profile and hand it on, unless that is under way.
    pub fn conclude(self: &Arc<Self>, recording: &Arc<Recording>) {
        // Locked until the job is queued, so that a later caller's own job is sure to run after it.
        let mut entries = self.entries.lock();
        if entries.recordings.contains_key(&recording.id) && entries.concluding.insert(recording.id) {
            let (registry, ended) = (self.clone(), recording.clone());
            recording.worker.run(move |helpers| registry.hand_on(&ended, helpers));
        }
    }

    fn hand_on(&self, recording: &Arc<Recording>, helpers: &mut Helpers) {
        let entry = recording.entry();
        // Most forks only call exec, and would crowd out the profiles that matter.
        let is_idle_fork = recording.hello.forked
            && !(recording.has_left_sight() && matches!(self.audience, Audience::Run { .. }))
            && entry.health.as_ref().is_some_and(|health| {
                health.samples == 0 && heapd_profile::health::warnings(health).is_empty()
            });
        let process = (!is_idle_fork).then(|| recording.snapshot(helpers));
        recording.close_files(helpers);
        let kept = process.and_then(|process| match &self.audience {
            Audience::Machine => {
                Some(Kept { id: recording.id, entry, trace: perfetto::to_bytes([&process]) })
            }
            Audience::Run { on_end, .. } => {
                on_end(process);
                None
            }
        });
        let mut entries = self.entries.lock();
        entries.recordings.remove(&recording.id);
        entries.concluding.remove(&recording.id);
        kept.into_iter().for_each(|kept| entries.archive.keep(kept));
    }

    fn prepare(
        &self,
        connection: &Arc<Connection>,
        hello: Hello,
        sent: &mut Foreign,
    ) -> Result<Parts, String> {
        let (peer, layout) = (connection.peer.clone(), hello.layout);
        let uid = peer.rights.uid;
        let seat = self.accounts.take(uid, Resource::Processes, 1).ok_or_else(|| {
            let limit = self.limits.processes_per_user;
            format!("its user already had {limit} processes recording; raise limits.processes_per_user")
        })?;
        let worker = (self.workers.of(uid))
            .map_err(|error| format!("heapd could not start a thread: {error}; raise its limit on tasks"))?;
        let memory_charge = || self.accounts.open(uid, Resource::MemoryBytes);
        let feed = if layout.ring_words() > 0 {
            let memory = Memory::map(sent, layout).map_err(|error| {
                format!("heapd could not map its ring: {error}; start it with HEAPSHIM_TRANSPORT=socket")
            })?;
            Feed::Ring(RingFeed::new(memory, memory_charge()))
        } else {
            Feed::Stream(StreamFeed::new(connection.clone()))
        };
        let slot_count = slots::cell_count(layout.slot_levels());
        let books = Books::new(slot_count, self.limits.stacks_per_process, memory_charge());
        Ok(Parts { peer, hello, books, feed, worker, seat })
    }

    /// Whether `later` is what `earlier`'s process became by exec.
    fn succeeds(&self, later: &Recording, earlier: &Recording) -> bool {
        // The start time is the client's own word, which must not reach another user's recording.
        let same_owner = later.uid() == earlier.uid() || matches!(self.audience, Audience::Run { .. });
        !later.hello.forked
            && same_owner
            && (later.pid(), later.hello.start_ticks) == (earlier.pid(), earlier.hello.start_ticks)
    }
}
