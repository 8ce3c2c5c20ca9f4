//! The socket transport: a system call for each record.
//!
//! The descriptor lives in the host's table, where the host may close or reuse it, so each use first
//! checks that it is still ours.
//!
//! The daemon cannot see our slots or counters here. When the socket is full, a reserve in its buffer
//! carries word that the books are behind. The next record that finds room first sends what is owed.

use core::mem::ManuallyDrop;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use heapd_wire::record::{Free, GOODBYE_RECORD, Status};
use heapd_wire::shared::Shared;

use crate::clock;
use crate::per_image::PER_IMAGE;
use crate::recording::Recording;
use crate::sandbox::Permit;
use crate::sys::{self, Fd};

/// 0 if there is none. A fork inherits these, and needs them to close its copy.
static DESCRIPTOR: AtomicUsize = AtomicUsize::new(0);
static DEVICE: AtomicU64 = AtomicU64::new(0);
static INODE: AtomicU64 = AtomicU64::new(0);
/// The largest send buffer that the kernel allows us. The last quarter is the reserve.
static BUFFER_BYTES: AtomicU32 = AtomicU32::new(0);
static SENT_RECORDS: AtomicU64 = AtomicU64::new(0);

/// Keeps a connection under a high number, out of the way of hosts that count on the low ones.
pub fn keep(permit: &Permit, socket: &Fd) -> sys::Result<()> {
    let limit = sys::soft_limit(permit, libc::RLIMIT_NOFILE)?.min(1024);
    let socket = socket.duplicate_from((limit - limit / 16).saturating_sub(1).max(3))?;
    let (device, inode) = socket.identity()?;
    socket.set_send_buffer_bytes(4 << 20);
    BUFFER_BYTES.store(socket.send_buffer_bytes()?, Relaxed);
    close_reserve(&socket);
    DEVICE.store(device, Relaxed);
    INODE.store(inode, Relaxed);
    DESCRIPTOR.store(socket.into_number() as usize, Release);
    Ok(())
}

/// Closes a fork's copy of its parent's connection.
pub fn close_inherited(permit: &Permit) {
    drop(ours(permit).map(ManuallyDrop::into_inner));
    DESCRIPTOR.store(0, Relaxed);
}

/// Ends the connection in a way that the daemon sees as incomplete. The descriptor stays open, since
/// another thread may be about to use its number.
pub fn hang_up(permit: &Permit) {
    if let (Some(socket), Some(recording)) = (ours(permit), Recording::current()) {
        recording.shared.stop();
        socket.shut_down();
    }
}

pub fn send(shared: Shared, record: &[u64]) -> bool {
    with_socket(shared, |socket| {
        catch_up(shared, socket)?;
        socket.send(record, None)?;
        SENT_RECORDS.fetch_add(1, Relaxed);
        Ok(())
    })
}

pub fn sent_records() -> u64 {
    SENT_RECORDS.load(Relaxed)
}

/// `earlier` is the number of setbacks before this one.
pub fn after_setback(shared: Shared, earlier: u64) {
    if earlier <= PER_IMAGE.settled.load(Relaxed) {
        with_socket(shared, |socket| {
            catch_up(shared, socket)
                .or_else(|_| with_reserve(socket, || send_status(shared, socket, earlier)))
        });
    }
}

pub fn say_goodbye(shared: Shared) {
    with_socket(shared, |socket| {
        with_reserve(socket, || {
            let _ = catch_up(shared, socket);
            socket.send(&GOODBYE_RECORD, None)
        })
    });
}

/// Sends the frees that were deferred, and then the counters.
fn catch_up(shared: Shared, socket: &Fd) -> sys::Result<()> {
    let setbacks = shared.setbacks();
    if setbacks <= PER_IMAGE.settled.load(Relaxed) {
        return Ok(());
    }
    // A full socket should fail here, not after a search of all the slots.
    send_status(shared, socket, 0)?;
    let slots = shared.slots();
    for slot in slots.deferred() {
        if let Err(error) = socket.send(&Free { slot, time_ns: clock::now_ns() }.encode(), None) {
            slots.defer(slot);
            // Another thread may have passed the slot while we held it, and think all is settled.
            shared.count_setback();
            return Err(error);
        }
        slots.release(slot);
    }
    // Raised first: a setback from now on announces itself, and an earlier one is in this status.
    let before = PER_IMAGE.settled.fetch_max(setbacks, core::sync::atomic::Ordering::SeqCst);
    send_status(shared, socket, setbacks).inspect_err(|_| PER_IMAGE.settled.store(before, Relaxed))
}

fn send_status(shared: Shared, socket: &Fd, settled: u64) -> sys::Result<()> {
    socket.send(&Status { setbacks: shared.setbacks(), settled, losses: shared.losses() }.encode(), None)
}

fn with_reserve(socket: &Fd, action: impl FnOnce() -> sys::Result<()>) -> sys::Result<()> {
    socket.set_send_buffer_bytes(BUFFER_BYTES.load(Relaxed));
    let result = action();
    close_reserve(socket);
    result
}

fn close_reserve(socket: &Fd) {
    socket.set_send_buffer_bytes(BUFFER_BYTES.load(Relaxed) / 4 * 3);
}

/// Stops the recording if the connection is gone. Returns whether `action` succeeded.
fn with_socket(shared: Shared, action: impl FnOnce(&Fd) -> sys::Result<()>) -> bool {
    let Some(permit) = Permit::get().filter(|_| !shared.is_stopped()) else { return false };
    let Some(socket) = ours(&permit) else {
        shared.stop();
        return false;
    };
    let result = action(&socket);
    if !matches!(result, Ok(()) | Err(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM)) {
        shared.stop();
        socket.shut_down();
    }
    result.is_ok()
}

fn ours(permit: &Permit) -> Option<ManuallyDrop<Fd<'_>>> {
    let number = Some(DESCRIPTOR.load(Acquire)).filter(|&number| number != 0)?;
    let socket = ManuallyDrop::new(Fd::adopt(permit, number));
    (socket.identity() == Ok((DEVICE.load(Relaxed), INODE.load(Relaxed)))).then_some(socket)
}
