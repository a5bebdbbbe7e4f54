//! What the cost model chooses for well-known shapes.

use std::collections::BTreeSet;

use crate::cuda::config::Strategy;
use crate::cuda::{Candidates, Config, Hardware};
use crate::ir::{
    Access, Atom, Axis, Buffer, Contract, Index, Inst, Kernel, KernelKind, Op, Param, Role, Size, Store,
    Type, Value, Window,
};
use crate::{DType, Precision};

/// A row-major access along `axes`, of which only the first may be named.
fn access(buffer: usize, axes: &[(usize, i64)]) -> Access {
    let stride = |place: usize| Size::Fixed(axes[place + 1..].iter().map(|axis| axis.1).product());
    let mut terms: Vec<_> = (0..axes.len()).map(|place| (Atom::Axis(axes[place].0), stride(place))).collect();
    terms.sort_by_key(|&(atom, _)| atom);
    Access { buffer, index: Index { offset: Size::Fixed(0), terms } }
}

fn gemm(axes: &[(Role, i64)], contract: Contract, target: Access) -> Kernel {
    let dtype = contract.precision.storage();
    Kernel {
        axes: axes.iter().map(|&(role, extent)| Axis { extent: Size::Fixed(extent), role }).collect(),
        buffers: (0..3)
            .map(|it| Buffer { dtype, written: it == 2, alignment: 16, packable: it == 1, packed: false })
            .collect(),
        params: Vec::new(),
        body: vec![Inst { op: Op::Accumulator, ty: Type::Data(DType::F32) }],
        stores: vec![Store { target, value: Value(0), per_row: false }],
        kind: KernelKind::Contract(contract),
    }
}

fn matmul_in(precision: Precision, [m, n, k]: [i64; 3]) -> Kernel {
    let (lhs, rhs) = (access(0, &[(0, m), (2, k)]), access(1, &[(1, n), (2, k)]));
    let contract = Contract::matmul(lhs, rhs, precision);
    gemm(&[(Role::Row, m), (Role::Column, n), (Role::Depth, k)], contract, access(2, &[(0, m), (1, n)]))
}

fn matmul(shape: [i64; 3]) -> Kernel {
    matmul_in(Precision::F16, shape)
}

/// A padded 3 x 3 conv of square channels-last images, with as many filters as channels.
fn conv(images: i64, side: i64, channels: i64) -> Kernel {
    use Role::{Column, Depth, Row, Tap};
    let window = |axis: usize, step: i64| {
        let [padding, size, step] = [1, side, step].map(Size::Fixed);
        Window { row: 1 + axis, tap: 4 + axis, stride: 1, dilation: 1, padding, size, step }
    };
    let mut lhs = access(0, &[(0, images), (6, channels)]);
    lhs.index.terms[0].1 = Size::Fixed(side * side * channels);
    let rhs = access(1, &[(3, channels), (4, 3), (5, 3), (6, channels)]);
    let windows = vec![window(0, side * channels), window(1, channels)];
    let axes =
        [(Row, images), (Row, side), (Row, side), (Column, channels), (Tap, 3), (Tap, 3), (Depth, channels)];
    let target = access(2, &[(0, images), (1, side), (2, side), (3, channels)]);
    gemm(&axes, Contract { windows, ..Contract::matmul(lhs, rhs, Precision::F16) }, target)
}

fn describe(config: &Config) -> String {
    let (tile, consumers) = match config.strategy {
        Strategy::Multistage(tile) => (tile, 1),
        Strategy::WarpSpecialized(block) => (block.tile, block.consumers),
        _ => return "gemv".into(),
    };
    let split = if tile.splits > 1 { format!(" split {}", tile.splits) } else { String::new() };
    format!("{}x{}{}{split}", tile.rows, tile.columns, if consumers > 1 { " ping-pong" } else { "" })
}

fn default(kernel: &Kernel, hardware: Hardware) -> Config {
    Candidates::new(kernel, hardware).configs.remove(0)
}

#[test]
fn an_h100_gets_the_tile_that_fills_its_waves_with_the_fewest_bytes() {
    let cases = [
        (matmul([4096, 4096, 4096]), "128x256"),
        (matmul([8192, 8192, 8192]), "128x256"),
        // One wave of square tiles.
        (matmul([512, 4096, 4096]), "128x128"),
        (matmul([4096, 768, 3072]), "128x192"),
        // A short main loop does not dwarf the epilogue.
        (matmul([802_816, 256, 64]), "128x128 ping-pong"),
        (matmul([64, 16_384, 16_384]), "64x128"),
        (matmul([128, 384, 384]), "64x64"),
        (matmul([512, 512, 50_176]), "128x128 split 8"),
        (matmul([1, 16_384, 16_384]), "gemv"),
        // Three full waves of the widest tile.
        (conv(256, 14, 256), "128x256"),
        (conv(256, 56, 64), "256x64 ping-pong"),
        (conv(1, 7, 512), "64x64 split 16"),
    ];
    let chosen = cases.each_ref().map(|(kernel, _)| describe(&default(kernel, Hardware::flagship(90))));
    assert_eq!(chosen, cases.map(|(_, wanted)| wanted));
}

#[test]
fn the_number_of_sms_decides_the_tile() {
    let tile = |sm_count| {
        describe(&default(&matmul([512, 4096, 4096]), Hardware { sm_count, ..Hardware::flagship(90) }))
    };
    assert_eq!([132, 114, 64].map(tile), ["128x128", "128x192", "128x256"]);
}

#[test]
fn two_blocks_of_the_largest_tile_fit_in_the_shared_memory_of_each_gpu() {
    for architecture in [80, 86, 89, 100, 120] {
        let hardware = Hardware::flagship(architecture);
        let legal = Candidates::new(&matmul([4096, 4096, 4096]), hardware).legal(&[]);
        let config = legal.iter().find(|config| describe(config) == "128x128").unwrap();
        assert!(hardware.blocks_that_fit(config.geometry.shared_bytes.into()) >= 2, "sm_{architecture}");
    }
}

#[test]
fn every_legal_tile_runs_on_every_gpu_of_its_target() {
    for architecture in [75, 80, 89, 90, 100] {
        let hardware = Hardware::flagship(architecture);
        for precision in [Precision::F32, Precision::TF32, Precision::F16] {
            for config in Candidates::new(&matmul_in(precision, [256, 512, 8192]), hardware).legal(&[]) {
                assert!(config.geometry.shared_bytes <= hardware.target.shared_bytes(), "{config:?}");
            }
        }
    }
}

fn with_named_rows(mut kernel: Kernel) -> Kernel {
    kernel.axes[0].extent = Size::Param(0);
    kernel.params = vec![Param { multiple_of: 1 }];
    kernel
}

#[test]
fn a_few_variants_stay_near_the_best_tile_at_every_named_size() {
    for (architecture, [n, k]) in
        [80, 89, 90].into_iter().flat_map(|it| [[768, 768], [4096, 4096], [384, 1536]].map(|nk| (it, nk)))
    {
        let hardware = Hardware::flagship(architecture);
        let candidates = Candidates::new(&with_named_rows(matmul([1, n, k])), hardware);
        let mut used = BTreeSet::new();
        for m in (4..38).map(|power| 1.37_f64.powi(power) as i64) {
            let variant = candidates.choose(&[m]);
            let cycles = |config: &Config| config.cycles.as_ref().unwrap().get(&[m]) as f64;
            let best = default(&matmul([m, n, k]), hardware);
            let slowdown = cycles(&candidates.configs[variant.config]) / cycles(&best);
            assert!(slowdown < 1.35, "{slowdown} at {m} x {n} x {k} on sm_{architecture}");
            used.insert(variant);
        }
        assert!((2..=4).contains(&used.len()), "{used:?}");
    }
}

#[test]
fn a_narrow_range_of_sizes_needs_one_tile() {
    let candidates = Candidates::new(&with_named_rows(matmul([1, 384, 384])), Hardware::flagship(80));
    let tiles = |candidates: &Candidates| candidates.configs.iter().filter(|it| it.is_tiled()).count();
    assert!(tiles(&candidates) > 1);
    assert_eq!(tiles(&candidates.within(vec![1..=64])), 1);
}

#[test]
fn a_tuned_tile_serves_only_the_sizes_near_those_it_was_timed_at() {
    let candidates = Candidates::new(&with_named_rows(matmul([1, 384, 384])), Hardware::flagship(80));
    let winner = candidates.legal(&[64]).into_iter().find(|it| describe(it) == "128x128").unwrap();
    let tuned = candidates.preferring(&winner, &[64]).within(vec![1..=512]);
    let is_used = |m| tuned.configs[tuned.choose(&[m]).config].strategy == winner.strategy;
    assert_eq!([31, 32, 128, 129].map(is_used), [false, true, true, false]);
}

#[test]
fn the_map_of_a_single_image_has_a_stride_that_spans_it() {
    let mut kernel = conv(1, 14, 64);
    let KernelKind::Contract(contract) = &mut kernel.kind else { unreachable!() };
    // The fuser leaves out an axis of 1.
    kernel.axes.remove(0);
    contract
        .windows
        .iter_mut()
        .for_each(|window| (window.row, window.tap) = (window.row - 1, window.tap - 1));
    for access in [&mut contract.lhs, &mut contract.rhs, &mut kernel.stores[0].target] {
        let lower = |&(atom, stride): &(Atom, Size)| match atom {
            Atom::Axis(axis) => Some((Atom::Axis(axis.checked_sub(1)?), stride)),
            Atom::Value(_) => None,
        };
        access.index.terms = access.index.terms.iter().filter_map(lower).collect();
    }
    let axes = default(&kernel, Hardware::flagship(90)).geometry.maps.remove(0).axes;
    assert_eq!(axes, [[64, 1], [14, 64], [14, 14 * 64], [1, 14 * 14 * 64]].map(|it| it.map(Size::Fixed)));
}

#[test]
fn im2col_offsets_stop_one_short_of_their_field() {
    let uses_tma = |dilation| {
        let mut kernel = conv(2, 300, 64);
        let KernelKind::Contract(contract) = &mut kernel.kind else { unreachable!() };
        kernel.axes[5].extent = Size::Fixed(2);
        (contract.windows[1].dilation, contract.windows[1].padding) = (dilation, Size::Fixed(127));
        !default(&kernel, Hardware::flagship(90)).geometry.maps.is_empty()
    };
    assert_eq!([254, 255].map(uses_tma), [true, false]);
}
