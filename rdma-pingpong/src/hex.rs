//! The stock tools' text messages: hexadecimal numbers of fixed widths, between colons.

use std::str::Split;

pub(crate) struct Fields<'a>(Split<'a, char>);

impl<'a> Fields<'a> {
    /// The fields of `bytes`, which must be text with this ending.
    pub(crate) fn new(bytes: &'a [u8], ending: &str) -> Option<Self> {
        Some(Self(str::from_utf8(bytes).ok()?.strip_suffix(ending)?.split(':')))
    }

    /// The next field, if it has exactly so many digits.
    pub(crate) fn take<T: TryFrom<u128>>(&mut self, digits: usize) -> Option<T> {
        let is_hex = |text: &&str| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(self.0.next().filter(is_hex)?, 16).ok()?.try_into().ok()
    }
}
