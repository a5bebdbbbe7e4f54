//! Kernel IR to CUDA C++.
//!
//! A [`Recipe`] lists the few ways to run one kernel, each with the sizes that it suits and its
//! launch geometry, as plain data over the kernel's parameters. Printing one gives a signature,
//! index arithmetic and the body; the hard parts are templates in `include/`, which need no header
//! of the toolkit. GPUs of one [`Target`] get the same source.
//!
//! A kernel's arguments are, in order: its buffers; its parameters, as `i32`, or `i64` in a
//! [wide](Variant::wide) variant; if it [can fail](Kernel::can_fail), a pointer to a `u32` that it
//! then sets; and if it takes several [passes](Geometry::passes), a pointer to scratch memory and
//! the number of the pass as an `i32`; and last its [tensor maps](Geometry::maps).

mod arithmetic;
mod attention;
mod body;
mod boxes;
mod choice;
mod contract;
mod depthwise;
mod fed;
mod fed_attention;
mod fed_contract;
mod map;
mod operand;
mod packing;
mod passes;
mod printer;
mod reach;
mod reduction;
mod row;
mod sweep;
mod target;
mod tile;
mod transpose;
mod turns;
mod vector;

pub use arithmetic::Arithmetic;
pub use boxes::TensorMap;
use choice::Strategy;
pub use choice::{Choice, Count, Factor, Geometry, Limit};
use contract::Tiles;
use fed_contract::FedTiles;
pub use packing::{PackedAxis, Packing};
use printer::Printer;
pub use reach::NARROW_REACH;
pub use target::{Family, Target};

use crate::ir::{Kernel, Size, Skeleton};

/// The templates that kernels use. Each needs only those before it.
const HEADERS: &[&str] = &[
    include_str!("include/scalar.cuh"),
    include_str!("include/access.cuh"),
    include_str!("include/overlap.cuh"),
    include_str!("include/team.cuh"),
    include_str!("include/sweep.cuh"),
    include_str!("include/depthwise.cuh"),
    include_str!("include/instructions.cuh"),
    include_str!("include/warpgroup.cuh"),
    include_str!("include/slice.cuh"),
    include_str!("include/operand.cuh"),
    include_str!("include/tile.cuh"),
    include_str!("include/pipeline.cuh"),
    include_str!("include/outlet.cuh"),
    include_str!("include/contract.cuh"),
    include_str!("include/attention.cuh"),
    include_str!("include/feed.cuh"),
    include_str!("include/fed_contract.cuh"),
    include_str!("include/fed_attention.cuh"),
];

/// A whole C++17 translation unit that defines these kernels.
pub fn translation_unit<'a>(kernels: impl IntoIterator<Item = &'a str>) -> String {
    HEADERS.iter().copied().chain(kernels).collect::<Vec<_>>().join("\n")
}

/// The ways to run one kernel.
#[derive(Clone, Debug)]
pub struct Recipe {
    /// The kernel as it reads its weights once they are packed.
    kernel: Kernel,
    /// A Contract kernel as a Row kernel, for shapes that tiles would be wasted on.
    reduction: Option<Kernel>,
    /// The GPUs that the choices are for.
    pub target: Target,
    /// How to rearrange the kernel's packable buffer, if it has one.
    pub packing: Option<Packing>,
    /// The first whose limits hold is used. The last has none.
    pub choices: Vec<Choice>,
}

/// One compiled form of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variant {
    /// Which of [`Recipe::choices`].
    pub choice: usize,
    /// Indices have 64 bits instead of 32.
    pub wide: bool,
}

impl Recipe {
    pub fn new(kernel: &Kernel, target: Target) -> Self {
        let mut kernel = kernel.clone();
        let packing = packing::pack(&mut kernel);
        let reduction = match &kernel.skeleton {
            Skeleton::Contract(contract) => Some(reduction::lower(&kernel, contract)),
            _ => None,
        };
        Self { kernel, reduction, target, packing, choices: Vec::new() }.limited_to(Family::Tma)
    }

    /// This recipe with the choices that are preferred when no family faster than `family` may be used.
    /// The packing stays the same.
    pub fn limited_to(mut self, family: Family) -> Self {
        self.choices = choice::reachable(self.preferred(family.min(self.fastest_family())));
        if self.kernel.params.is_empty() {
            let only = self.choose(&[]).choice;
            self.choices = vec![self.choices.swap_remove(only)];
        }
        self
    }

    /// This recipe with one of its [legal](Self::legal) choices, for the sizes at which that is legal.
    pub fn only(self, choice: &Choice) -> Self {
        Self { choices: vec![Choice { limits: Vec::new(), ..choice.clone() }], ..self }
    }

    /// Every choice that gives the right result at these values of the parameters, in order of
    /// preference: family by family, from the fastest, and in each what its rule would choose first.
    pub fn legal(&self, params: &[i64]) -> Vec<Choice> {
        let (mut legal, is_wide) = (Vec::<Choice>::new(), self.is_wide(params));
        for family in self.fastest_family().and_slower() {
            let tiles = match &self.kernel.skeleton {
                Skeleton::Contract(contract) if family == Family::Tma => {
                    FedTiles::new(&self.kernel, contract).map_or(Vec::new(), |tiles| tiles.legal())
                }
                Skeleton::Attention(it) if family == Family::Tma => fed_attention::legal(&self.kernel, it),
                Skeleton::Contract(contract) => {
                    Tiles::new(&self.kernel, contract, self.target, family).legal()
                }
                Skeleton::Attention(it) => attention::legal(&self.kernel, it, self.target, family).into(),
                _ => Vec::new(),
            };
            for choice in self.preferred(family).into_iter().chain(tiles) {
                let is_new = legal.iter().all(|other| other.strategy != choice.strategy);
                if is_new && choice.suits(params, is_wide) {
                    legal.push(choice);
                }
            }
        }
        legal
    }

    fn fastest_family(&self) -> Family {
        match &self.kernel.skeleton {
            Skeleton::Contract(contract) => self.target.family(contract.precision),
            Skeleton::Attention(attention) => self.target.family(attention.precision),
            _ => Family::Plain,
        }
    }

    /// The rule: the first choice whose limits hold is expected to be the fastest that `family` allows.
    fn preferred(&self, family: Family) -> Vec<Choice> {
        let Self { kernel, target, .. } = self;
        // What the copy engine cannot feed loads its own operands.
        let (is_fed, family) = (family == Family::Tma, family.min(Family::Wgmma));
        match &kernel.skeleton {
            Skeleton::Map | Skeleton::Scatter(_) => map::choices(kernel),
            Skeleton::Row => row::choices(kernel),
            Skeleton::Sweep(_) => sweep::choices(kernel),
            Skeleton::Attention(attention) => {
                let fed = if is_fed { fed_attention::preferred(kernel, attention) } else { Vec::new() };
                [fed, attention::choices(kernel, attention, *target, family)].concat()
            }
            Skeleton::Contract(contract) => depthwise::choices(kernel, contract).unwrap_or_else(|| {
                let reduction = self.reduction.as_ref().expect("a product has a reduction");
                let fed = FedTiles::new(kernel, contract).filter(|_| is_fed).map(|tiles| tiles.preferred());
                let tiles = Tiles::new(kernel, contract, *target, family);
                contract::choices(&tiles, reduction, fed.unwrap_or_default())
            }),
        }
    }

    /// The variant for these values of the kernel's parameters.
    pub fn choose(&self, params: &[i64]) -> Variant {
        let (last, wide) = (self.choices.len() - 1, self.is_wide(params));
        self.variant(self.choices.iter().position(|choice| choice.suits(params, wide)).unwrap_or(last), wide)
    }

    fn is_wide(&self, params: &[i64]) -> bool {
        self.reach(&mut arithmetic::Saturating(|size: Size| size.get(params))) > NARROW_REACH
    }

    /// A bound on the kernel's indices. Past [`NARROW_REACH`] it takes a [wide](Variant::wide) variant.
    pub fn reach<A: Arithmetic>(&self, math: &mut A) -> A::Number {
        // A product's reduction spells out every index that its tiles use.
        reach::reach(self.reduction.as_ref().unwrap_or(&self.kernel), math)
    }

    /// The variant that carries out a choice. Choices that differ only in their limits share one.
    pub fn variant(&self, choice: usize, wide: bool) -> Variant {
        let first = self.choices.iter().position(|other| other.strategy == self.choices[choice].strategy);
        Variant { choice: first.unwrap_or(choice), wide }
    }

    /// Whether the variant takes long enough to compile that nothing is gained by batching it.
    pub fn is_heavy(&self, variant: Variant) -> bool {
        matches!(self.choices[variant.choice].strategy, Strategy::Tiles(_) | Strategy::Fed(_))
    }

    /// The definition of a `__global__` function called `name`, with `ops` in a comment above it.
    pub fn source(&self, variant: Variant, name: &str, ops: &[impl AsRef<str>]) -> String {
        let Choice { strategy, geometry, .. } = &self.choices[variant.choice];
        let kernel = match (strategy, &self.reduction) {
            (Strategy::Teams(_), Some(reduction)) => reduction,
            _ => &self.kernel,
        };
        let mut printer = Printer::new(kernel);
        printer.comment(ops);
        let overlaps = self.target.overlaps_kernels();
        printer.function(name, geometry, variant.wide, overlaps, |printer| {
            // A fed kernel has work to do before it waits.
            if overlaps && !matches!(strategy, Strategy::Fed(_)) {
                printer.line("begin_kernel();");
            }
            print_body(printer, *strategy);
        });
        printer.finish()
    }
}

fn print_body(printer: &mut Printer<'_>, strategy: Strategy) {
    match (strategy, &printer.kernel.skeleton) {
        (Strategy::Points(share), _) => map::print(printer, share),
        (Strategy::Squares(square), _) => transpose::print(printer, square),
        (Strategy::Strips(strip), _) => depthwise::print(printer, strip),
        (Strategy::Teams(team), &Skeleton::Sweep(sweep)) => sweep::print(printer, sweep, team),
        (Strategy::Teams(team), _) => passes::print(printer, team),
        (Strategy::Tiles(tile), Skeleton::Contract(contract)) => contract::print(printer, contract, tile),
        (Strategy::Tiles(tile), Skeleton::Attention(attention)) => attention::print(printer, attention, tile),
        (Strategy::Fed(fed), Skeleton::Contract(contract)) => fed_contract::print(printer, contract, fed),
        (Strategy::Fed(fed), Skeleton::Attention(attention)) => fed_attention::print(printer, attention, fed),
        (Strategy::Tiles(_) | Strategy::Fed(_), _) => unreachable!("only products are tiled"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::ir::{Access, Atom, Axis, Buffer, Index, Inst, Op, Param, Role, Size, Store, Type, Value};

    /// A copy of as many `f32` as its parameter says.
    fn copy(multiple_of: i64, alignment: usize) -> Recipe {
        let index = Index { offset: Size::Fixed(0), terms: vec![(Atom::Axis(0), Size::Fixed(1))] };
        let access = |buffer| Access { buffer, index: index.clone() };
        let buffer = |written| Buffer { dtype: DType::F32, written, alignment, packable: false };
        let kernel = Kernel {
            axes: vec![Axis { extent: Size::Param(0), role: Role::Outer }],
            buffers: vec![buffer(false), buffer(true)],
            params: vec![Param { multiple_of }],
            body: vec![Inst { op: Op::Load { source: access(0), guard: None }, ty: Type::Data(DType::F32) }],
            stores: vec![Store { target: access(1), value: Value(0), per_row: false }],
            skeleton: Skeleton::Map,
        };
        Recipe::new(&kernel, Target::Portable)
    }

    #[test]
    fn vectors_are_as_wide_as_addresses_allow() {
        for (multiple_of, alignment, width) in [(64, 16, 4), (1, 16, 4), (64, 8, 2), (64, 4, 1)] {
            let recipe = copy(multiple_of, alignment);
            let source = recipe.source(recipe.choose(&[1024]), "copy", &["copy"]);
            assert!(source.contains(&format!("Fetched<f32, {width}>")), "{source}");
        }
    }

    #[test]
    fn indices_widen_before_they_overflow() {
        let is_wide = |elements| copy(1, 16).choose(&[elements]).wide;
        assert_eq!([0, 2_000_000_000, i32::MAX.into(), 1 << 40].map(is_wide), [false, false, true, true]);
    }

    #[test]
    fn names_from_a_model_stay_in_their_comment() {
        let recipe = copy(1, 16);
        let source = |ops: &[&str]| recipe.source(recipe.choose(&[1]), "copy", ops);
        let (plain, odd) = (source(&["copy"]), source(&["a\nint b;\r", "\0\u{2028}", "c??/", "d\\"]));
        assert_eq!(
            odd.split_once('\n'),
            Some(("// Fuses: a_int b__, __, c__/, d_.", plain.split_once('\n').unwrap().1))
        );
    }
}
