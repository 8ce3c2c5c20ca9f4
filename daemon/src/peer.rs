//! The other end of a connection, as the kernel describes it.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use heapd_protos::symbols::Rights;
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The most descriptors that one message can carry.
const SCM_MAX_FD: usize = 253;
/// In the flags of `/proc/PID/stat`.
pub const PF_EXITING: u32 = 4;

#[derive(Clone, Debug)]
pub struct Peer {
    /// 0 if the process lies outside our pid namespace.
    pub pid: u32,
    /// As they were when it connected.
    pub rights: Rights,
}

impl Peer {
    /// One who may see everything.
    pub fn root() -> Self {
        Self { pid: 0, rights: Rights::default() }
    }

    pub fn may_see(&self, owner_uid: u32) -> bool {
        self.rights.uid == 0 || self.rights.uid == owner_uid
    }
}

/// A client's socket, which does not block.
pub struct Connection {
    pub peer: Peer,
    /// Taken only by `drop`.
    socket: Option<UnixStream>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let credentials = socket::getsockopt(&socket, sockopt::PeerCredentials)?;
        let rights = Rights { uid: credentials.uid(), gid: credentials.gid(), groups: groups(&socket) };
        Ok(Self { peer: Peer { pid: credentials.pid() as u32, rights }, socket: Some(socket) })
    }

    pub fn socket(&self) -> &UnixStream {
        self.socket.as_ref().expect("the connection is not being dropped")
    }

    /// It must be dropped before the connection.
    pub fn watch(&self, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
        watch(self.socket(), interest)
    }

    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Received> {
        receive(self.socket(), buffer)
    }
}

pub struct Received {
    /// 0 at the end.
    pub bytes: usize,
    pub descriptors: Foreign,
    /// Only a line tells.
    pub sender_pid: Option<u32>,
}

pub fn receive(socket: &UnixStream, buffer: &mut [u8]) -> io::Result<Received> {
    let mut control = nix::cmsg_space!([RawFd; SCM_MAX_FD], libc::ucred);
    let mut buffers = [IoSliceMut::new(buffer)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT;
    let message = socket::recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let mut received = Received { bytes: message.bytes, descriptors: Foreign::default(), sender_pid: None };
    for part in message.cmsgs()? {
        match part {
            ControlMessageOwned::ScmRights(numbers) => {
                // SAFETY: the kernel has just made these descriptors, for us alone.
                let owned = numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) });
                received.descriptors.0.extend(owned);
            }
            ControlMessageOwned::ScmCredentials(sender) => received.sender_pid = Some(sender.pid() as u32),
            _ => {}
        }
    }
    Ok(received)
}

/// For a message that is small enough to go in one piece.
pub fn send(socket: &UnixStream, bytes: &[u8], descriptor: Option<BorrowedFd>) -> io::Result<()> {
    let number = descriptor.map(|descriptor| [descriptor.as_raw_fd()]);
    let rights = number.as_ref().map(|number| ControlMessage::ScmRights(number));
    socket::sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(bytes)],
        rights.as_slice(),
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.socket().as_raw_fd()
    }
}

impl Drop for Connection {
    /// Unread messages may hold descriptors, which would close along with the socket.
    fn drop(&mut self) {
        let Some(stream) = self.socket.take() else { return };
        let _ = stream.shutdown(Shutdown::Both);
        if socket::recv(stream.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) != Ok(0) {
            drop(Foreign(vec![stream.into()]));
        }
    }
}

/// A second descriptor for tokio to wait on, since one number can be registered only once.
pub fn watch(file: &impl AsFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = file.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(copy, interest) }?)
}

/// Descriptors from a client. They close on a thread of their own, since closing a lingering socket or
/// a FUSE file takes as long as its owner likes.
#[derive(Default)]
pub struct Foreign(pub Vec<OwnedFd>);

impl Drop for Foreign {
    fn drop(&mut self) {
        let descriptors = std::mem::take(&mut self.0);
        if !descriptors.is_empty() {
            let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(|| drop(descriptors));
        }
    }
}

/// The peer's supplementary groups. With more than fit, it is taken to have none.
fn groups(socket: &UnixStream) -> Vec<u32> {
    let mut groups = [0u32; 1024];
    let mut bytes = size_of_val(&groups) as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes` bytes to `groups`.
    let status = unsafe {
        let place = groups.as_mut_ptr().cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERGROUPS, place, &raw mut bytes)
    };
    if status == 0 { groups[..bytes as usize / size_of::<u32>()].to_vec() } else { Vec::new() }
}
