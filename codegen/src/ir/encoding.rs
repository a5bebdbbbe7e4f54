//! Block quantisation: how a GEMM's constant operand is stored in a few bits for each element.

/// Element `i` is `code[i] * scale[i / block]`, with a [`Shift`]. A block lies along the summed axes of one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// Of a code. Those of 8 are `U8` or `I8`. Those of 4 are unsigned and two to a byte, the first in the low half.
    pub bits: u32,
    /// The elements that share a scale: a multiple of 8.
    pub block: i64,
    pub shift: Shift,
}

/// What moves the codes' range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shift {
    /// This is subtracted from every code.
    Constant(i32),
    /// Each block has a zero point of the codes' type, which is subtracted from its codes.
    ZeroPoints,
    /// Each block has an offset of the scales' type, which is added after the scale.
    Offsets,
}

/// The encoding of a [`Contract::rhs`](super::Contract::rhs), whose index then counts elements and whose buffer
/// holds the codes. Each column is contiguous, tap after tap, and starts a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub blocks: Blocks,
    /// The buffer of the scales, which are `F32`, `F16` or `BF16`.
    pub scales: usize,
    /// The buffer of the zero points or the offsets.
    pub shifts: Option<usize>,
    /// Whether the left operand may be rounded to 8 bits, with a scale for each 32 elements or fewer.
    pub rounds_lhs: bool,
}

impl Encoding {
    /// Each buffer, given that of the codes, with the operand's elements for each of its own.
    pub fn parts(&self, codes: usize) -> impl Iterator<Item = (usize, i64)> + use<> {
        let Blocks { bits, block, .. } = self.blocks;
        [(codes, 8 / i64::from(bits)), (self.scales, block)]
            .into_iter()
            .chain(self.shifts.map(|it| (it, block)))
    }
}
