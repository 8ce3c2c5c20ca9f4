//! Finds the daemon and begins a recording. This runs while the process has one thread.

use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use heapd_wire::hello::{self, Hello};
use heapd_wire::shared::Layout;

use crate::recorder::BUFFERS;
use crate::recording::Recording;
use crate::sandbox::Permit;
use crate::settings::{Settings, SocketAddress};
use crate::sys::{self, Fd};
use crate::unwind::modules;
use crate::{procfs, socket};

/// What a uid from outside our user namespace reads as.
const OVERFLOW_UID: u32 = 65534;

/// A fork maps its memory where its parent's was. If it forked in a signal handler, the code that the
/// signal interrupted may be ours, and still point there.
static LAST_MAPPING: AtomicUsize = AtomicUsize::new(0);

pub struct Origin {
    pub forked: bool,
    pub from_start: bool,
    pub rival: &'static [u8],
}

/// Whether there may be a daemon.
pub fn is_worth_trying(permit: &Permit, settings: &Settings) -> bool {
    candidates(permit, settings).next().is_some()
}

/// Returns `None`, and leaves nothing behind, if the shim is to lie dormant.
pub fn begin(permit: &Permit, settings: &Settings, origin: Origin) -> Option<()> {
    let daemon = candidates(permit, settings).find_map(|address| dial(permit, address))?;
    let ring = (settings.layout.ring_words() > 0).then(|| map_ring(permit, settings.layout)).flatten();
    let (layout, memory, memfd) = match ring {
        Some((memory, memfd)) => (settings.layout, memory, Some(memfd)),
        None => {
            let layout = settings.layout.without_ring();
            (layout, sys::map(permit, LAST_MAPPING.load(Relaxed), layout.bytes(), None).ok()?, None)
        }
    };
    let hello = Hello {
        token: settings.token,
        layout,
        interval_bytes: settings.interval_bytes,
        forked: origin.forked,
        from_start: origin.from_start,
        bad_setting: settings.bad_setting,
        pid: sys::pid(permit),
        ppid: sys::parent_pid(permit),
        start_ticks: procfs::start_ticks(permit).unwrap_or(0),
        cmdline: settings.cmdline.as_bytes(),
        rival: origin.rival,
    };
    if greet(&daemon, &hello, memfd.as_ref()).is_none()
        || memfd.is_none() && socket::keep(permit, &daemon).is_err()
    {
        // SAFETY: it was mapped above, and nothing else knows of it.
        unsafe { sys::unmap(permit, memory, layout.bytes()) };
        return None;
    }
    LAST_MAPPING.store(memory.as_ptr() as usize, Relaxed);
    // SAFETY: a fresh mapping of that layout, which we never unmap.
    unsafe { Recording::begin(memory, layout, settings.interval_bytes) };
    // The daemon can name a static allocator only if it knows the program, sampled or not.
    modules::program()?.report(&Recording::current()?).then_some(())
}

fn candidates<'a>(permit: &'a Permit, settings: &'a Settings) -> impl Iterator<Item = &'a SocketAddress> {
    settings
        .sockets
        .iter()
        .flatten()
        .filter(|address| address.path().is_none_or(|path| sys::exists(permit, path)))
}

/// Addresses and paths are not for other users to see, and anybody can take an abstract name.
fn dial<'a>(permit: &'a Permit, address: &SocketAddress) -> Option<Fd<'a>> {
    let daemon = Fd::unix_socket(permit).ok()?;
    daemon.connect(address.as_bytes()).ok()?;
    let uid = daemon.peer_uid().ok()?;
    (uid == 0 || uid == sys::effective_uid(permit) || uid == OVERFLOW_UID && address.path().is_some())
        .then_some(daemon)
}

fn map_ring(permit: &Permit, layout: Layout) -> Option<(NonNull<u8>, Fd<'_>)> {
    let memfd = Fd::sealed_memfd(permit, layout.bytes()).ok()?;
    Some((sys::map(permit, LAST_MAPPING.load(Relaxed), layout.bytes(), Some(&memfd)).ok()?, memfd))
}

fn greet(daemon: &Fd, hello: &Hello<&[u8]>, memfd: Option<&Fd>) -> Option<()> {
    let mut buffer = BUFFERS.borrow()?;
    let words = buffer.first_chunk_mut::<{ hello::WORDS }>()?;
    hello.encode(words);
    daemon.send(words, memfd).ok()
}
