//! Everything about attaching that depends on the processor.

mod registers;
pub mod stub;

pub use registers::Registers;

pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// `NT_X86_XSTATE`: all floating-point and vector registers.
pub const EXTENDED_STATE: usize = 0x202;
/// How the code that a signal handler returns to begins: `mov rax, 15; syscall`.
pub const SIGNAL_TRAMPOLINE: u64 = 0x0f00_0000_0fc0_c748;

macro_rules! calls {
    ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
}

/// What the stub, the loader and the shim cannot do without.
pub const NEEDED_CALLS: &[(&str, i64)] = calls![
    SYS_memfd_create SYS_socketpair SYS_sendmsg SYS_setsockopt SYS_mmap SYS_munmap SYS_mprotect SYS_madvise
    SYS_openat SYS_read SYS_close SYS_fstat SYS_fcntl SYS_ftruncate SYS_futex SYS_prlimit64 SYS_rt_sigreturn
];
/// What they or the allocator may call, and can see fail.
pub const POSSIBLE_CALLS: &[(&str, i64)] = calls![
    SYS_brk SYS_clock_nanosleep SYS_getpid SYS_getppid SYS_getrandom SYS_newfstatat SYS_pread64 SYS_readlinkat
    SYS_restart_syscall SYS_rt_sigprocmask SYS_sched_getaffinity
];

/// Whether this is a call that threads idle in, and that an interruption cannot leave half done.
#[expect(non_upper_case_globals, reason = "libc names them so")]
pub fn is_idle_call((number, arguments): (i64, [u64; 6])) -> bool {
    use libc::*;
    match number {
        // Condition variables, joins and semaphores. libc's own locks use the plain wait.
        SYS_futex => arguments[1] as i32 & FUTEX_CMD_MASK == FUTEX_WAIT_BITSET,
        SYS_recvfrom => arguments[3] as i32 & MSG_WAITALL == 0,
        SYS_recvmsg => arguments[2] as i32 & MSG_WAITALL == 0,
        SYS_read | SYS_readv | SYS_accept | SYS_accept4 | SYS_poll | SYS_ppoll | SYS_select
        | SYS_pselect6 => true,
        SYS_nanosleep | SYS_clock_nanosleep | SYS_restart_syscall | SYS_pause | SYS_rt_sigsuspend => true,
        SYS_wait4 | SYS_waitid | SYS_flock | SYS_msgrcv => true,
        _ => {
            fails_when_interrupted(number)
                && !matches!(number, SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg)
        }
    }
}

/// The calls that give `EINTR` for a mere stop, though they have done nothing and can be made again.
/// Those on sockets do so only if the socket has a timeout.
fn fails_when_interrupted(number: i64) -> bool {
    use libc::*;
    let waits =
        [SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop];
    let receives = [SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_accept, SYS_accept4];
    let others = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_io_getevents, SYS_io_uring_enter];
    [waits, receives, others].as_flattened().contains(&number)
}
