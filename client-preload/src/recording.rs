//! The recording of this process image, and the way that records leave it.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use heapd_wire::Word;
use heapd_wire::record::{Alloc, Losses};
use heapd_wire::shared::{Layout, Shared};

use crate::per_image::PER_IMAGE;
use crate::sandbox::Permit;
use crate::settings::SETTINGS;
use crate::{socket, sys};

const PAUSE_NS: u32 = 50_000;
/// A few seconds in all.
const MAX_PAUSES: u32 = 30_000;

#[derive(Clone, Copy)]
pub struct Recording {
    pub shared: Shared<'static>,
    wait: bool,
}

impl Recording {
    /// Makes `memory` the current recording.
    ///
    /// # Safety
    /// It must be a fresh mapping of `layout`, which is the settings' layout with or without its ring,
    /// and it must never be unmapped.
    pub unsafe fn begin(memory: NonNull<u8>, layout: Layout, interval_bytes: u64) {
        PER_IMAGE.has_ring.store(layout.ring_words() > 0, Relaxed);
        PER_IMAGE.memory.store(memory.as_ptr().cast(), Release);
        Self::current().inspect(|recording| recording.shared.set_interval_bytes(interval_bytes));
    }

    /// Also returns a recording that was stopped, whose blocks still have to leave the filter.
    #[inline]
    pub fn current() -> Option<Self> {
        let memory = NonNull::new(PER_IMAGE.memory.load(Acquire))?;
        let settings = SETTINGS.get()?;
        let layout =
            if PER_IMAGE.has_ring.load(Relaxed) { settings.layout } else { settings.layout.without_ring() };
        // SAFETY: `begin` was given a lasting mapping of this layout, and all access to it is atomic.
        let memory = unsafe { core::slice::from_raw_parts::<Word>(memory.as_ptr(), layout.words()) };
        Some(Self { shared: Shared::new(memory, layout)?, wait: settings.wait })
    }

    /// The interval to sample at, unless the recording was stopped.
    #[inline]
    pub fn interval_bytes(&self) -> Option<u64> {
        Some(self.shared.interval_bytes()).filter(|&bytes| bytes > 0 && !self.shared.is_stopped())
    }

    /// Whether a sample is worth unwinding. With the daemon gone, none is.
    #[inline]
    pub fn may_have_room(&self) -> bool {
        self.wait || self.shared.ring().is_none_or(|ring| ring.has_room(Alloc::WORDS))
    }

    /// Returns false if the record could not be sent.
    #[inline]
    pub fn send(&self, record: &[u64]) -> bool {
        self.try_send(record) || self.wait && self.send_patiently(record)
    }

    #[inline]
    fn try_send(&self, record: &[u64]) -> bool {
        match self.shared.ring() {
            Some(ring) => ring.push(record),
            None => socket::send(self.shared, record),
        }
    }

    /// Waits for room, but only once for a daemon that has stopped reading.
    #[cold]
    fn send_patiently(&self, record: &[u64]) -> bool {
        let progress = || self.shared.ring().map_or_else(socket::sent_records, |ring| ring.consumed_words());
        let keep_waiting =
            |_: &u32| !self.shared.is_stopped() && PER_IMAGE.gave_up_at.load(Relaxed) != progress() + 1;
        for _ in (0..MAX_PAUSES).take_while(keep_waiting) {
            match Permit::get() {
                Some(permit) => sys::sleep(&permit, PAUSE_NS),
                None => (0..PAUSE_NS / 20).for_each(|_| core::hint::spin_loop()),
            }
            if self.try_send(record) {
                return true;
            }
        }
        PER_IMAGE.gave_up_at.store(progress() + 1, Relaxed);
        false
    }

    #[cold]
    pub fn count_losses(&self, losses: Losses) {
        self.shared.add_losses(losses);
        self.count_setback();
    }

    /// Lets the daemon know that there is a deferred free or a loss to look at.
    #[cold]
    pub fn count_setback(&self) {
        let earlier = self.shared.count_setback();
        if self.shared.ring().is_none() {
            socket::after_setback(self.shared, earlier);
        }
    }
}
