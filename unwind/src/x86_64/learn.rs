//! Works out the [`Rule`] for an address from its module's `.eh_frame`.
//!
//! framehop unwinds a made-up frame, and where it ends up shows the rule. It answers "follow the frame
//! pointer" both when the tables say so and when it cannot use them, so for that one answer the tables
//! are read again with gimli. That is how signal frames, realigned frames and guesses are told apart.

use alloc::string::String;
use core::num::NonZeroU64;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, MustNotAllocateDuringUnwind, Unwinder};
use gimli::{CfaRule, Encoding, Operation, RegisterRule, X86_64};

use crate::tables::{Row, Section};
use crate::{Rule, Tables};

pub type Cache = CacheX86_64<MustNotAllocateDuringUnwind>;

/// `address` is as the file states it. `module` must be the same whenever `tables` are.
pub fn learn(tables: &Tables, module: u16, address: u32, cache: &mut Cache) -> Rule {
    let rule = probe(tables, module, address, cache);
    if rule == Rule::from_bp(16, 16) {
        tables.rule_at(address.into(), translate).unwrap_or(Rule::GUESS)
    } else {
        rule
    }
}

fn probe(tables: &Tables, module: u16, address: u32, cache: &mut Cache) -> Rule {
    const SP: u64 = 1 << 40;
    const BP: u64 = 1 << 41;
    /// Every word of the made-up stack holds its own address, plus this.
    const LOADED: u64 = 1 << 50;

    // Each module id gets addresses of its own, so that `cache` can never answer for another module.
    let base = u64::from(module) << 32;
    let range = |start: u64, bytes: &[u8]| Some(start..start + bytes.len() as u64);
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma: range(tables.eh_frame_address, tables.eh_frame),
        eh_frame: Some(tables.eh_frame),
        eh_frame_hdr_svma: range(tables.header_address, tables.header),
        eh_frame_hdr: Some(tables.header),
        ..Default::default()
    };
    let mut unwinder = UnwinderX86_64::<&[u8], MustNotAllocateDuringUnwind>::new();
    unwinder.add_module(framehop::Module::new(String::new(), base..base + (1 << 32), base, sections));

    let return_address = NonZeroU64::MIN.saturating_add(base + u64::from(address));
    let mut registers = UnwindRegsX86_64::new(return_address.get(), SP, BP);
    let frame = FrameAddress::ReturnAddress(return_address);
    let result = unwinder.unwind_frame(frame, &mut registers, cache, &mut |address| Ok(address | LOADED));

    let cfa = registers.sp();
    let bp_below_cfa = if registers.bp() == BP { 0 } else { cfa.wrapping_sub(registers.bp() ^ LOADED) };
    match result {
        Ok(None) => Rule::ROOT,
        Ok(Some(caller)) if caller != cfa.wrapping_sub(8) | LOADED => Rule::LOST,
        Ok(Some(_)) if cfa >= BP => Rule::from_bp(cfa - BP, bp_below_cfa),
        Ok(Some(_)) => Rule::from_sp(cfa.wrapping_sub(SP), bp_below_cfa),
        Err(_) => Rule::LOST,
    }
}

fn translate(row: &Row, eh_frame: &Section, encoding: Encoding) -> Option<Rule> {
    let operations = |expression: gimli::UnwindExpression<usize>| {
        let mut operations = expression.get(eh_frame).ok()?.operations(encoding);
        Some([(); 3].map(|()| operations.next().ok().flatten()))
    };
    use Operation::{Deref, RegisterOffset};
    Some(match (row.cfa(), row.register(X86_64::RBP)) {
        (
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset: 16 },
            Some(RegisterRule::Offset(-16)),
        ) => Rule::from_bp(16, 16),
        (CfaRule::Expression(cfa), Some(RegisterRule::Expression(bp))) => {
            match (operations(*cfa)?, operations(bp)?) {
                (
                    [Some(RegisterOffset { register: X86_64::RBP, offset, .. }), Some(Deref { .. }), None],
                    [Some(RegisterOffset { register: X86_64::RBP, offset: 0, .. }), None, None],
                ) => Rule::realigned(offset.wrapping_neg() as u64),
                _ => Rule::LOST,
            }
        }
        _ => Rule::LOST,
    })
}
