//! Chains: runs of SIMD operations on 32-bit lanes whose running value stays in registers.
//!
//! A chain is a program for a machine with one accumulator, a few vectors wide. Each [`Link`] combines
//! the accumulator with one view, so only values that are needed later go through memory, and the
//! loads of a tile are spread evenly among its arithmetic.

use std::mem::MaybeUninit;
use std::ops::Range;

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};

use super::jit::Code;
use super::shuffle::load_even;
use super::{Slot, View};
use crate::DType;
use crate::backend::cpu::simd::{CACHE_LINE, MAX_LANES, Routine, Vector, math, prefetch};

/// The maximum links of a chain.
pub(super) const MAX_LINKS: usize = 48;

/// The shape of the accumulator, which covers a tile piece by piece.
#[derive(Clone, Copy)]
pub(super) enum Block {
    /// Vectors side by side in a row.
    Wide,
    Narrow,
    /// One vector, or a part of one, in each of several rows.
    Tall,
    Single,
}

impl Block {
    pub const ALL: [Self; 4] = [Self::Wide, Self::Narrow, Self::Tall, Self::Single];

    pub const fn vectors(self) -> usize {
        [8, 4, 6, 1][self as usize]
    }

    pub const fn is_down(self) -> bool {
        matches!(self, Self::Tall | Self::Single)
    }
}

/// The divisors whose reciprocal can stand in for them, in [`Vector::quotient`].
pub(super) const WELL_SCALED: Range<f32> = 1.0..1e30;

/// An operation, and the slot of its other operand if it has one.
pub(super) type Link = (Operation, Slot);

/// A link with its view.
#[derive(Clone, Copy)]
pub(super) struct Ready {
    operation: Operation,
    is_uniform: bool,
    pub view: View,
}

/// Copies fewer than [`MAX_LANES`] elements without a call, around which the accumulator would be spilled.
///
/// # Safety
/// Both places have `count` elements.
#[inline(always)]
unsafe fn copy_few<T>(source: *const T, target: *mut T, count: usize) {
    for length in [8, 4, 2, 1] {
        let done = count & !(2 * length - 1);
        if count & length != 0 {
            // SAFETY: the caller's promise.
            unsafe { target.add(done).copy_from_nonoverlapping(source.add(done), length) };
        }
    }
}

/// Applies a function to `$length` of the values at a time, while the others wait in memory. Left to itself,
/// the compiler makes room by keeping some of them there throughout the chain.
macro_rules! by_parts {
    ($values:ident, $length:literal, $function:path) => {{
        let mut waiting = $values;
        for part in std::hint::black_box(waiting.as_chunks_mut::<$length>().0) {
            *part = $function(*part);
        }
        $values = waiting;
    }};
}

/// Defines the operations, each by its effect on the accumulator `$a`, given an operand `$b`, or the address `$at`
/// of a vector of narrower elements.
macro_rules! operations {
    (
        |$a:ident, $b:ident, $at:ident|
        widening { $($widening:ident($from:ty) => $load:expr,)* }
        narrowing { $($narrowing:ident($to:ty) => $store:expr,)* }
        long { $($long:ident => $in_step:path,)* }
        unary { $($unary:ident => $function:expr,)* }
        binary { $($binary:ident => $result:expr,)* }
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(super) enum Operation {
            Store,
            /// A store that [streams](Vector::stream) where it can.
            Stream,
            DivByUniform,
            /// The operand is a divisor in [`WELL_SCALED`], and then its reciprocal.
            DivByConstant,
            /// The load and the store of every second word, as in a pool of stride 2 or an array of pairs.
            LoadEven,
            StoreEven,
            /// Prefetches the operand, which need not be valid memory.
            Prefetch,
            $($widening,)*
            $($narrowing,)*
            $($long,)*
            $($unary,)*
            $($binary,)*
        }

        impl Operation {
            #[cfg(test)]
            pub const ALL: &[Self] = &[Self::DivByUniform, Self::DivByConstant, $(Self::$widening,)* $(Self::$narrowing,)* $(Self::$long,)* $(Self::$unary,)* $(Self::$binary,)*];

            /// Whether it has no operand but the accumulator.
            pub fn is_unary(self) -> bool {
                matches!(self, $(Self::$long)|* | $(Self::$unary)|*)
            }
        }

        /// Runs the links on `VECTORS` vectors from this row and lane on: side by side, or else `DOWN` the
        /// rows, with `count` lanes each.
        #[inline(always)]
        #[allow(unused_variables, reason = "a load does not read the accumulator")]
        unsafe fn run_links<V: Vector, const VECTORS: usize, const DOWN: bool>(
            links: &[Ready],
            (row, lane): (usize, usize),
            count: usize,
        ) {
            // SAFETY: the caller promises that each link's rows cover these lanes, or one if it is uniform.
            unsafe {
                let mut values = [V::splat(0.0); VECTORS];
                for link in links {
                    let (first, down) = (link.view.at::<f32>(row, 0), if DOWN { link.view.row } else { 0 });
                    let step = if DOWN { down } else { size_of::<V>() as isize };
                    let uniform = |vector: usize| *first.wrapping_byte_offset(vector as isize * down);
                    let layout = |vector: usize| first.wrapping_add(lane).wrapping_byte_offset(vector as isize * step);
                    let narrow = |vector: usize, size: usize| {
                        first.wrapping_byte_add(lane * size).wrapping_byte_offset(vector as isize * if DOWN { down } else { (V::LANES * size) as isize })
                    };
                    match link.operation {
                        $(Operation::$widening => for vector in 0..VECTORS {
                            let ($a, mut $at, mut part) = (V::splat(0.0), narrow(vector, size_of::<$from>()).cast::<$from>(), [0; MAX_LANES]);
                            if count < V::LANES {
                                copy_few($at, part.as_mut_ptr(), count);
                                $at = part.as_mut_ptr();
                            }
                            values[vector] = $load;
                        },)*
                        $(Operation::$narrowing => for vector in 0..VECTORS {
                            let ($a, target, mut part) = (values[vector], narrow(vector, size_of::<$to>()).cast::<$to>(), [0; MAX_LANES]);
                            let $at = if count < V::LANES { part.as_mut_ptr() } else { target };
                            $store;
                            if count < V::LANES {
                                copy_few($at, target, count);
                            }
                        },)*
                        Operation::LoadEven => for vector in 0..VECTORS {
                            values[vector] = load_even(narrow(vector, 8), count);
                        },
                        Operation::StoreEven => for vector in 0..VECTORS {
                            values[vector].store_even(narrow(vector, 8), count);
                        },
                        Operation::Prefetch => for vector in 0..VECTORS {
                            if DOWN || (vector * size_of::<V>()).is_multiple_of(CACHE_LINE) {
                                prefetch(layout(vector).cast());
                            }
                        },
                        Operation::Stream if !DOWN && layout(0).cast::<V>().is_aligned() => for vector in 0..VECTORS {
                            values[vector].stream(layout(vector));
                        },
                        Operation::Store | Operation::Stream => for vector in 0..VECTORS {
                            values[vector].store_first(layout(vector), count);
                        },
                        Operation::DivByConstant => for value in &mut values {
                            *value = value.quotient(V::splat(*first), V::splat(*first.add(1)));
                        },
                        Operation::DivByUniform => for vector in 0..VECTORS {
                            let (dividend, divisor) = (values[vector], V::splat(uniform(vector)));
                            values[vector] = match WELL_SCALED.contains(&uniform(vector)) {
                                true => dividend.quotient(divisor, V::splat(1.0 / uniform(vector))),
                                false => dividend / divisor,
                            };
                        },
                        $(Operation::$long => match VECTORS {
                            8 if const { V::REGISTERS < 32 } => by_parts!(values, 4, $in_step),
                            6 if const { V::REGISTERS < 32 } => by_parts!(values, 3, $in_step),
                            _ => values = $in_step(values),
                        },)*
                        $(Operation::$unary => for vector in 0..VECTORS {
                            let $a = values[vector];
                            values[vector] = $function;
                        },)*
                        $(Operation::$binary => if link.is_uniform {
                            for vector in 0..VECTORS {
                                let ($a, $b) = (values[vector], V::splat(uniform(vector)));
                                values[vector] = $result;
                            }
                        } else {
                            for vector in 0..VECTORS {
                                let ($a, $b) = (values[vector], V::load_first(layout(vector), count));
                                values[vector] = $result;
                            }
                        },)*
                    }
                }
            }
        }
    };
}

operations! {
    |a, b, at|
    widening {
        LoadFlag(u8) => a.less(a.load_bytes::<false>(at).to_float()),
        LoadU8(u8) => a.load_bytes::<false>(at),
        LoadI8(u8) => a.load_bytes::<true>(at),
        LoadF16(u16) => V::load_half(at),
        LoadBF16(u16) => a.load_bf16(at),
    }
    narrowing {
        StoreFlag(u8) => a.shift_right(31).store_bytes(at),
        StoreByte(u8) => a.store_bytes(at),
        StoreF16(u16) => a.store_half(at),
    }
    long {
        Exp => math::exp,
        Sigmoid => math::sigmoid,
        Tanh => math::tanh,
        Erf => math::erf,
    }
    unary {
        Not => a.not(),
        Neg => a.neg(),
        Abs => a.abs(),
        Sign => a.constant(0.0).less(a.abs()).select((a & a.constant(-0.0)) | a.constant(1.0), a),
        Floor => a.floor(),
        Ceil => a.neg().floor().neg(),
        Round => a.round(),
        Sqrt => a.sqrt(),
        Square => a * a,
        ToFloat => a.to_float(),
        RoundToHalf => {
            let mut halves = [0; MAX_LANES];
            a.store_half(halves.as_mut_ptr());
            V::load_half(halves.as_ptr())
        },
    }
    binary {
        Load => b,
        Add => a + b,
        Sub => a - b,
        SubFrom => b - a,
        Mul => a * b,
        Div => a / b,
        DivInto => b / a,
        Max => a.max(b),
        Min => a.min(b),
        AtLeast => a.at_least(b),
        AtMost => a.at_most(b),
        ToUnsigned => (a.at_most(b) & a.constant(0.0).less(a)).to_integer(),
        ToSigned => (a.at_most(b).at_least(a.constant(-1.0) - b) & a.equal(a)).to_integer(),
        AddWords => a.add_integer(b),
        SubWords => a.sub_integer(b),
        SubWordsFrom => b.sub_integer(a),
        MulWords => a.mul_integer(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Equal => a.equal(b),
        NotEqual => a.equal(b).not(),
        Less => a.less(b),
        LessEqual => a.less_equal(b),
        Greater => b.less(a),
        GreaterEqual => b.less_equal(a),
    }
}

impl Operation {
    pub fn unary(op: UnaryOp) -> Option<Self> {
        Some(match op {
            UnaryOp::Not => Self::Not,
            UnaryOp::Neg => Self::Neg,
            UnaryOp::Abs => Self::Abs,
            UnaryOp::Sign => Self::Sign,
            UnaryOp::Floor => Self::Floor,
            UnaryOp::Ceil => Self::Ceil,
            UnaryOp::Round => Self::Round,
            UnaryOp::Sqrt => Self::Sqrt,
            UnaryOp::Exp => Self::Exp,
            UnaryOp::Sigmoid => Self::Sigmoid,
            UnaryOp::Tanh => Self::Tanh,
            UnaryOp::Erf => Self::Erf,
            _ => return None,
        })
    }

    pub fn binary(op: BinaryOp) -> Option<Self> {
        Some(match op {
            BinaryOp::Add => Self::Add,
            BinaryOp::Sub => Self::Sub,
            BinaryOp::Mul => Self::Mul,
            BinaryOp::Div => Self::Div,
            BinaryOp::Max => Self::Max,
            BinaryOp::Min => Self::Min,
            BinaryOp::And => Self::And,
            BinaryOp::Or => Self::Or,
            BinaryOp::Xor => Self::Xor,
            BinaryOp::Equal => Self::Equal,
            BinaryOp::NotEqual => Self::NotEqual,
            BinaryOp::Less => Self::Less,
            BinaryOp::LessEqual => Self::LessEqual,
            _ => return None,
        })
    }

    /// The operation on two `i32`.
    pub fn of_words(op: BinaryOp) -> Option<Self> {
        match op {
            BinaryOp::Add => Some(Self::AddWords),
            BinaryOp::Sub => Some(Self::SubWords),
            BinaryOp::Mul => Some(Self::MulWords),
            BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => Self::binary(op),
            _ => None,
        }
    }

    /// The load and the store of contiguous elements that are narrower than their register.
    pub fn transfers(dtype: DType) -> [Option<Self>; 2] {
        match dtype {
            DType::Bool => [Some(Self::LoadFlag), Some(Self::StoreFlag)],
            DType::U8 => [Some(Self::LoadU8), Some(Self::StoreByte)],
            DType::I8 => [Some(Self::LoadI8), Some(Self::StoreByte)],
            DType::F16 => [Some(Self::LoadF16), Some(Self::StoreF16)],
            DType::BF16 => [Some(Self::LoadBF16), None],
            _ => [None; 2],
        }
    }

    pub fn widens(self) -> bool {
        matches!(
            self,
            Self::LoadFlag | Self::LoadU8 | Self::LoadI8 | Self::LoadF16 | Self::LoadBF16 | Self::LoadEven
        )
    }

    pub fn narrows(self) -> bool {
        matches!(self, Self::StoreFlag | Self::StoreByte | Self::StoreF16 | Self::StoreEven)
    }

    /// Roughly its time, in that of an addition.
    pub fn cost(self) -> usize {
        match self {
            Self::Exp | Self::Sigmoid | Self::Tanh | Self::Erf => 12,
            Self::Div | Self::DivInto | Self::Sqrt => 6,
            Self::DivByUniform | Self::DivByConstant => 3,
            _ => 1,
        }
    }

    /// The operation that gives the same result with the accumulator and the operand exchanged.
    pub fn mirrored(self) -> Self {
        match self {
            Self::Sub => Self::SubFrom,
            Self::SubWords => Self::SubWordsFrom,
            Self::Div | Self::DivByUniform => Self::DivInto,
            Self::Less => Self::Greater,
            Self::LessEqual => Self::GreaterEqual,
            Self::AtLeast => Self::Max,
            Self::AtMost => Self::Min,
            Self::DivByConstant | Self::ToUnsigned | Self::ToSigned => {
                unreachable!("their operand is a constant of their own, which no link has loaded")
            }
            symmetric => symmetric,
        }
    }
}

/// A chain to run over a tile. Its slots' views cover the tile with lanes that are contiguous or uniform.
/// They have 32 bits, but for those that a link widens or narrows, which are contiguous or take every second word.
pub(super) struct Chain {
    pub links: *const [Link],
    pub code: Option<&'static Code>,
    pub views: *const View,
    pub rows: usize,
    pub width: usize,
}

impl Routine for Chain {
    type Arguments = Self;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Self { links, code, views, mut rows, mut width }: &Self) {
        // SAFETY: the caller's promise. A link is made ready before it is run.
        unsafe {
            let (links, view) = (&*links, |slot: Slot| *views.add(slot.0));
            // Rows that follow one another in every view are run as one.
            let is_column = width == 1 && links.iter().all(|&(_, slot)| view(slot).lane == 0);
            let follows = |view: View| {
                if is_column { matches!(view.row, 0 | 4) } else { view.row == view.lane * width as isize }
            };
            let is_flat = rows > 1 && links.iter().all(|&(_, slot)| follows(view(slot)));
            if is_flat {
                (rows, width) = (1, rows * width);
            }
            let (mut ready, mut uniform) = ([MaybeUninit::<Ready>::uninit(); MAX_LINKS], 0);
            for (number, (ready, &(operation, slot))) in ready.iter_mut().zip(links).enumerate() {
                let view = view(slot);
                let is_uniform = if is_flat { view.row == 0 } else { view.lane == 0 };
                uniform |= u64::from(is_uniform) << number;
                ready.write(Ready { operation, is_uniform, view });
            }
            let ready = std::slice::from_raw_parts(ready.as_ptr().cast(), links.len().min(ready.len()));
            let code = code.filter(|code| code.uniform == uniform);
            macro_rules! run {
                ($block:path, $row:expr, $lane:expr) => {{
                    let count = if $block.is_down() { V::LANES.min(width - $lane) } else { V::LANES };
                    match code.and_then(|code| code.function($block, count < V::LANES)) {
                        Some(function) => function(ready.as_ptr(), $row, $lane, !(!0 << count)),
                        None => run_links::<V, { $block.vectors() }, { $block.is_down() }>(
                            ready,
                            ($row, $lane),
                            count,
                        ),
                    }
                }};
            }
            let [wide_lanes, narrow_lanes] =
                [Block::Wide, Block::Narrow].map(|block| block.vectors() * V::LANES);
            let (wide, tall) = (width - width % wide_lanes, rows - rows % Block::Tall.vectors());
            for row in 0..rows {
                for lane in (0..wide).step_by(wide_lanes) {
                    run!(Block::Wide, row, lane);
                }
            }
            // The lanes that are left fill the accumulator by taking several rows at once.
            for row in (0..tall).step_by(Block::Tall.vectors()) {
                for lane in (wide..width).step_by(V::LANES) {
                    run!(Block::Tall, row, lane);
                }
            }
            for row in tall..rows {
                let mut lane = wide;
                if lane + narrow_lanes <= width {
                    run!(Block::Narrow, row, lane);
                    lane += narrow_lanes;
                }
                for lane in (lane..width).step_by(V::LANES) {
                    run!(Block::Single, row, lane);
                }
            }
        }
    }
}
