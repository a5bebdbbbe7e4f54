//! The candidate configurations of one kernel, and the source of each.

use std::ops::RangeInclusive;

use super::config::{self, Config, Count, Strategy};
use super::emit::printer::Printer;
use super::gemm::packing::Packing;
use super::hardware::Hardware;
use super::index_bound::{self, MAX_INDEX32};
use super::pointwise::{elementwise, scatter, transpose};
use super::probe::Probe;
use super::scan::{cumulative_sum, top_k};
use super::target::MmaKind;
use super::{attention, gemm, reduce};
use crate::Precision;
use crate::ir::{Kernel, KernelKind, Size};

/// The ways to run one kernel.
#[derive(Clone, Debug)]
pub struct Candidates {
    /// The kernel, rewritten to read its weights in their packed layout.
    kernel: Kernel,
    /// A Contract kernel rewritten as a reduction, for shapes too thin for tiles.
    reduction: Option<Kernel>,
    /// The fastest instruction that may be used.
    mma: MmaKind,
    /// The values that each parameter can take.
    ranges: Vec<RangeInclusive<i64>>,
    /// A configuration that comes before the defaults.
    first: Option<Config>,
    /// The GPU that the configurations are for.
    pub hardware: Hardware,
    /// The number of the kernel's packable buffer, if it has one, and how to rearrange it.
    pub packing: Option<(usize, Packing)>,
    /// The first whose limits hold is used. The last has none.
    pub configs: Vec<Config>,
}

/// One compiled form of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variant {
    /// Which of [`Candidates::configs`].
    pub config: usize,
    /// Indices have 64 bits instead of 32.
    pub index64: bool,
}

impl Candidates {
    pub fn new(kernel: &Kernel, hardware: Hardware) -> Self {
        let mut kernel = kernel.clone();
        let packing = gemm::packing::pack(&mut kernel);
        let reduction = match &kernel.kind {
            KernelKind::Contract(contract) => Some(gemm::gemv::lower(&kernel, contract)),
            _ => None,
        };
        let (mma, ranges) = (MmaKind::Tma, vec![0..=i64::MAX; kernel.params.len()]);
        Self { kernel, reduction, mma, ranges, first: None, hardware, packing, configs: Vec::new() }.select()
    }

    /// The default configurations when no instruction faster than `mma` may be used. The packing stays the
    /// same.
    pub fn limited_to(self, mma: MmaKind) -> Self {
        if mma == self.mma {
            return self;
        }
        Self { mma, first: self.first.filter(|first| first.mma() <= mma), ..self }.select()
    }

    /// Spends the few variants on parameters within `ranges`. Other values still get right results.
    pub fn within(self, ranges: Vec<RangeInclusive<i64>>) -> Self {
        if ranges == self.ranges { self } else { Self { ranges, ..self }.select() }
    }

    /// Keeps only one of the [legal](Self::legal) configurations, for use at the sizes where it is legal.
    pub fn only(self, config: &Config) -> Self {
        let config = Config { limits: Vec::new(), ..config.clone() };
        Self { configs: vec![config.clone()], first: Some(config), ..self }
    }

    /// Prefers a configuration that is [legal](Self::legal) at `params` wherever it stays legal and each extent
    /// is within a factor of two of its value there.
    pub fn preferring(self, config: &Config, params: &[i64]) -> Self {
        let named = self.kernel.axes.iter().map(|axis| axis.extent).filter(|extent| extent.fixed().is_none());
        let first = named.fold(config.clone(), |config, extent: Size| {
            let (count, value) = (Count::from(extent), extent.get(params));
            config.up_to(&count, value.saturating_mul(2)).up_to(&(count * -2), -value)
        });
        Self { first: Some(first), ..self }.select()
    }

    /// Prefers the tile with this [name](super::TileShape) wherever it is legal.
    pub fn with_tile(self, name: &str) -> Self {
        let mut tiles = self.mma.min(self.fastest_mma()).and_slower().flat_map(|mma| self.tiles(mma));
        match tiles.find(|config| config.tile().is_some_and(|tile| tile.to_string() == name)) {
            Some(config) => Self { first: Some(config), ..self }.select(),
            None => self,
        }
    }

    fn select(mut self) -> Self {
        let defaults = self.preferred(self.mma.min(self.fastest_mma()));
        self.configs = config::reachable(self.first.iter().cloned().chain(defaults).collect());
        if self.kernel.params.is_empty() {
            let only = self.choose(&[]).config;
            self.configs = vec![self.configs.swap_remove(only)];
        }
        self
    }

    /// Every configuration that gives the right result at these parameter values. They are ordered by
    /// [`MmaKind`] from the fastest. Within each the default comes first, and then the rest by estimated time.
    pub fn legal(&self, params: &[i64]) -> Vec<Config> {
        let (mut legal, needs_index64) = (Vec::<Config>::new(), self.needs_index64(params));
        let suits = |config: &Config| config.suits(params, needs_index64);
        for mma in self.mma.min(self.fastest_mma()).and_slower() {
            let mut defaults = self.preferred(mma).into_iter().filter(suits);
            let mut tiles = self.tiles(mma);
            tiles.retain(suits);
            tiles.sort_by_cached_key(|tile| tile.cycles.as_ref().map(|cycles| cycles.get(params)));
            for config in defaults.next().into_iter().chain(defaults.filter(|it| !it.is_tiled())).chain(tiles)
            {
                if legal.iter().all(|other| other.strategy != config.strategy) {
                    legal.push(config);
                }
            }
        }
        legal
    }

    fn fastest_mma(&self) -> MmaKind {
        let target = self.hardware.target;
        match &self.kernel.kind {
            KernelKind::Contract(contract) => target.mma(contract.precision),
            // `wgmma` cannot transpose TensorFloat-32, as the values would need.
            KernelKind::Attention(it) if it.precision == Precision::TF32 => {
                target.mma(it.precision).min(MmaKind::Mma)
            }
            KernelKind::Attention(attention) => target.mma(attention.precision),
            _ => MmaKind::Plain,
        }
    }

    /// Every tiled configuration that multiplies with `mma`.
    fn tiles(&self, mma: MmaKind) -> Vec<Config> {
        let Self { ref kernel, hardware, .. } = *self;
        match &kernel.kind {
            KernelKind::Contract(contract) => gemm::tiles(kernel, contract, hardware, mma),
            KernelKind::Attention(it) if mma == MmaKind::Tma => {
                attention::warp_specialized::legal(kernel, it, hardware)
            }
            KernelKind::Attention(it) => {
                let [small, large] = attention::multistage::legal(kernel, it, hardware.target, mma);
                let split = attention::multistage::with_splits(kernel, &small, 2);
                vec![small, large, split]
            }
            _ => Vec::new(),
        }
    }

    /// The defaults: the first whose limits hold is expected to be the fastest that `mma` allows.
    fn preferred(&self, mma: MmaKind) -> Vec<Config> {
        let Self { ref kernel, hardware, .. } = *self;
        match &kernel.kind {
            KernelKind::Pointwise => elementwise::configs(kernel),
            KernelKind::Scatter(_) => scatter::configs(kernel, hardware),
            KernelKind::Reduction => reduce::configs(kernel),
            KernelKind::CumSum => cumulative_sum::configs(kernel),
            &KernelKind::TopK { count, .. } => top_k::configs(kernel, count),
            KernelKind::Attention(it) => {
                let mut configs = Vec::from_iter(attention::multistage::split_keys(
                    kernel,
                    it,
                    hardware,
                    mma.min(MmaKind::Mma),
                ));
                if mma == MmaKind::Tma {
                    configs.extend(attention::warp_specialized::preferred(kernel, it, hardware));
                }
                // Where TMA cannot load the operands, the multistage kernel takes over.
                configs.extend(attention::multistage::configs(kernel, it, hardware, mma.min(MmaKind::Wgmma)));
                configs
            }
            KernelKind::Contract(contract) => {
                let reduction = self.reduction.as_ref().expect("a GEMM has a reduction form");
                gemm::configs([kernel, reduction], contract, hardware, mma, &self.ranges)
            }
        }
    }

    /// The variant for these values of the kernel's parameters.
    pub fn choose(&self, params: &[i64]) -> Variant {
        let (last, index64) = (self.configs.len() - 1, self.needs_index64(params));
        self.variant(
            self.configs.iter().position(|config| config.suits(params, index64)).unwrap_or(last),
            index64,
        )
    }

    fn needs_index64(&self, params: &[i64]) -> bool {
        self.index_bound(|size| size.get(params).into()).get(params) > MAX_INDEX32
    }

    /// A bound on the kernel's indices, with `count` for each size. Above [`MAX_INDEX32`] they need 64 bits.
    pub fn index_bound(&self, count: impl Fn(Size) -> Count) -> Count {
        // A GEMM's reduction form spells out every index that its tiles use.
        index_bound::index_bound(self.reduction.as_ref().unwrap_or(&self.kernel), count)
    }

    /// The variant that runs a configuration. Configurations that differ only in their limits share one.
    pub fn variant(&self, config: usize, index64: bool) -> Variant {
        let first = self.configs.iter().position(|other| other.strategy == self.configs[config].strategy);
        Variant { config: first.unwrap_or(config), index64 }
    }

    /// Whether the variant takes long enough to compile that nothing is gained by batching it.
    pub fn is_heavy(&self, variant: Variant) -> bool {
        self.configs[variant.config].is_tiled()
    }

    /// A small problem that checks what the variant asks of the GPU, if it is a tiled GEMM or attention kernel.
    pub fn probe(&self, variant: Variant) -> Option<Probe> {
        Probe::of(&self.kernel, &self.configs[variant.config])
    }

    /// The definition of a `__global__` function called `name`, with `ops` in a comment above it.
    pub fn source(&self, variant: Variant, name: &str, ops: &[impl AsRef<str>]) -> String {
        let Config { strategy, geometry, .. } = &self.configs[variant.config];
        let grouped;
        let kernel = match (strategy, &self.reduction) {
            (Strategy::Reduction(_), Some(reduction)) => reduction,
            (Strategy::Multistage(tile), None) if tile.splits > 1 => {
                grouped = attention::multistage::with_grouped_rows(&self.kernel);
                &grouped
            }
            _ => &self.kernel,
        };
        let mut printer = Printer::new(kernel);
        printer.comment(ops);
        let pdl = self.hardware.target.supports_pdl();
        printer.function(name, geometry, variant.index64, pdl, |printer| {
            // These run a prologue, or prefetch their weights, before the PDL wait.
            if pdl && !matches!(strategy, Strategy::WarpSpecialized(_) | Strategy::BlocksGemv { .. }) {
                printer.line("pdl_begin();");
            }
            if kernel.in_place_loads().next().is_some() {
                printer.line("if (*failed) return;");
            }
            print_body(printer, *strategy);
        });
        printer.finish()
    }
}

fn print_body(printer: &mut Printer<'_>, strategy: Strategy) {
    match (strategy, &printer.kernel.kind) {
        (Strategy::Elementwise(elementwise), _) => elementwise::print(printer, elementwise),
        (Strategy::Transpose(square), _) => transpose::print(printer, square),
        (Strategy::Depthwise(strip), _) => gemm::depthwise::print(printer, strip),
        (Strategy::BlocksGemv { width, pdl }, KernelKind::Contract(contract)) => {
            gemm::blocks::print(printer, contract, width, pdl)
        }
        (Strategy::Scatter(scatter), &KernelKind::Scatter(combiner)) => {
            scatter::print(printer, scatter, combiner)
        }
        (Strategy::Reduction(group), KernelKind::CumSum) => cumulative_sum::print(printer, group),
        (Strategy::Reduction(group), &KernelKind::TopK { count, largest }) => {
            top_k::print(printer, group, count, largest)
        }
        (Strategy::ChunkedTopK, &KernelKind::TopK { count, largest }) => {
            top_k::print_chunked(printer, count, largest)
        }
        (Strategy::Reduction(group), _) => reduce::print(printer, group),
        (Strategy::Multistage(tile), KernelKind::Contract(contract)) => {
            gemm::multistage::print(printer, contract, tile)
        }
        (Strategy::Multistage(tile), KernelKind::Attention(attention)) => {
            attention::multistage::print(printer, attention, tile)
        }
        (Strategy::WarpSpecialized(block), KernelKind::Contract(contract)) => {
            gemm::warp_specialized::print(printer, contract, block)
        }
        (Strategy::WarpSpecialized(block), KernelKind::Attention(attention)) => {
            attention::warp_specialized::print(printer, attention, block)
        }
        (strategy, _) => unreachable!("{strategy:?} is for another kind of kernel"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::ir::{Access, Atom, Axis, Buffer, Index, Inst, Op, Param, Role, Size, Store, Type, Value};

    /// A copy of as many `f32` as its parameter says.
    fn copy(multiple_of: i64, alignment: usize) -> Candidates {
        let index = Index { offset: Size::Fixed(0), terms: vec![(Atom::Axis(0), Size::Fixed(1))] };
        let access = |buffer| Access { buffer, index: index.clone() };
        let buffer =
            |written| Buffer { dtype: DType::F32, written, alignment, packable: false, packed: false };
        let kernel = Kernel {
            axes: vec![Axis { extent: Size::Param(0), role: Role::Outer }],
            buffers: vec![buffer(false), buffer(true)],
            params: vec![Param { multiple_of }],
            body: vec![Inst { op: Op::Load { source: access(0), guard: None }, ty: Type::Data(DType::F32) }],
            stores: vec![Store { target: access(1), value: Value(0), per_row: false }],
            kind: KernelKind::Pointwise,
        };
        Candidates::new(&kernel, Hardware::flagship(80))
    }

    #[test]
    fn vectors_are_as_wide_as_addresses_allow() {
        for (multiple_of, alignment, width) in [(64, 16, 4), (1, 16, 4), (64, 8, 2), (64, 4, 1)] {
            let candidates = copy(multiple_of, alignment);
            let source = candidates.source(candidates.choose(&[1024]), "copy", &["copy"]);
            assert!(source.contains(&format!("Fetched<f32, {width}>")), "{source}");
        }
    }

    #[test]
    fn indices_widen_before_they_overflow() {
        let needs_index64 = |elements| copy(1, 16).choose(&[elements]).index64;
        assert_eq!(
            [0, 2_000_000_000, i32::MAX.into(), 1 << 40].map(needs_index64),
            [false, false, true, true]
        );
    }

    #[test]
    fn names_from_a_model_stay_in_their_comment() {
        let candidates = copy(1, 16);
        let source = |ops: &[&str]| candidates.source(candidates.choose(&[1]), "copy", ops);
        let (plain, odd) = (source(&["copy"]), source(&["a\nint b;\r", "\0\u{2028}", "c??/", "d\\"]));
        assert_eq!(
            odd.split_once('\n'),
            Some(("// Fuses: a_int b__, __, c__/, d_.", plain.split_once('\n').unwrap().1))
        );
    }
}
