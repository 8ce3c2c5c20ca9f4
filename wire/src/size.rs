//! Sizes as people write them. The shim's variables and the commands' flags share this grammar.

/// Reads a whole number of bytes with an optional binary unit: `4096`, `4k`, `4K`, `4kb`, `4KiB`.
pub fn parse(text: &[u8]) -> Option<u64> {
    let text = text.trim_ascii();
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let (number, unit) = text.split_at_checked(digits)?;
    let number: u64 = core::str::from_utf8(number).ok()?.parse().ok()?;
    let power = match unit.trim_ascii_start() {
        [] | [b'b' | b'B'] => 0,
        [prefix] | [prefix, b'b' | b'B' | b'i'] | [prefix, b'i' | b'I', b'b' | b'B'] => {
            1 + b"kmgt".iter().position(|&known| known == prefix.to_ascii_lowercase())?
        }
        _ => return None,
    };
    number.checked_mul(1 << (10 * power))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn every_unit_is_binary() {
        for text in ["4096", "4096B", "4k", "4K", "4kb", "4Ki", "4KiB", " 4 KiB\r\n"] {
            assert_eq!(parse(text.as_bytes()), Some(4096), "{text}");
        }
        assert_eq!(parse(b"3g"), Some(3 << 30));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "k", "-1", "1.5k", "4x", "4kk", "99999999999t"] {
            assert_eq!(parse(text.as_bytes()), None, "{text}");
        }
    }
}
