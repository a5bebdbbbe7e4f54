//! The part of an epilogue that is done while the sums are in registers.

use crate::backend::cpu::simd::{CACHE_LINE, Vector, prefetch};
use crate::backend::cpu::tile::View;

/// The functions that cost less to compute in registers than to hand to the tile interpreter. No bound is NaN.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) enum Activation {
    Identity,
    /// As in ReLU.
    AtLeast(f32),
    Clamp([f32; 2]),
    /// `x * clamp(x * slope + shift)`, as in hard swish.
    Gate {
        slope: f32,
        shift: f32,
        bounds: [f32; 2],
    },
}

impl Activation {
    #[inline(always)]
    fn apply<V: Vector>(&self, values: &mut [V]) {
        match *self {
            Self::Identity => {}
            Self::AtLeast(low) => {
                for x in values {
                    *x = x.at_least(x.constant(low));
                }
            }
            Self::Clamp([low, high]) => {
                for x in values {
                    *x = x.at_least(x.constant(low)).at_most(x.constant(high));
                }
            }
            Self::Gate { slope, shift, bounds: [low, high] } => {
                for x in values {
                    let gate = x.mul_add(x.constant(slope), x.constant(shift));
                    *x = *x * gate.at_least(x.constant(low)).at_most(x.constant(high));
                }
            }
        }
    }
}

/// The maximum steps of an epilogue in registers: enough for a bias, a batch norm and a residual.
pub(super) const MAX_STEPS: usize = 5;

/// How a step combines the sums with its operand.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) enum Arithmetic {
    /// Adds the operand times 1 or -1.
    Add(f32),
    Multiply,
}

/// What happens to sums before they leave the registers, and where they go.
/// Each view has contiguous lanes of `f32`.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct RegisterEpilogue {
    /// Applied in order. The first is kept for [partial sums](Self::after), and the others have no gaps.
    pub steps: [Option<(Arithmetic, View)>; 1 + MAX_STEPS],
    pub activation: Activation,
    pub out: View,
    /// Where the results will end up, if that, and a residual, are unlikely to be in the cache.
    pub uncached: Option<View>,
    /// The step whose operand is a residual.
    pub residual: Option<usize>,
}

impl RegisterEpilogue {
    /// Stores the sums as they are.
    pub fn plain(out: View) -> Self {
        Self { steps: [None; _], activation: Activation::Identity, out, uncached: None, residual: None }
    }

    /// The same, after adding the `partial` sums that came before, if there are any.
    pub fn after(mut self, partial: Option<View>) -> Self {
        self.steps[0] = partial.map(|partial| (Arithmetic::Add(1.0), partial));
        self
    }

    /// The same for the points from this row on.
    pub fn from(&self, row: usize) -> Self {
        let steps = self.steps.map(|step| step.map(|(arithmetic, view)| (arithmetic, view.from(row, 0))));
        Self { steps, out: self.out.from(row, 0), uncached: self.uncached.map(|it| it.from(row, 0)), ..*self }
    }

    /// Prefetches what [`Self::apply`] will touch for these points.
    #[inline(always)]
    pub fn prefetch<V: Vector, const ROWS: usize, const VECTORS: usize>(&self, first: usize, column: usize) {
        let Some(target) = &self.uncached else { return };
        let residual = self.residual.and_then(|step| self.steps[step].as_ref());
        for view in [Some(target), residual.map(|(_, view)| view)] {
            let Some(view) = view else { continue };
            for row in 0..ROWS {
                let start = view.at::<f32>(first + row, 0).wrapping_add(column).cast::<u8>();
                for line in 0..(VECTORS * size_of::<V>()).div_ceil(CACHE_LINE) {
                    prefetch(start.wrapping_add(line * CACHE_LINE));
                }
            }
        }
    }

    /// Applies the epilogue to at most the first `rows` of `sums`, which start at this row and column, and stores
    /// them. The last vector has `last` lanes.
    ///
    /// # Safety
    /// The views cover those points.
    #[inline(always)]
    pub unsafe fn apply<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        rows: usize,
        (first, column): (usize, usize),
        last: usize,
    ) {
        macro_rules! combine {
            ($view:ident, |$sum:ident, $operand:ident| $result:expr) => {
                for (row, sums) in sums.iter_mut().enumerate() {
                    if row == rows {
                        break;
                    }
                    let source = $view.at::<f32>(first + row, 0).wrapping_add(column);
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: the caller's promise.
                        let ($sum, $operand) = (*sum, unsafe { load::<V, VECTORS>(source, vector, last) });
                        *sum = $result;
                    }
                }
            };
        }
        for step in &self.steps[usize::from(self.steps[0].is_none())..] {
            match step {
                Some((Arithmetic::Add(sign), view)) => {
                    combine!(view, |sum, x| x.mul_add(x.constant(*sign), sum))
                }
                Some((Arithmetic::Multiply, view)) => combine!(view, |sum, x| sum * x),
                None => break,
            }
        }
        self.activation.apply(sums.as_flattened_mut());
        // SAFETY: the caller's promise.
        unsafe { self.store(sums, rows, (first, column), last) }
    }

    /// As [`Self::apply`], but it stores the sums' bits as they are.
    ///
    /// # Safety
    /// The output covers those points.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: [[V; VECTORS]; ROWS],
        rows: usize,
        (first, column): (usize, usize),
        last: usize,
    ) {
        for (row, sums) in sums.iter().enumerate() {
            if row == rows {
                break;
            }
            let target = self.out.at::<f32>(first + row, 0).wrapping_add(column);
            for (vector, sum) in sums.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    if vector + 1 < VECTORS || last == V::LANES {
                        sum.store(target.add(vector * V::LANES));
                    } else {
                        sum.store_first(target.add(vector * V::LANES), last);
                    }
                }
            }
        }
    }
}

/// One of the `VECTORS` vectors at `source`, the last of which has `last` lanes.
///
/// # Safety
/// Those lanes must be readable.
#[inline(always)]
unsafe fn load<V: Vector, const VECTORS: usize>(source: *const f32, vector: usize, last: usize) -> V {
    // SAFETY: the caller's promise.
    unsafe {
        let source = source.add(vector * V::LANES);
        if vector + 1 < VECTORS { V::load(source) } else { V::load_first(source, last) }
    }
}
