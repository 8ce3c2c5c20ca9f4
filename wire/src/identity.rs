//! Hashes that name stacks and modules.

/// Folds one more word into a hash.
#[inline]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_add(0x2545_f491_4f6c_dd1d).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

pub fn mix_bytes(hash: u64, bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let hash = words.iter().fold(hash, |hash, word| mix(hash, u64::from_le_bytes(*word)));
    mix(hash, rest.iter().fold(1, |word, &byte| word << 8 | u64::from(byte)))
}

/// Stands in for the build id of a module that has none.
///
/// Both inputs read the same in the file and in memory. The program headers hold the size of every
/// segment, and `.eh_frame_hdr` lists where each function starts, so its two ends move with nearly
/// any change to the code.
pub fn fingerprint(program_headers: &[u8], eh_frame_hdr: &[u8]) -> u64 {
    const END_BYTES: usize = 256;
    let front = eh_frame_hdr.get(..END_BYTES).unwrap_or(eh_frame_hdr);
    let back = eh_frame_hdr.get(eh_frame_hdr.len().saturating_sub(END_BYTES)..).unwrap_or_default();
    [program_headers, front, back].into_iter().fold(0, mix_bytes) >> 1
}
