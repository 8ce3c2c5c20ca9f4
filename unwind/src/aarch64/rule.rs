//! The rules of aarch64.
//!
//! From the top, a rule has 18 bits of distance from its base register to the CFA and 9 for the place of the
//! saved `lr`, both in words, and two flags. GCC saves `lr` at the bottom of a frame and clang at the top, so
//! the place counts from either end.

use crate::rule::MAX_GUESSED_FRAME_BYTES;
use crate::{Rule, Step};

/// What a walk tracks. `pc` is the address to look up, so it lies inside the call instruction.
#[derive(Clone, Copy)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// Known only in a frame that was interrupted, and else 0.
    pub lr: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Base {
    Sp = 1,
    Fp = 2,
}

const FROM_SP: u32 = Base::Sp as u32;
const FROM_FP: u32 = Base::Fp as u32;
const LEAF: u32 = 3;
/// The caller's `fp` lies just below its `lr`, which makes a *frame record*.
const HAS_RECORD: u32 = 1 << 3;
const COUNTS_FROM_CFA: u32 = 1 << 4;

/// Set in an `sp` that is only a lower bound: a frame record does not say where its frame ends.
const INEXACT: u64 = 1;

/// Where a signal frame holds the interrupted `fp`. `lr`, `sp` and `pc` follow.
const CONTEXT_FP: u64 = 128 + 184 + 8 * 29;

impl Rule {
    /// The CFA is `distance_bytes` above `sp`, and the return address is still in `lr`.
    pub(super) fn leaf(distance_bytes: u64) -> Self {
        Self::pack(LEAF, distance_bytes, 0)
    }

    /// The CFA is `distance_bytes` above `base`.
    pub(super) fn saving(base: Base, distance_bytes: u64, lr_below_cfa_bytes: u64, has_record: bool) -> Self {
        let flags = base as u32 | if has_record { HAS_RECORD } else { 0 };
        match distance_bytes.checked_sub(lr_below_cfa_bytes) {
            Some(above_base) if above_base < lr_below_cfa_bytes => {
                Self::pack(flags, distance_bytes, above_base)
            }
            _ => Self::pack(flags | COUNTS_FROM_CFA, distance_bytes, lr_below_cfa_bytes),
        }
    }

    fn pack(flags: u32, distance_bytes: u64, place_bytes: u64) -> Self {
        let (distance, place) = (distance_bytes / 8, place_bytes / 8);
        if !(distance_bytes | place_bytes).is_multiple_of(8) || distance >> 18 != 0 || place >> 9 != 0 {
            return Self::LOST;
        }
        Self((distance << 14 | place << 5) as u32 | flags)
    }

    #[inline(always)]
    pub(crate) fn try_step(
        self,
        registers: &mut Registers,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Option<Step> {
        let Registers { sp, fp, lr, .. } = *registers;
        let (distance, place) = (u64::from(self.0 >> 14) * 8, u64::from(self.0 >> 5 & 0x1ff) * 8);
        let lr_above_base = if self.0 & COUNTS_FROM_CFA != 0 { distance.wrapping_sub(place) } else { place };
        let has_record = self.0 & HAS_RECORD != 0;
        let above = |base: u64| (base.wrapping_add(distance), base.wrapping_add(lr_above_base), has_record);
        let (cfa, saved_lr, has_record) = match self.0 & 7 {
            FROM_SP if sp & INEXACT == 0 => above(sp),
            FROM_SP if has_record => above(fp.wrapping_add(8).wrapping_sub(lr_above_base)),
            FROM_FP => above(fp),
            LEAF => {
                *registers = Registers { pc: unsigned(lr).checked_sub(1)?, sp: above(sp).0, fp, lr: 0 };
                return Some(Step::Caller);
            }
            _ if self == Self::ROOT || self == Self::PLANTED => return Some(Step::Root),
            _ if self == Self::GUESS && fp.wrapping_sub(sp & !INEXACT) < MAX_GUESSED_FRAME_BYTES => {
                (fp.wrapping_add(16) | INEXACT, fp.wrapping_add(8), true)
            }
            _ if self == Self::SIGNAL => {
                let mut saved = |index: u64| read(sp.wrapping_add(CONTEXT_FP + 8 * index));
                *registers = Registers { fp: saved(0)?, lr: saved(1)?, sp: saved(2)?, pc: saved(3)? };
                return Some(Step::Caller);
            }
            _ => return None,
        };
        if cfa <= sp {
            return None;
        }
        let fp = if has_record { read(saved_lr.wrapping_sub(8))? } else { fp };
        let Some(pc) = unsigned(read(saved_lr)?).checked_sub(1) else {
            return (self != Self::GUESS).then_some(Step::Root);
        };
        *registers = Registers { pc, sp: cfa, fp, lr: 0 };
        Some(Step::Caller)
    }
}

/// Whether a frame without unwind tables is the kernel's trampoline. `read` is given aligned addresses of code.
pub fn is_signal_return(registers: &Registers, mut read: impl FnMut(u64) -> Option<u64>) -> bool {
    /// `mov x8, #139` and `svc #0`.
    const CODE: [u32; 2] = [0xd280_1168, 0xd400_0001];

    let mut instruction = |address: u64| Some((read(address & !7)? >> (address % 8 * 8)) as u32);
    [1, 5]
        .into_iter()
        .zip(CODE)
        .all(|(offset, code)| instruction(registers.pc.wrapping_add(offset)) == Some(code))
}

/// Takes the pointer authentication code off a return address.
#[inline(always)]
fn unsigned(mut address: u64) -> u64 {
    // SAFETY: this is `xpaclri`, which changes only `lr`. An older processor skips it.
    unsafe {
        core::arch::asm!("hint #7", inout("lr") address, options(nostack, pure, nomem, preserves_flags))
    };
    address
}
