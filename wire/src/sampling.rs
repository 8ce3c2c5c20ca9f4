//! The sampling model.
//!
//! Picture every allocated byte on one line, and points scattered on it at random, on average one
//! per *interval*. A block is sampled if a point falls in it. For `s` bytes that has probability
//! `p = 1 - exp(-s / interval)`, so the sample stands for `s / p` bytes and `1 / p` blocks.
//!
//! At 512 KiB, a sampled 64-byte block stands for 8,192 of its kind. A block of two intervals or more
//! is always sampled, and stands for itself.
//! An interval of 1 is special: every block is recorded, even an empty one, and stands for itself.
//!
//! The interval may change at any time, as long as that depends only on the past: each sample is weighed
//! by the interval that it was drawn with.
//!
//! The shim may not link to libm, so the two functions needed from it are series here.

use core::f64::consts::{LN_2, SQRT_2};

pub const EXACT_INTERVAL_BYTES: u64 = 1;

/// Turns 64 random bits into the number of bytes up to and including the next sampled one.
#[inline]
pub fn countdown_bytes(random: u64, interval_bytes: u64) -> u64 {
    if interval_bytes == EXACT_INTERVAL_BYTES {
        return 0;
    }
    let uniform = ((random >> 11) + 1) as f64 / (1u64 << 53) as f64;
    ((-ln(uniform) * interval_bytes as f64) as u64).saturating_add(1)
}

/// The size from which every block is sampled.
#[inline]
pub fn certain_bytes(interval_bytes: u64) -> u64 {
    interval_bytes.saturating_mul(2)
}

/// How many blocks like it a sampled block stands for.
pub fn blocks_per_sample(size_bytes: u64, interval_bytes: u64) -> f64 {
    let intervals = size_bytes as f64 / interval_bytes as f64;
    if interval_bytes <= EXACT_INTERVAL_BYTES
        || size_bytes == 0
        || size_bytes >= certain_bytes(interval_bytes)
    {
        return 1.0;
    }
    // exp(x) - 1, from a series at x / 2^n and n doublings. It keeps its precision for tiny x.
    let (mut x, mut doublings) = (intervals, 0);
    while x > 1.0 / 32.0 {
        x /= 2.0;
        doublings += 1;
    }
    let mut grown = x * polynomial(x, [1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0]);
    for _ in 0..doublings {
        grown *= grown + 2.0;
    }
    1.0 + 1.0 / grown
}

/// How many bytes a sampled block stands for, given [`blocks_per_sample`].
pub fn bytes_per_sample(size_bytes: u64, blocks: f64) -> u64 {
    ((size_bytes as f64 * blocks + 0.5) as u64).max(size_bytes)
}

/// The natural logarithm of a positive normal number, to within 1e-9.
#[inline]
fn ln(x: f64) -> f64 {
    // x = 2^exponent * m, with m within a factor of sqrt(2) of 1. Then ln m = 2 artanh((m-1)/(m+1)).
    let exponent = ((x * SQRT_2).to_bits() >> 52) as i64 - 1023;
    let m = f64::from_bits(x.to_bits().wrapping_add_signed(-exponent << 52));
    let z = (m - 1.0) / (m + 1.0);
    exponent as f64 * LN_2 + z * polynomial(z * z, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0])
}

#[inline]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    coefficients.into_iter().rev().fold(0.0, |sum, coefficient| sum * x + coefficient)
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    #[test]
    fn the_logarithm_agrees_with_libm() {
        for step in 0..100_000 {
            let x = (-f64::from(step) * 3.7e-4).exp();
            assert!((ln(x) - x.ln()).abs() < 1e-9, "ln({x})");
        }
    }

    #[test]
    fn weights_agree_with_libm() {
        for size_bytes in (0..284).map(|step| 1.05f64.powi(step) as u64) {
            let expected = 1.0 / -(-(size_bytes as f64) / 524_288.0).exp_m1();
            let blocks = blocks_per_sample(size_bytes, 524_288);
            assert!((blocks / expected - 1.0).abs() < 1e-11, "{size_bytes} bytes");
        }
    }

    #[test]
    fn a_block_of_two_intervals_stands_only_for_itself() {
        assert_eq!(bytes_per_sample(8192, blocks_per_sample(8192, 4096)), 8192);
    }

    #[test]
    fn countdowns_pick_a_block_with_the_probability_that_its_weight_assumes() {
        // Evenly spread inputs make the share exact to one part in their number.
        const DRAWS: u64 = 1 << 18;
        for (size_bytes, interval_bytes) in [(1, 2), (3, 16), (64, 4096), (4096, 4096), (1_000_000, 1 << 19)]
        {
            let draws = (0..DRAWS).map(|draw| countdown_bytes(draw << 46, interval_bytes));
            let share = draws.filter(|&countdown| countdown <= size_bytes).count() as f64 / DRAWS as f64;
            assert!((share - 1.0 / blocks_per_sample(size_bytes, interval_bytes)).abs() < 2.0 / DRAWS as f64);
        }
    }
}
