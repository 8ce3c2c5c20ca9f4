//! Answers `heapctl`. To a user, other users' processes do not exist.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use heapd_profile::perfetto;
use heapd_protos::control::request::Command;
use heapd_protos::control::response::Result as Answer;
use heapd_protos::control::{Listing, Request, Response};
use prost::Message;
use tokio::io::Interest;
use tokio::time::timeout;

use crate::accounts::{Charge, Resource};
use crate::door::Door;
use crate::peer::{Connection, Peer};
use crate::registry::{Found, Registry};
use crate::service::Audience;

const MAX_REQUEST_BYTES: usize = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn serve(door: Arc<Door>, connection: Arc<Connection>, _seat: Charge) -> io::Result<()> {
    let (registry, viewer) = (door.registry.clone(), &connection.peer);
    if !matches!(registry.audience, Audience::Machine) {
        return Ok(());
    }
    let request = timeout(REQUEST_TIMEOUT, receive(&connection)).await??;
    tokio::task::spawn_blocking(move || door.review()).await?;
    let answer = match request.command {
        Some(Command::List(_)) => list(&registry, viewer).await?,
        Some(Command::Dump(request)) => dump(&registry, viewer, request.pid).await?,
        None => {
            Answer::Error("this heapd does not know that request; restart it to run the new version".into())
        }
    };
    let mut response = encode(answer);
    // A client that does not read keeps its answer in our memory. A small one is always allowed.
    let held_bytes = response.len().saturating_sub(1 << 20) as u64;
    let held = registry.accounts.take(viewer.rights.uid, Resource::MemoryBytes, held_bytes);
    if held.is_none() {
        response =
            encode(Answer::Error("your memory in heapd has run out; raise limits.memory_per_user".into()));
    }
    timeout(RESPONSE_TIMEOUT, send(&connection, &response)).await?
}

pub fn refuse_busy(connection: &Connection) {
    let reason = "you have too many connections to heapd; close some, or raise limits.connections_per_user";
    let _ = connection.socket().write(&encode(Answer::Error(reason.into())));
}

async fn list(registry: &Registry, viewer: &Peer) -> io::Result<Answer> {
    let entries = registry.visible_to(viewer).into_iter().filter_map(|found| match found {
        Found::Recording(recording) => Some(recording.entry()),
        Found::Kept(kept) => Some(kept.entry.clone()),
        Found::Refusal(_) => None,
    });
    Ok(Answer::Listing(Listing { entries: tokio::task::spawn_blocking(|| entries.collect()).await? }))
}

async fn dump(registry: &Registry, viewer: &Peer, pid: u32) -> io::Result<Answer> {
    Ok(match registry.visible_to(viewer).into_iter().rfind(|found| found.pid() == pid) {
        Some(Found::Recording(recording)) => {
            let (sender, trace) = tokio::sync::oneshot::channel();
            recording.worker.clone().run(move |helpers| {
                let _ = sender.send(perfetto::to_bytes([&recording.snapshot(helpers)]));
            });
            Answer::Trace(trace.await.map_err(io::Error::other)?)
        }
        Some(Found::Kept(kept)) => Answer::Trace(kept.trace.clone()),
        Some(Found::Refusal(refusal)) => {
            Answer::Error(format!("process {pid} was not recorded: {}", refusal.reason))
        }
        None => Answer::Error(format!(
            "heapd has no profile of a process {pid} of yours; `heapctl ps` lists those it has, and a program \
             joins when started with LD_PRELOAD=$(heapctl shim), unless it is static, setuid or under a \
             seccomp filter"
        )),
    })
}

fn encode(answer: Answer) -> Vec<u8> {
    Response { result: Some(answer) }.encode_length_delimited_to_vec()
}

async fn receive(connection: &Connection) -> io::Result<Request> {
    let watch = connection.watch(Interest::READABLE)?;
    let (mut request, mut length) = (vec![0; MAX_REQUEST_BYTES], 0);
    while length < MAX_REQUEST_BYTES {
        match watch.async_io(Interest::READABLE, |_| connection.receive(&mut request[length..])).await?.0 {
            0 => return Ok(Request::decode(&request[..length])?),
            bytes => length += bytes,
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

async fn send(connection: &Connection, mut response: &[u8]) -> io::Result<()> {
    let watch = connection.watch(Interest::WRITABLE)?;
    while !response.is_empty() {
        response =
            &response[watch.async_io(Interest::WRITABLE, |_| connection.socket().write(response)).await?..];
    }
    Ok(())
}
