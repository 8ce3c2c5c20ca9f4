//! How to get from one frame to its caller, in 32 bits.
//!
//! The *CFA* is the caller's stack pointer. The return address lies just below it.

/// What a walk tracks. `pc` is the address to look up, so it lies inside the call instruction.
#[derive(Clone, Copy)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub bp: u64,
}

pub enum Step {
    Caller,
    Root,
    Lost,
}

/// From the top: 20 bits of distance and 9 that say how far below the CFA the caller's `rbp` is saved
/// (0 if it is not), both in words, then 3 of kind. Never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule(pub u32);

const FROM_SP: u32 = 1;
const FROM_BP: u32 = 2;
const REALIGNED: u32 = 3;
const SPECIAL: u32 = 4;

/// Where `ucontext_t` holds the interrupted registers.
const CONTEXT_BP: u64 = 40 + 8 * libc::REG_RBP as u64;
const CONTEXT_SP: u64 = 40 + 8 * libc::REG_RSP as u64;
const CONTEXT_PC: u64 = 40 + 8 * libc::REG_RIP as u64;

/// A frame pointer further up than this is taken for data.
const MAX_GUESSED_FRAME_BYTES: u64 = 1 << 20;

impl Rule {
    /// The first frame of a program or thread.
    pub const ROOT: Self = Self(1 << 3 | SPECIAL);
    /// Not a call at all: `makecontext` and its like plant the start of a function as a return address.
    pub const PLANTED: Self = Self(2 << 3 | SPECIAL);
    /// The trampoline that a signal handler returns to.
    pub const SIGNAL: Self = Self(3 << 3 | SPECIAL);
    /// Code without unwind tables, which may keep a frame pointer.
    pub const GUESS: Self = Self(4 << 3 | SPECIAL);
    /// Tables that say something this type cannot hold.
    pub const LOST: Self = Self(5 << 3 | SPECIAL);

    /// The CFA is `distance_bytes` above `rsp`.
    pub fn from_sp(distance_bytes: u64, bp_below_cfa_bytes: u64) -> Self {
        Self::pack(FROM_SP, distance_bytes, bp_below_cfa_bytes)
    }

    /// The CFA is `distance_bytes` above `rbp`.
    pub fn from_bp(distance_bytes: u64, bp_below_cfa_bytes: u64) -> Self {
        Self::pack(FROM_BP, distance_bytes, bp_below_cfa_bytes)
    }

    /// GCC's frame for over-aligned locals beside `alloca`: the CFA is stored `distance_bytes` below
    /// `rbp`, and the caller's `rbp` at `rbp`.
    pub fn realigned(distance_bytes: u64) -> Self {
        Self::pack(REALIGNED, distance_bytes, 0)
    }

    fn pack(kind: u32, distance_bytes: u64, bp_below_cfa_bytes: u64) -> Self {
        let (distance, bp) = (distance_bytes / 8, bp_below_cfa_bytes / 8);
        if !(distance_bytes | bp_below_cfa_bytes).is_multiple_of(8) || distance >> 20 != 0 || bp >> 9 != 0 {
            return Self::LOST;
        }
        Self((distance << 12 | bp << 3) as u32 | kind)
    }

    /// Moves `registers` to the caller's frame.
    #[inline(always)]
    pub fn step(self, registers: &mut Registers, mut read: impl FnMut(u64) -> Option<u64>) -> Step {
        self.try_step(registers, &mut read).unwrap_or(Step::Lost)
    }

    #[inline(always)]
    fn try_step(self, registers: &mut Registers, read: &mut impl FnMut(u64) -> Option<u64>) -> Option<Step> {
        let Registers { sp, bp, .. } = *registers;
        let distance = u64::from(self.0 >> 12) * 8;
        let bp_below_cfa = u64::from(self.0 >> 3 & 0x1ff) * 8;
        let saved_below = |cfa: u64| (cfa, (bp_below_cfa != 0).then(|| cfa.wrapping_sub(bp_below_cfa)));
        let (cfa, saved_bp) = match self.0 & 7 {
            FROM_SP => saved_below(sp.wrapping_add(distance)),
            FROM_BP => saved_below(bp.wrapping_add(distance)),
            REALIGNED => (read(bp.wrapping_sub(distance))?, Some(bp)),
            _ if self == Self::ROOT || self == Self::PLANTED => return Some(Step::Root),
            _ if self == Self::GUESS && bp.wrapping_sub(sp) < MAX_GUESSED_FRAME_BYTES => {
                (bp.wrapping_add(16), Some(bp))
            }
            _ if self == Self::SIGNAL => {
                let mut saved = |offset| read(sp.wrapping_add(offset));
                *registers =
                    Registers { bp: saved(CONTEXT_BP)?, sp: saved(CONTEXT_SP)?, pc: saved(CONTEXT_PC)? };
                return Some(Step::Caller);
            }
            _ => return None,
        };
        if cfa <= sp {
            return None;
        }
        if let Some(address) = saved_bp {
            registers.bp = read(address)?;
        }
        let Some(call) = read(cfa.wrapping_sub(8))?.checked_sub(1) else {
            return (self != Self::GUESS).then_some(Step::Root);
        };
        (registers.pc, registers.sp) = (call, cfa);
        Some(Step::Caller)
    }
}
