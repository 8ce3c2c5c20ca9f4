//! The `heapd` command.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use heapd_daemon::config::Config;
use heapd_daemon::{Audience, Daemon};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;

use crate::sockets;

/// Keeps the heap profiles of the programs that load libheapshim.so, for heapctl to fetch.
#[derive(clap::Parser)]
#[command(name = "heapd", version, max_term_width = 100)]
pub struct Heapd {
    /// Listen here [default: $HEAPD_SOCKET, else $XDG_RUNTIME_DIR/heapd/heapd.sock, else
    /// /run/heapd/heapd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Read limits and other settings from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Heapd {
    pub fn run(self) -> Result<ExitCode> {
        let config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        // A log that cannot be written is no reason to stop.
        tracing_subscriber::fmt()
            .with_writer(io::stderr)
            .with_target(false)
            .log_internal_errors(false)
            .init();
        let endings = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        (endings | Signal::SIGXFSZ).thread_block()?;

        let path = sockets::candidates(self.socket).remove(0);
        let (listener, _claim) = listen(&path).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::AddrInUse => {
                anyhow!("{} is taken; stop the heapd that has it, or choose another --socket", path.display())
            }
            _ => anyhow!("cannot listen at {}: {error}; choose another --socket", path.display()),
        })?;
        let _daemon = Daemon::start(listener, config, Audience::Machine)?;
        tracing::info!(socket = %path.display(), "listening");
        let signal = endings.wait()?;
        tracing::info!(%signal, "stopping");
        Ok(ExitCode::SUCCESS)
    }
}

/// The sole right to a socket's path. The socket goes with it.
struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn listen(path: &Path) -> io::Result<(UnixListener, Option<Claim>)> {
    let address = sockets::address(path)?;
    if address.as_pathname().is_none() {
        return Ok((UnixListener::bind_addr(&address)?, None));
    }
    umask(Mode::from_bits_truncate(0o022));
    path.parent().map(fs::create_dir_all).transpose()?;
    umask(Mode::from_bits_truncate(0o077));
    let lock = File::options().create(true).append(true).open(path.with_added_extension("lock"))?;
    lock.try_lock()?;
    match path.symlink_metadata() {
        Ok(stale) if stale.file_type().is_socket() => fs::remove_file(path)?,
        Ok(_) => return Err(io::Error::other("a file that is not a socket is there")),
        Err(_) => {}
    }
    // Root's daemon serves every user, and anybody else's only its own.
    let private = umask(Mode::from_bits_truncate(if geteuid().is_root() { 0o111 } else { 0o177 }));
    let listener = UnixListener::bind_addr(&address);
    umask(private);
    Ok((listener?, Some(Claim { path: path.into(), _lock: lock })))
}
