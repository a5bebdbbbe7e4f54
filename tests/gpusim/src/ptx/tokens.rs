//! Splits PTX into words and punctuation, and steps through them.

use crate::fault::{Result, Status, ensure};

/// The tokens of `source`, without comments and line information.
pub fn split(source: &str) -> Vec<&str> {
    let bytes = source.as_bytes();
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) || !byte.is_ascii();
    let past =
        |from: usize, end: &str| source[from..].find(end).map_or(bytes.len(), |at| from + at + end.len());
    let (mut tokens, mut position) = (Vec::new(), 0);
    while position < bytes.len() {
        let start = position;
        match &bytes[start..] {
            [b'/', b'/', ..] => position = past(start, "\n"),
            [b'/', b'*', ..] => position = past(start, "*/"),
            [b'"', ..] => position = past(start + 1, "\""),
            [byte, ..] if byte.is_ascii_whitespace() => position += 1,
            _ => {
                loop {
                    match &bytes[position..] {
                        [b':', b':', ..] => position += 2,
                        [byte, ..] if in_word(*byte) => position += 1,
                        _ => break,
                    }
                }
                position = position.max(start + 1);
                match &source[start..position] {
                    ".loc" | ".file" => position = past(start, "\n"),
                    ".section" => position = past(start, "}"),
                    token => tokens.push(token),
                }
            }
        }
    }
    tokens
}

/// An integer, or the bits of a float written in hexadecimal.
pub fn literal(token: &str) -> Option<u64> {
    let token = token.trim_end_matches('U');
    match token.as_bytes() {
        [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', ..] => u64::from_str_radix(&token[2..], 16).ok(),
        [b'0', b'b', ..] => u64::from_str_radix(&token[2..], 2).ok(),
        [b'0', ..] => u64::from_str_radix(token, 8).ok(),
        _ => token.parse().ok(),
    }
}

/// The tokens that are still to be read.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [&'a str]);

impl<'a> Cursor<'a> {
    pub fn peek(&self) -> &'a str {
        self.0.first().unwrap_or(&"")
    }

    pub fn next(&mut self) -> Result<&'a str> {
        self.0.split_off_first().copied().ok_or_else(|| Status::InvalidPtx.because("unexpected end of text"))
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.next().is_ok()
    }

    pub fn expect(&mut self, token: &str) -> Result {
        ensure!(self.eat(token), InvalidPtx, "expected `{token}`, found `{}`", self.peek());
        Ok(())
    }

    pub fn number(&mut self) -> Result<u64> {
        let negative = self.eat("-");
        let token = self.next()?;
        let value = literal(token)
            .ok_or_else(|| Status::InvalidPtx.because(format_args!("`{token}` is no number")))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// The sum of any `+ number` terms.
    pub fn offset(&mut self) -> Result<u64> {
        let mut sum = 0u64;
        while self.eat("+") || self.peek() == "-" {
            sum = sum.wrapping_add(self.number()?);
        }
        Ok(sum)
    }

    /// Items separated by commas, up to and including `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// What lies between the brace just read and its partner.
    pub fn braced(&mut self) -> Result<Self> {
        let (start, mut depth) = (self.0, 1);
        while depth > 0 {
            match self.next()? {
                "{" => depth += 1,
                "}" => depth -= 1,
                _ => {}
            }
        }
        Ok(Self(&start[..start.len() - self.0.len() - 1]))
    }
}
