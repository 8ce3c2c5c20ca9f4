//! Child processes that can neither hang a test nor outlive it.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

/// Only a hang takes this long.
pub(crate) const DEADLINE: Duration = Duration::from_secs(240);

pub trait Launch {
    /// Starts it as a process group of its own, with pipes for stdio.
    fn start(&mut self) -> Running;

    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }

    #[track_caller]
    fn succeed(&mut self) -> Finished {
        self.finish().expect_success()
    }

    /// Starts a program that says "done" once it is ready.
    #[track_caller]
    fn ready(&mut self) -> Running {
        let mut running = self.start();
        assert_eq!(running.line(), "done");
        running
    }
}

impl Launch for Command {
    fn start(&mut self) -> Running {
        let piped = self.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap_or_else(|error| panic!("cannot start {self:?}: {error}"));
        let (stdout, stderr) = (lines(child.stdout.take().unwrap()), lines(child.stderr.take().unwrap()));
        Running { command: format!("{self:?}"), child, stdout, stderr }
    }
}

pub struct Running {
    command: String,
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let Ok(line) = self.stdout.recv_timeout(DEADLINE) else {
            panic!("no more output from {}:\n{}", self.command, self.stderr.try_iter().collect::<String>());
        };
        line.trim_end().into()
    }

    /// Waits for a line with `part` on stderr, and returns it.
    #[track_caller]
    pub fn await_log(&mut self, part: &str) -> String {
        let mut log = String::new();
        while let Ok(line) = self.stderr.recv_timeout(DEADLINE) {
            if line.contains(part) {
                return line;
            }
            log += &line;
        }
        panic!("no {part:?} from {}:\n{log}", self.command);
    }

    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Gives `puppet.c` an order, and waits until it is carried out.
    #[track_caller]
    pub fn order(&mut self, order: &str) -> &mut Self {
        self.send(&format!("{order}\n"));
        assert_eq!(self.line(), "done");
        self
    }

    /// Has `puppet.c` fork a child that leaks `bytes` and ends. Returns its pid.
    pub fn fork(&mut self, bytes: u64) -> u32 {
        self.send(&format!("fork {bytes}\n"));
        let pid = self.line().parse().unwrap();
        assert_eq!(self.line(), "done");
        pid
    }

    /// After SIGSTOP or SIGKILL it returns once the signal has had its effect.
    pub fn signal(&self, signal: Signal) {
        kill(self.id(), signal).unwrap();
        if matches!(signal, Signal::SIGSTOP | Signal::SIGKILL) {
            let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            waitid(Id::Pid(self.id()), flags).unwrap();
        }
    }

    pub fn signal_group(&self, signal: Signal) {
        killpg(self.id(), signal).unwrap();
    }

    /// Closes its stdin, and waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|lines| {
            let mut text = String::new();
            loop {
                match lines.recv_timeout(DEADLINE) {
                    Ok(line) => text += &line,
                    Err(RecvTimeoutError::Disconnected) => return text,
                    Err(RecvTimeoutError::Timeout) => panic!("{} hangs after:\n{text}", self.command),
                }
            }
        });
        Finished { command: self.command.clone(), status: self.child.wait().unwrap(), stdout, stderr }
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Until it is waited for, its number cannot be another group's.
        if waitid(Id::Pid(self.id()), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT)
            .is_ok()
        {
            let _ = killpg(self.id(), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

#[derive(Debug)]
pub struct Finished {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn expect_success(self) -> Self {
        assert!(self.status.success(), "{}: {}\n{}{}", self.command, self.status, self.stdout, self.stderr);
        self
    }

    /// It must have failed with `code` and one line that has the cause and then, after a semicolon, the fix.
    #[track_caller]
    pub fn expect_error(&self, code: i32, cause: &str) {
        assert_eq!((self.status.code(), self.stderr.lines().count()), (Some(code), 1), "{self:?}");
        assert!(self.stderr.split_once(cause).is_some_and(|(_, rest)| rest.contains("; ")), "{self:?}");
    }
}

fn lines(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let ((sender, lines), mut pipe) = (mpsc::channel(), BufReader::new(pipe));
    std::thread::spawn(move || {
        let mut line = Vec::new();
        while pipe.read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
            let _ = sender.send(String::from_utf8_lossy(&std::mem::take(&mut line)).into());
        }
    });
    lines
}
