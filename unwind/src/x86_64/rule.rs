//! The rules of x86-64, where the return address lies just below the CFA.
//!
//! From the top, a rule has 20 bits of distance and 9 that say how far below the CFA the caller's `rbp` is saved
//! (0 if it is not), both in words.

use crate::rule::MAX_GUESSED_FRAME_BYTES;
use crate::{Rule, Step};

/// What a walk tracks. `pc` is the address to look up, so it lies inside the call instruction.
#[derive(Clone, Copy)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub bp: u64,
}

const FROM_SP: u32 = 1;
const FROM_BP: u32 = 2;
const REALIGNED: u32 = 3;

/// Where `ucontext_t` holds the interrupted registers.
const CONTEXT_BP: u64 = 40 + 8 * 10;
const CONTEXT_SP: u64 = 40 + 8 * 15;
const CONTEXT_PC: u64 = 40 + 8 * 16;

impl Rule {
    /// The CFA is `distance_bytes` above `rsp`.
    pub(super) fn from_sp(distance_bytes: u64, bp_below_cfa_bytes: u64) -> Self {
        Self::pack(FROM_SP, distance_bytes, bp_below_cfa_bytes)
    }

    /// The CFA is `distance_bytes` above `rbp`.
    pub(super) fn from_bp(distance_bytes: u64, bp_below_cfa_bytes: u64) -> Self {
        Self::pack(FROM_BP, distance_bytes, bp_below_cfa_bytes)
    }

    /// GCC's frame for over-aligned locals beside `alloca`: the CFA is stored `distance_bytes` below
    /// `rbp`, and the caller's `rbp` at `rbp`.
    pub(super) fn realigned(distance_bytes: u64) -> Self {
        Self::pack(REALIGNED, distance_bytes, 0)
    }

    fn pack(kind: u32, distance_bytes: u64, bp_below_cfa_bytes: u64) -> Self {
        let (distance, bp) = (distance_bytes / 8, bp_below_cfa_bytes / 8);
        if !(distance_bytes | bp_below_cfa_bytes).is_multiple_of(8) || distance >> 20 != 0 || bp >> 9 != 0 {
            return Self::LOST;
        }
        Self((distance << 12 | bp << 3) as u32 | kind)
    }

    #[inline(always)]
    pub(crate) fn try_step(
        self,
        registers: &mut Registers,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Option<Step> {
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

/// Whether a frame without unwind tables is a signal trampoline. Here that is glibc's, and has tables.
#[inline(always)]
pub fn is_signal_return(_: &Registers, _read: impl FnMut(u64) -> Option<u64>) -> bool {
    false
}
