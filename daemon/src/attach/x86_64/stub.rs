//! The code that a borrowed thread runs, and what it finds on its stack.
//!
//! From the stack pointer up lie a [`Block`], an [`Order`], a signal frame, the extended state, and then
//! the red zone of the code that was interrupted. The calls run on a stack of their own, as this one may
//! be nearly full. They leave `errno` and a pending `dlerror` as they were.
//!
//! The thread may hold one of the program's locks, which whoever holds the loader's may be waiting for. So it
//! takes all the loader's locks first, and gives up rather than wait for one.

use std::mem::offset_of;

use heapd_wire::order::{ENTRY, INJECTED_PATH, Order};
use libc::{
    CS, EFLAGS, ORIG_RAX, R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RIP, RSI, RSP,
    SS,
};

use super::Registers;

const STACK_BYTES: u64 = 256 << 10;
/// The reply if the stub gave up because the loader's lock was taken.
pub const BUSY: u64 = 100;
const RED_ZONE_BYTES: u64 = 128;
const DIRECTION_FLAG: u64 = 1 << 10;
const FRAME_OFFSET: usize = size_of::<Block>() + size_of::<Order>();
/// The kernel's `ucontext`.
const FRAME_WORDS: usize = 38;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Block {
    pub errno_location: u64,
    pub dlopen: u64,
    pub dlsym: u64,
    pub dlerror: u64,
    pub try_lock: u64,
    pub unlock: u64,
    /// The loader's locks, and how far they have been taken.
    pub locks_start: u64,
    pub locks_end: u64,
    pub locked_end: u64,
    /// How far `dlerror`'s thread-local state lies from `errno`, or 0 if that is unknown.
    pub dlerror_from_errno: u64,
    /// The address of a preloaded shim's entry, or 0 to open the injected one.
    pub entry: u64,
    pub needs_file: u64,
    /// For the stub to close.
    pub memfd: i64,
    pub reply: u64,
    /// What `dlerror` returned.
    pub error: u64,
    pub path: [u8; 32],
    pub entry_name: [u8; 16],
}

// SAFETY: it is made of integers, with no padding.
unsafe impl object::pod::Pod for Block {}

impl Default for Block {
    fn default() -> Self {
        // SAFETY: zero is valid for every field.
        let mut block = Self { memfd: -1, ..unsafe { std::mem::zeroed() } };
        block.path[..INJECTED_PATH.count_bytes()].copy_from_slice(INJECTED_PATH.to_bytes());
        block.entry_name[..ENTRY.count_bytes()].copy_from_slice(ENTRY.to_bytes());
        block
    }
}

// It begins with the arguments of `mmap` in their registers, and the block's address in `rbx`.
std::arch::global_asm!(
    ".pushsection .rodata.heapd_stub,\"a\"",
    ".globl heapd_stub, heapd_stub_report, heapd_stub_last, heapd_stub_end",
    "heapd_stub:",
    "syscall; test rax, rax; js 7f",
    "lea rsp, [rax + {stack_bytes}]",
    "call [rbx + {errno_location}]; mov r13, rax; mov r14d, [rax]",
    // Without a known place, a spare word of the block stands in.
    "mov rbp, [rbx + {dlerror_from_errno}]; add rbp, rax; cmp rbp, rax",
    "lea rcx, [rbx + {dlerror_from_errno}]; cmove rbp, rcx",
    "xor r15d, r15d; xchg r15, [rbp]",
    "8: mov rdi, [rbx + {locked_end}]; cmp rdi, [rbx + {locks_end}]; je 9f",
    "call [rbx + {try_lock}]; test eax, eax; jz 6f",
    "mov qword ptr [rbx + {reply}], {busy}; jmp 5f",
    "6: add qword ptr [rbx + {locked_end}], {mutex_bytes}; jmp 8b",
    "9: cmp byte ptr [rbx + {needs_file}], 0; je 2f",
    "lea rdi, [rbx + {file_name}]; mov esi, {cloexec}; mov eax, {memfd_create}; syscall",
    "mov [rbx + {memfd}], rax",
    "2: xor r12d, r12d; mov rax, [rbx + {entry}]; test rax, rax; jnz 3f",
    "lea rdi, [rbx + {path}]; mov esi, {now}; call [rbx + {dlopen}]; test rax, rax; jz 4f",
    "mov r12, rax; mov rdi, rax; lea rsi, [rbx + {entry_name}]; call [rbx + {dlsym}]; test rax, rax; jz 4f",
    "3: lea rdi, [rbx + {order}]; mov rsi, r12; mov rdx, [rbx + {dlsym}]; call rax",
    "mov [rbx + {reply}], rax; jmp 5f",
    "4: call [rbx + {dlerror}]; mov [rbx + {error}], rax",
    "5: mov rdi, [rbx + {locked_end}]; cmp rdi, [rbx + {locks_start}]; je 6f",
    "sub rdi, {mutex_bytes}; mov [rbx + {locked_end}], rdi; call [rbx + {unlock}]; jmp 5b",
    "6: mov [rbp], r15; mov [r13], r14d",
    "mov edi, [rbx + {line}]; mov eax, {close}; syscall",
    "heapd_stub_report:",
    "mov edi, [rbx + {memfd}]; mov eax, {close}; syscall",
    "mov esi, {stack_bytes}; mov rdi, rsp; sub rdi, rsi; mov rsp, rbx; mov eax, {munmap}; syscall",
    "7: mov eax, {getpid}; syscall",
    "heapd_stub_last:",
    "lea rsp, [rbx + {frame}]; mov eax, {rt_sigreturn}; syscall",
    "heapd_stub_end:",
    ".popsection",
    stack_bytes = const STACK_BYTES,
    errno_location = const offset_of!(Block, errno_location),
    dlopen = const offset_of!(Block, dlopen),
    dlsym = const offset_of!(Block, dlsym),
    try_lock = const offset_of!(Block, try_lock),
    unlock = const offset_of!(Block, unlock),
    locks_start = const offset_of!(Block, locks_start),
    locks_end = const offset_of!(Block, locks_end),
    locked_end = const offset_of!(Block, locked_end),
    mutex_bytes = const size_of::<libc::pthread_mutex_t>(),
    busy = const BUSY,
    dlerror = const offset_of!(Block, dlerror),
    dlerror_from_errno = const offset_of!(Block, dlerror_from_errno),
    entry = const offset_of!(Block, entry),
    needs_file = const offset_of!(Block, needs_file),
    memfd = const offset_of!(Block, memfd),
    reply = const offset_of!(Block, reply),
    error = const offset_of!(Block, error),
    path = const offset_of!(Block, path),
    file_name = const offset_of!(Block, path) + "/dev/null/".len(),
    entry_name = const offset_of!(Block, entry_name),
    order = const size_of::<Block>(),
    line = const size_of::<Block>() + offset_of!(Order, line),
    frame = const FRAME_OFFSET,
    cloexec = const libc::MFD_CLOEXEC,
    now = const libc::RTLD_NOW,
    memfd_create = const libc::SYS_memfd_create,
    close = const libc::SYS_close,
    munmap = const libc::SYS_munmap,
    getpid = const libc::SYS_getpid,
    rt_sigreturn = const libc::SYS_rt_sigreturn,
);

unsafe extern "C" {
    safe static heapd_stub: u8;
    safe static heapd_stub_report: u8;
    safe static heapd_stub_last: u8;
    safe static heapd_stub_end: u8;
}

fn offset_in_stub(label: *const u8) -> u64 {
    label as u64 - &raw const heapd_stub as u64
}

pub fn code() -> &'static [u8] {
    // SAFETY: the two labels bound constant bytes.
    unsafe {
        std::slice::from_raw_parts(&raw const heapd_stub, offset_in_stub(&raw const heapd_stub_end) as usize)
    }
}

/// Where the system call ends on whose entry the reply is there, and the line still open.
pub fn report_marker() -> u64 {
    offset_in_stub(&raw const heapd_stub_report)
}

/// Where the system call ends after which only the thread's own state is left to restore.
pub fn last_marker() -> u64 {
    offset_in_stub(&raw const heapd_stub_last)
}

pub fn entry_registers(saved: &Registers, stub: u64, block: u64) -> Registers {
    let mut registers = *saved;
    let rights = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK) as u64;
    let mmap = [
        (RAX, libc::SYS_mmap as u64),
        (RDI, 0),
        (RSI, STACK_BYTES),
        (RDX, rights),
        (R10, flags),
        (R8, u64::MAX),
        (R9, 0),
    ];
    let rest = [
        (RIP, stub),
        (RSP, block),
        (RBX, block),
        (ORIG_RAX, u64::MAX),
        (EFLAGS, saved[EFLAGS] & !DIRECTION_FLAG),
    ];
    mmap.into_iter().chain(rest).for_each(|(register, value)| registers[register] = value);
    registers
}

/// Returns the block's address, and all that is to be written from there.
pub fn stack_contents(
    block: &Block,
    order: &Order,
    saved: &Registers,
    state: &[u8],
    mask: u64,
) -> (u64, Vec<u8>) {
    let state = signal_state(state);
    let state_address = saved[RSP].wrapping_sub(RED_ZONE_BYTES + state.len() as u64) & !63;
    let head_bytes = (FRAME_OFFSET + 8 * FRAME_WORDS).next_multiple_of(64);
    let frame = signal_frame(&saved.rewound(), state_address, mask);
    let mut contents = [object::bytes_of(block), &order.to_bytes(), object::bytes_of_slice(&frame)].concat();
    contents.resize(head_bytes, 0);
    contents.extend(state);
    (state_address.wrapping_sub(head_bytes as u64), contents)
}

fn signal_frame(registers: &Registers, state_address: u64, mask: u64) -> [u64; FRAME_WORDS] {
    /// It has extended state, and a stack segment to restore.
    const FLAGS: u64 = 7;
    /// The kernel ignores an alternate stack with such flags, and keeps the one that the thread has.
    const INVALID_STACK_FLAGS: u64 = 0xff;

    let general = [R8, R9, R10, R11, R12, R13, R14, R15, RDI, RSI, RBP, RBX, RDX, RAX, RCX, RSP, RIP, EFLAGS];
    let mut frame = [0; FRAME_WORDS];
    (frame[0], frame[3]) = (FLAGS, INVALID_STACK_FLAGS);
    frame[5..23].copy_from_slice(&general.map(|register| registers[register]));
    (frame[23], frame[28], frame[37]) = (registers[CS] | registers[SS] << 48, state_address, mask);
    frame
}

/// ptrace's form of the extended state, as a signal frame has it: between two magic numbers, and no
/// longer than the parts in use, since the kernel refuses room for AMX in a process that lacks it.
fn signal_state(state: &[u8]) -> Vec<u8> {
    const SOFTWARE_BYTES: usize = 464;
    const HEADER: usize = 512;

    let word = |offset: usize| state[offset..].first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes));
    let (enabled, in_use) = (word(SOFTWARE_BYTES), word(HEADER));
    let parts = (2..64)
        .filter(|part| in_use >> part & 1 == 1)
        .map(|part| std::arch::x86_64::__cpuid_count(0xd, part));
    let bytes = parts.map(|part| part.ebx + part.eax).fold(HEADER as u32 + 64, u32::max);
    let mut state = [&state[..bytes as usize], b"EXPF"].concat();
    let description =
        [&b"SXPF"[..], &(bytes + 4).to_ne_bytes(), &enabled.to_ne_bytes(), &bytes.to_ne_bytes()].concat();
    state[SOFTWARE_BYTES..][..description.len()].copy_from_slice(&description);
    state
}
