//! Start-up, fork and exit.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use heapd_wire::identity::mix;
use heapd_wire::record::Losses;

use crate::connect::{self, Origin};
use crate::recording::Recording;
use crate::sandbox::{self, Permit};
use crate::set_once::SetOnce;
use crate::settings::{SETTINGS, Settings};
use crate::{clock, hooks, linker, per_image, recorder, sampler, socket, sys, unwind};

pub type Constructor = unsafe extern "C" fn(c_int, *const *const c_char, *const *const c_char);

/// Set by an allocation that finds no recording.
pub(crate) static MISSED_ALLOCATIONS: AtomicBool = AtomicBool::new(false);
static RIVAL: SetOnce<&[u8]> = SetOnce::new();

/// The library's constructor. It is linked to run before all others, libc's included, so that their
/// allocations are seen. libc's `environ` is not set yet.
///
/// # Safety
/// glibc passes the arguments and the environment, as null-terminated arrays of C strings.
pub unsafe extern "C" fn start(_: c_int, arguments: *const *const c_char, environment: *const *const c_char) {
    let Some(permit) = Permit::get() else { return };
    hooks::resolve(&permit);
    // A setuid or setcap program must not obey the environment of whoever started it.
    // SAFETY: reads a value that the loader saved.
    if !linker::is_glibc() || unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return;
    }
    // SAFETY: by the caller.
    SETTINGS.set(unsafe { Settings::read(strings(arguments), strings(environment)) });
    // Up to here the shim has made only system calls that the loader makes too.
    let trusted_filters = SETTINGS.get().and_then(|settings| settings.trusted_filters);
    let Some(permit) = sandbox::check_inherited_filters(permit, trusted_filters) else { return };
    if !per_image::arm(&permit) {
        return;
    }
    clock::start();
    unwind::start(&permit);
    if let Some(rival) = linker::rival(b"malloc") {
        let program = unwind::modules::program().map(|program| program.path());
        RIVAL.set(if rival.path().is_empty() { program.unwrap_or(b"the program") } else { rival.path() });
    }
    follow_forks();
    begin(permit, false);
}

/// The library's destructor. Recording goes on after it, since the host may still allocate.
pub extern "C" fn finish() {
    if let Some(recording) = Recording::current().filter(|recording| recording.shared.ring().is_none()) {
        socket::say_goodbye(recording.shared);
    }
}

fn begin(permit: Permit, forked: bool) -> Option<()> {
    let settings = SETTINGS.get()?;
    let permit =
        if forked { sandbox::check_inherited_filters(permit, settings.trusted_filters)? } else { permit };
    let entropy = || mix(mix(clock::now_ns(), sys::pid(&permit).into()), &raw const settings as u64);
    sampler::reseed(settings.seed.unwrap_or_else(entropy));
    let from_start = forked || !MISSED_ALLOCATIONS.load(Relaxed);
    connect::begin(
        &permit,
        settings,
        Origin { forked, from_start, rival: RIVAL.get().copied().unwrap_or_default() },
    )
}

fn follow_forks() {
    type Handler = Option<extern "C" fn()>;
    type Register = unsafe extern "C" fn(Handler, Handler, Handler, *mut c_void) -> c_int;

    if let Some(address) = linker::find_next(b"__register_atfork") {
        // SAFETY: this is glibc's function behind `pthread_atfork`. A null handle means that the handlers
        // stay for good, and the shim is never unloaded.
        unsafe {
            let register = core::mem::transmute::<usize, Register>(address);
            register(Some(before_fork), None, Some(in_child), core::ptr::null_mut());
        }
    }
}

extern "C" fn before_fork() {
    sampler::before_fork();
    let Some(settings) = SETTINGS.get().filter(|_| Recording::current().is_some()) else { return };
    if !Permit::get().is_some_and(|permit| connect::is_worth_trying(&permit, settings)) {
        count_unseen_fork();
    }
}

/// A child that cannot connect has no way to say so itself.
pub(crate) fn count_unseen_fork() {
    if let Some(recording) = Recording::current() {
        recording.count_losses(Losses { unseen_forks: 1, ..Losses::default() });
    }
}

/// Connects at once: a worker's next step is often to give up the right to.
extern "C" fn in_child() {
    sandbox::after_fork();
    // SAFETY: the other threads are gone, and this one is in `fork`, not in the middle of a sample.
    unsafe {
        recorder::BUFFERS.reclaim();
        unwind::after_fork();
    }
    if let Some(permit) = Permit::get() {
        socket::close_inherited(&permit);
        begin(permit, true);
    }
}

/// # Safety
/// `array` must be null or a null-terminated array of C strings that last for `'a`.
unsafe fn strings<'a>(array: *const *const c_char) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: by the caller; we stop at the first null.
    (0..).map_while(move |index| unsafe {
        array
            .wrapping_add(index)
            .as_ref()
            .filter(|string| !string.is_null())
            .map(|&string| CStr::from_ptr(string))
    })
}
