//! Each tile, on simulated GPUs with so few SMs that small problems get the large tiles.

use std::collections::BTreeSet;

use fusegraph::{Attention, Conv, DType, KernelInfo, Node, Options, Precision};

use crate::environment::{ROLE, child, passes};
use crate::{Case, data};

fn with_four_sms(architecture: &str, test: impl FnOnce()) {
    if std::env::var_os(ROLE).is_some() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    passes(child(architecture, &["--exact", &name]).env("GPUSIM_SMS", "4").env(ROLE, ""));
}

/// The instruction, the rows and columns, and the warps of a kernel's tile, and whether it splits K.
fn tile_of(kernel: &KernelInfo) -> Option<String> {
    let source = kernel.source.as_ref()?;
    let arguments = source.split_once("Tile<MmaKind::")?.1.split_once('>')?.0;
    let [mma, _, rows, columns, down, across] = arguments.split(", ").collect::<Vec<_>>()[..] else {
        panic!("{arguments}")
    };
    assert_eq!(kernel.spill_bytes, Some(0), "{source}");
    if source.contains("__launch_bounds__(384") {
        assert_eq!(kernel.registers, Some((2 * 232 + 40) / 3), "`setmaxnreg` would hang in {source}");
    }
    let split = if source.contains("partials") { " split" } else { "" };
    Some(format!("{mma} {rows}x{columns} on {down}x{across}{split}"))
}

/// Checks the outputs exactly, and returns the tiles that computed them.
#[track_caller]
fn tiles_of(case: &Case, architecture: &str, precision: Precision) -> BTreeSet<String> {
    let pair = case.check_with(Options::new().precision(precision).targets([architecture]), 0.0);
    pair.program.explain().kernels.iter().filter_map(tile_of).collect()
}

fn operand<'c>(case: &'c Case, dtype: DType, shape: &[usize]) -> Node<'c> {
    case.given(data(shape).cast(dtype).unwrap()).cast(DType::F32)
}

/// Matmuls by constant weights, each with a bias.
fn matmuls(dtype: DType, shapes: &[[usize; 3]]) -> Case {
    let case = Case::default();
    for &[m, n, k] in shapes {
        case.output(operand(&case, dtype, &[m, k]).matmul(data(&[k, n])) + data(&[n]));
    }
    case
}

#[track_caller]
fn assert_tiles(tiles: BTreeSet<String>, wanted: &[&str]) {
    assert_eq!(tiles, wanted.iter().map(|&tile| tile.to_owned()).collect());
}

const HOPPER_SHAPES: [[usize; 3]; 9] = [
    [248, 504, 520],
    [248, 376, 520],
    [248, 248, 520],
    [2040, 120, 72],
    [4040, 56, 264],
    [56, 504, 520],
    [104, 104, 72],
    [120, 120, 8200],
    [40, 56, 4104],
];
const HOPPER_TILES: [&str; 9] = [
    "Wgmma 128x256 on 8x1",
    "Wgmma 128x192 on 8x1",
    "Wgmma 128x128 on 8x1",
    "Wgmma 128x128 on 4x1",
    "Wgmma 256x64 on 4x1",
    "Wgmma 64x128 on 4x1",
    "Wgmma 64x64 on 4x1",
    "Wgmma 128x128 on 8x1 split",
    "Wgmma 64x64 on 4x1 split",
];

#[test]
fn every_tma_tile_is_exact() {
    with_four_sms("sm_90", || {
        assert_tiles(tiles_of(&matmuls(DType::F16, &HOPPER_SHAPES), "sm_90", Precision::F16), &HOPPER_TILES);
    });
}

#[test]
fn every_tma_tile_takes_transposed_operands() {
    with_four_sms("sm_90", || {
        let case = Case::default();
        for [m, n, k] in HOPPER_SHAPES {
            let [lhs, rhs] = [m, n].map(|mn| operand(&case, DType::BF16, &[k, mn]));
            case.output(lhs.transpose(0, 1).matmul(rhs));
        }
        assert_tiles(tiles_of(&case, "sm_90", Precision::BF16), &HOPPER_TILES);
    });
}

#[test]
fn the_tall_tile_takes_windows_across_images() {
    with_four_sms("sm_90", || {
        let case = Case::default();
        let images = operand(&case, DType::F16, &[7, 25, 23, 64]).permute([0, 3, 1, 2]);
        case.output(images.conv(data(&[56, 64, 2, 2]), Conv::new().pad_ends(1, 0)));
        assert_tiles(tiles_of(&case, "sm_90", Precision::F16), &["Wgmma 256x64 on 4x1"]);
    });
}

#[test]
fn every_tf32_wgmma_tile_is_exact() {
    with_four_sms("sm_90", || {
        let case = matmuls(DType::F32, &[[248, 504, 260], [248, 248, 260], [104, 104, 72], [40, 56, 4100]]);
        let [lhs, rhs] = [[67, 250], [67, 251]].map(|shape| case.input(&shape));
        case.output(lhs.transpose(0, 1).matmul(rhs));
        assert_tiles(
            tiles_of(&case, "sm_90", Precision::TF32),
            &[
                "Wgmma 128x256 on 8x1",
                "Wgmma 128x128 on 8x1",
                "Wgmma 64x64 on 4x1",
                "Wgmma 64x64 on 4x1 split",
            ],
        );
    });
}

/// These GPUs have too little shared memory to stage the largest tile whole.
fn check_mma_tiles(architecture: &str, wanted: &[&str]) {
    let shapes = [[248, 248, 264], [1000, 56, 264], [104, 104, 264], [56, 56, 72], [56, 56, 8200]];
    let case = matmuls(DType::F16, &shapes);
    let [lhs, rhs] = [248, 504].map(|mn| operand(&case, DType::F16, &[264, mn]));
    case.output(lhs.transpose(0, 1).matmul(rhs).transpose(0, 1));
    assert_tiles(tiles_of(&case, architecture, Precision::F16), wanted);
}

#[test]
fn every_mma_tile_is_exact_on_ada() {
    with_four_sms("sm_89", || {
        check_mma_tiles(
            "sm_89",
            &[
                "Mma 128x128 on 2x4",
                "Mma 128x64 on 2x2",
                "Mma 64x64 on 2x2",
                "Mma 32x32 on 2x2",
                "Mma 64x64 on 2x2 split",
            ],
        )
    });
}

#[test]
fn every_mma_tile_is_exact_on_turing() {
    with_four_sms("sm_75", || {
        check_mma_tiles(
            "sm_75",
            &["Mma 128x64 on 2x2", "Mma 64x64 on 2x2", "Mma 32x32 on 2x2", "Mma 64x64 on 2x2 split"],
        )
    });
}

#[test]
fn attention_warpgroups_take_turns_through_many_tiles() {
    with_four_sms("sm_90", || {
        let case = Case::default();
        for (features, keys) in [(64, 520), (128, 300), (256, 130), (32, 100)] {
            let [query, key] =
                [300, keys].map(|length| operand(&case, DType::F16, &[1, 3, length, features]));
            case.output(query.attention(key, key, Attention::new()));
        }
        let pair = case.check_with(Options::new().precision(Precision::F16).targets(["sm_90"]), 1e-3);
        let tiles = pair.program.explain().kernels.iter().filter_map(tile_of).collect();
        assert_tiles(tiles, &["Wgmma 128x32 on 8x1", "Wgmma 128x64 on 8x1", "Wgmma 128x128 on 8x1"]);
    });
}
