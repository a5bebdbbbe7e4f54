//! Text that is safe to show on a terminal. The library and the command each compile this file.

/// `text` with its control characters escaped, apart from newlines and tabs.
///
/// Names come from model files, and could otherwise steer a terminal or reorder a line. The escapes are
/// JSON's, so JSON keeps its meaning.
pub(crate) fn printable(text: impl std::fmt::Display) -> String {
    let text = text.to_string();
    if !text.contains(is_escaped) {
        return text;
    }
    let shown = |it: char| if is_escaped(it) { format!("\\u{:04x}", u32::from(it)) } else { it.into() };
    text.chars().map(shown).collect()
}

fn is_escaped(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        // Unicode's bidirectional controls, and its separators of lines and paragraphs.
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => character.is_control(),
    }
}
