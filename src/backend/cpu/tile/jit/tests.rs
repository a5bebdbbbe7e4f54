//! Compiled chains against the interpreter.

use super::Code;
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::tile::chain::{Chain, Operation};
use crate::backend::cpu::tile::{Slot, View};

const PITCH: usize = 160;
const ROWS: usize = 13;

/// No NaN has a payload, as the compiler may swap the interpreter's operands.
const NUMBERS: [f32; 14] = [
    0.0,
    -0.0,
    0.5,
    -1.5,
    2.5,
    127.5,
    -128.5,
    255.0,
    3e9,
    1e-40,
    7e4,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];

/// All the words of a result after `load`, `operation` and `store`, those around the tile included.
fn result(
    simd: Simd,
    [load, operation, store]: [Operation; 3],
    is_uniform: bool,
    width: usize,
    compiles: bool,
) -> Option<Vec<u32>> {
    let mut random = fastrand::Rng::with_seed(width as u64);
    let mut plane = || Vec::from_iter((0..ROWS * PITCH).map(|_| random.choice(NUMBERS).unwrap()));
    let (x, mut y, out) = (plane(), plane(), plane());
    if matches!(operation, Operation::ToUnsigned | Operation::ToSigned) {
        y.fill(127.0);
    }
    if operation == Operation::DivByConstant {
        y.chunks_mut(2).for_each(|pair| pair.copy_from_slice(&[6.0, 6.0_f32.recip()]));
    }
    let size = |operation| match operation {
        Operation::LoadF16 | Operation::LoadBF16 | Operation::StoreF16 => 2,
        _ if operation.widens() || operation.narrows() => 1,
        _ => 4,
    };
    let mut planes = [x, y, out];
    let lanes = [size(load), if is_uniform { 0 } else { 4 }, size(store)];
    let views = [0, 1, 2].map(|it| View {
        lane: lanes[it],
        row: 4 * PITCH as isize,
        start: planes[it].as_mut_ptr().cast(),
    });
    let links = [(load, Slot(0)), (operation, Slot(1)), (store, Slot(2))];
    let code =
        Code::of(links.iter().map(|&(operation, slot)| (operation, lanes[slot.0] == 0)).collect(), simd);
    let code = if compiles { Some(code?) } else { None };
    // SAFETY: the planes cover the tile.
    unsafe {
        simd.compiled::<Chain>()(&Chain { links: &links, code, views: views.as_ptr(), rows: ROWS, width })
    };
    Some(planes[2].iter().map(|word| word.to_bits()).collect())
}

#[test]
fn machine_code_gives_the_bits_of_the_interpreter() {
    use Operation::*;
    let transfer = |operation: Operation| match operation {
        _ if operation.widens() => [operation, Prefetch, Store],
        _ if operation.narrows() => [Load, Prefetch, operation],
        _ => [Load, operation, Store],
    };
    for (name, simd) in Simd::available().into_iter().filter(|(_, simd)| simd.is_x86()) {
        for &operation in Operation::ALL {
            let is_interpreted = matches!(operation, Exp | Sigmoid | Tanh | Erf | Sign)
                || (operation, name) == (DivByUniform, "avx512");
            for (is_uniform, width) in [5, 16, 47, 70, 155]
                .into_iter()
                .flat_map(|it| [(true, it), (matches!(operation, DivByUniform | DivByConstant), it)])
            {
                let [compiled, interpreted] =
                    [true, false].map(|it| result(simd, transfer(operation), is_uniform, width, it));
                assert!(
                    compiled == interpreted.filter(|_| !is_interpreted),
                    "{operation:?} of {width} lanes with {name}"
                );
            }
        }
    }
}
