//! Works out the [`Rule`] for an address from its module's `.eh_frame`.
//!
//! It uses gimli alone, since framehop cannot read the tables of a function that signs its return address.

use gimli::{AArch64, CfaRule, Encoding, RegisterRule};

use super::rule::Base;
use crate::tables::{Row, Section};
use crate::{Rule, Tables};

/// Nothing is worth keeping between two rules.
pub struct Cache;

impl Cache {
    pub fn new_in() -> Self {
        Self
    }
}

/// `address` is as the file states it.
pub fn learn(tables: &Tables, _module: u16, address: u32, _: &mut Cache) -> Rule {
    tables.rule_at(address.into(), translate).unwrap_or(Rule::GUESS)
}

/// `None` for a CFA that takes an expression, as beside SVE vectors. Such a frame has a frame pointer.
fn translate(row: &Row, _: &Section, _: Encoding) -> Option<Rule> {
    let (base, distance) = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: AArch64::SP, offset } => (Base::Sp, offset as u64),
        CfaRule::RegisterAndOffset { register: AArch64::X29, offset } => (Base::Fp, offset as u64),
        _ => return None,
    };
    let changed = |register| row.register(register).filter(|rule| !matches!(rule, RegisterRule::SameValue));
    Some(match (changed(AArch64::X30), changed(AArch64::X29)) {
        (Some(RegisterRule::Undefined), _) => Rule::ROOT,
        (None, None) if base == Base::Sp => Rule::leaf(distance),
        (Some(RegisterRule::Offset(lr)), None) => {
            Rule::saving(base, distance, lr.wrapping_neg() as u64, false)
        }
        (Some(RegisterRule::Offset(lr)), Some(RegisterRule::Offset(fp))) if lr.wrapping_sub(fp) == 8 => {
            Rule::saving(base, distance, lr.wrapping_neg() as u64, true)
        }
        _ => Rule::LOST,
    })
}
