//! Decides whether a thread may call `dlopen` from where it was stopped.
//!
//! It may if its own code could: the stack holds no frame of the loader, an allocator, a signal handler
//! or libc, whose locks and half-done work those would be. The exceptions are libc's frames that start a
//! thread, and those that lead straight into a known blocking call. A stack that cannot be followed to
//! its root proves nothing.

use foldhash::HashMap;
use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Unwinder, UnwinderNative};

use super::elf::Module;
use super::target::{Refusal, Target};
use super::tracee::Tracee;
use super::x86_64::{self as arch, SIGNAL_TRAMPOLINE};

const MAX_FRAMES: usize = 1024;

/// What stands in the way.
pub enum Doubt {
    Unsafe,
    /// The module at this address has to be read first, which is not done while a thread waits.
    Unread(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Libc,
    /// The loader, or an allocator.
    Forbidden,
    Other,
}

#[derive(Default)]
pub struct Judge {
    unwinder: UnwinderNative<Vec<u8>, MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
    /// By start.
    kinds: HashMap<u64, Kind>,
    strays: u32,
}

impl Judge {
    pub fn learn(&mut self, target: &Target, module: &Module) {
        let kind = match module {
            _ if module.is_libc() => Kind::Libc,
            _ if target.defines(module, "malloc") || target.defines(module, "_rtld_global") => {
                Kind::Forbidden
            }
            _ => Kind::Other,
        };
        if let Some(tables) =
            (kind != Kind::Forbidden).then(|| module.unwind_tables(&target.memory)).flatten()
        {
            self.unwinder.add_module(framehop::Module::new(
                String::new(),
                module.code.clone(),
                module.start,
                tables,
            ));
        }
        self.kinds.insert(module.start, kind);
    }

    pub fn settle(&mut self, target: &mut Target, doubt: Doubt) {
        let Doubt::Unread(address) = doubt else { return };
        if target.module_at(address).is_none() {
            // It is in a new library, or more likely in generated code.
            self.strays += 1;
            if self.strays.is_power_of_two() {
                let _ = target.read_modules();
            }
        }
        target.module_at(address).inspect(|module| self.learn(target, module));
    }

    pub fn judge(&mut self, target: &Target, tracee: &Tracee) -> Result<(), Doubt> {
        let registers = &tracee.registers;
        let kinds = self.walk(target, tracee)?;
        let runs: Vec<(Kind, usize)> = kinds.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect();
        let is_in_known_call = registers.system_call().is_some_and(arch::is_idle_call);
        let below = match runs[..] {
            // The allocator reads files too, but never has to wait for them.
            [(Kind::Libc, frames), ref below @ ..]
                if is_in_known_call && (frames == 1 || registers.was_waiting()) =>
            {
                below
            }
            _ if registers.was_waiting() && !is_in_known_call => return Err(Doubt::Unsafe),
            _ => &runs,
        };
        match below {
            // A thread's start, and the program's.
            [(Kind::Other, _), (Kind::Libc, 2)]
            | [(Kind::Other, _), (Kind::Libc, 1..=2), (Kind::Other, 1)] => Ok(()),
            _ => Err(Doubt::Unsafe),
        }
    }

    fn walk(&mut self, target: &Target, tracee: &Tracee) -> Result<Vec<Kind>, Doubt> {
        let mut registers = tracee.registers.for_unwinding();
        let (mut frame, mut kinds) =
            (FrameAddress::from_instruction_pointer(tracee.registers.pc()), Vec::new());
        while kinds.len() < MAX_FRAMES {
            let address = frame.address_for_lookup();
            let kind = target.module_at(address).and_then(|module| self.kinds.get(&module.start));
            let kind = *kind.ok_or(Doubt::Unread(address))?;
            if kind == Kind::Forbidden || target.word(frame.address()) == Some(SIGNAL_TRAMPOLINE) {
                break;
            }
            kinds.push(kind);
            let mut read = |address| target.word(address).ok_or(());
            match self.unwinder.unwind_frame(frame, &mut registers, &mut self.cache, &mut read) {
                Ok(None) => return Ok(kinds),
                Ok(Some(caller)) => frame = FrameAddress::from_return_address(caller).ok_or(Doubt::Unsafe)?,
                Err(_) => break,
            }
        }
        Err(Doubt::Unsafe)
    }
}

/// Those that are idle in a known call, and then those that are running. To interrupt any other call
/// could change its result: a `write` would come out short.
pub fn promising_threads(target: &Target) -> Result<Vec<i32>, Refusal> {
    let (mut idle, mut running) = (Vec::new(), Vec::new());
    for tid in target.thread_ids()? {
        let state =
            std::fs::read_to_string(format!("/proc/{}/task/{tid}/syscall", target.pid)).unwrap_or_default();
        let (number, arguments) = state.split_once(' ').unwrap_or((state.trim(), ""));
        let mut arguments =
            arguments.split(' ').map(|it| u64::from_str_radix(it.trim_start_matches("0x"), 16));
        let arguments = [(); 6].map(|()| arguments.next().and_then(Result::ok).unwrap_or(0));
        match number.parse() {
            Ok(number) if arch::is_idle_call((number, arguments)) => idle.push(tid),
            Err(_) if number == "running" => running.push(tid),
            _ => {}
        }
    }
    Ok([idle, running].concat())
}
