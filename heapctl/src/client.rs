//! Asks a running heapd.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use heapd_protos::CONTROL_MAGIC;
use heapd_protos::control::request::Command;
use heapd_protos::control::response::Result as Answer;
use heapd_protos::control::{Dump, Entry, List, Request, Response};
use prost::Message;

use crate::sockets;

/// A dump may take longer, as long as heapd answers other requests within this time.
const PATIENCE: Duration = Duration::from_secs(10);
const STRANGE_ANSWER: &str = "heapd broke off or is of another version; restart it, and try again";

#[derive(clap::Args)]
pub struct Client {
    /// heapd's socket [default: $HEAPD_SOCKET, else $XDG_RUNTIME_DIR/heapd/heapd.sock, else
    /// /run/heapd/heapd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Client {
    pub fn list(&self) -> Result<Vec<Entry>> {
        let Answer::Listing(listing) = self.ask(Command::List(List {}))? else { bail!(STRANGE_ANSWER) };
        Ok(listing.entries)
    }

    /// Returns a Perfetto trace.
    pub fn dump(&self, pid: u32) -> Result<Vec<u8>> {
        let Answer::Trace(trace) = self.ask(Command::Dump(Dump { pid }))? else { bail!(STRANGE_ANSWER) };
        Ok(trace)
    }

    fn ask(&self, command: Command) -> Result<Answer> {
        let is_quick = matches!(command, Command::List(_));
        let mut daemon = self.connect()?;
        daemon.set_read_timeout(Some(PATIENCE))?;
        let request = [&CONTROL_MAGIC[..], &Request { command: Some(command) }.encode_to_vec()].concat();
        // A refusal can come, and the connection close, before the request is out.
        let _ = daemon.write_all(&request).and_then(|()| daemon.shutdown(Shutdown::Write));
        let mut response = Vec::new();
        while daemon.read_to_end(&mut response).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            if is_quick {
                bail!("heapd has not answered for {} s; see whether it is stopped", PATIENCE.as_secs());
            }
            self.list()?;
        }
        match Response::decode_length_delimited(&response[..]).ok().and_then(|response| response.result) {
            Some(Answer::Error(reason)) => bail!(reason),
            answer => answer.ok_or_else(|| anyhow!(STRANGE_ANSWER)),
        }
    }

    fn connect(&self) -> Result<UnixStream> {
        let mut failures = Vec::new();
        for path in sockets::candidates(self.socket.clone()) {
            match sockets::address(&path).and_then(|address| UnixStream::connect_addr(&address)) {
                Ok(daemon) => return Ok(daemon),
                Err(error) => failures.push(describe(&path.display().to_string(), &error)),
            }
        }
        bail!(
            "no heapd is listening at {}; start `heapd`, or set HEAPD_SOCKET to its socket",
            failures.join(" or ")
        )
    }
}

fn describe(path: &str, error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => path.into(),
        _ => format!("{path} ({error})"),
    }
}
