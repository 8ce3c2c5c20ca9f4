//! Starts the daemon's threads, and is what a program that embeds it holds.

use std::io;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};

use heapd_profile::Process;
use heapd_profile::health::State;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;

use crate::archive::Refusal;
use crate::config::Config;
use crate::door::Door;
use crate::poller;
use crate::recording::Recording;
use crate::registry::Registry;

/// Whom a daemon serves.
pub enum Audience {
    /// Anybody who can reach the socket. Last profiles are kept for `heapctl dump`.
    Machine,
    /// The processes that know `token`. Last profiles go to `on_end`, and requests are not answered.
    Run { token: u64, on_end: Box<dyn Fn(Process) + Send + Sync> },
}

/// The program's `main` must begin with [`symbols::serve_if_asked`](crate::symbols::serve_if_asked).
pub struct Daemon {
    door: Arc<Door>,
    _runtime: Runtime,
}

impl Daemon {
    pub fn start(listener: UnixListener, config: Config, audience: Audience) -> io::Result<Self> {
        // Each recording takes a descriptor.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("sockets")
            .enable_all()
            .build()?;
        let door = Door::new(listener, Arc::new(Registry::new(config, audience)), runtime.handle().clone())?;
        let (served, polled) = (door.clone(), Arc::downgrade(&door));
        runtime.spawn(async {
            if let Err(error) = served.serve().await {
                tracing::error!(%error, "cannot watch the socket");
            }
        });
        std::thread::Builder::new().name("rings".into()).spawn(move || poller::run(&polled))?;
        Ok(Self { door, _runtime: runtime })
    }

    /// A profile of each process that is still running.
    pub fn snapshots(&self) -> impl Iterator<Item = Process> {
        self.door.review();
        let running = self.door.registry.recordings().into_iter().filter(|recording| recording.is_running());
        running.filter_map(snapshot).filter(|process| process.health.state() == State::Running)
    }

    /// Hands on a last profile of every process, running or not, and returns once that is done.
    pub fn conclude_all(&self) {
        self.door.review();
        let recordings = self.door.registry.recordings();
        let (done, all_done) = mpsc::channel::<()>();
        for recording in &recordings {
            self.door.registry.conclude(recording);
            let done = done.clone();
            recording.worker.run(|_| drop(done));
        }
        drop(done);
        let _ = all_done.recv();
    }

    pub fn refusals(&self) -> Vec<Refusal> {
        self.door.registry.refusals()
    }
}

fn snapshot(recording: Arc<Recording>) -> Option<Process> {
    let (sender, process) = mpsc::channel();
    recording.worker.clone().run(move |helpers| drop(sender.send(recording.snapshot(helpers))));
    process.recv().ok()
}
