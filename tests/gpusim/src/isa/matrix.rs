//! The warp-wide matrix instructions: `ldmatrix`, `stmatrix` and `mma`.
//!
//! A fragment register holds an 8-row tile: lane `4 * row + column` has that row's `column`th word.

use super::decoder::Decoder;
use super::effect;
use super::number::{Format, Rounding};
use crate::fault::{Result, ensure};
use crate::machine::Operation;
use crate::machine::warp::{ALL_LANES, Mask, Register, Warp, each_lane};
use crate::ptx::{Class, Type};

pub fn require_whole_warp(mask: Mask) -> Result {
    ensure!(
        mask == ALL_LANES,
        IllegalInstruction,
        "only lanes {mask:#010x} run an instruction of the whole warp"
    );
    Ok(())
}

/// Transposes an 8 by 8 tile of 16-bit elements.
#[inline(always)]
pub fn transpose(tile: [u32; 32]) -> [u32; 32] {
    each_lane(|lane| {
        let (row, column) = (lane / 4, lane % 4 * 2);
        let element = |column: usize| tile[4 * column + row / 2] >> (row % 2 * 16) & 0xffff;
        element(column) | element(column + 1) << 16
    })
}

pub fn transfer(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["sync", "aligned", "m8n8", "b16"])?;
    decoder.converge();
    let stores = decoder.opcode == "stmatrix";
    decoder.require_target(if stores { 90 } else { 75 })?;
    let (transposes, space) = (decoder.flag("trans"), decoder.take_space());
    let Some(count) = decoder.choice(&["x1", "x2", "x4"]) else { return decoder.unknown() };
    let tiles = decoder.registers(usize::from(stores), usize::from(count.as_bytes()[1] - b'0'))?;
    let address = decoder.address(usize::from(!stores), space, 16)?;
    effect(move |warp, block, mask| {
        require_whole_warp(mask)?;
        // Each of the first lanes gives the address of one row.
        let request = address.request(warp, ALL_LANES >> (32 - 8 * tiles.len()), 16);
        let arrange = |tile| if transposes { transpose(tile) } else { tile };
        let mut data = [[0; 16]; 32];
        if stores {
            for (rows, &tile) in data.chunks_mut(8).zip(&tiles) {
                let words = arrange(*warp.row(tile));
                rows.as_flattened_mut()
                    .copy_from_slice(each_lane(|lane| words[lane].to_le_bytes()).as_flattened());
            }
            return block.store(warp, &request, &mut data);
        }
        block.load(warp, &request, &mut data)?;
        for (rows, &tile) in data.chunks(8).zip(&tiles) {
            let words = rows.as_flattened().as_chunks().0;
            warp.set(tile, mask, arrange(each_lane(|lane| u32::from_le_bytes(words[lane]))));
        }
        Ok(())
    })
}

/// A tile as numbers: the lower and the upper element of each lane's word.
pub type Operands = [[f32; 32]; 2];

/// The elements in a register: two of 16 bits, or one of 32 and a zero.
#[inline(always)]
pub fn unpack(format: Format, words: &[u32; 32]) -> Operands {
    let halves =
        |format: Format| [0, 16].map(|shift| each_lane(|lane| format.to_single(words[lane] >> shift)));
    match format {
        Format::Half => halves(Format::Half),
        Format::Brain => halves(Format::Brain),
        _ => [each_lane(|lane| Format::Tensor.to_single(words[lane])), [0.0; 32]],
    }
}

/// Adds the product of an A tile and a B tile to the even and the odd columns of an 8 by 8 result.
#[inline(always)]
pub fn accumulate(sums: &mut [[f32; 32]], a: &[f32; 32], b: &[f32; 32]) {
    for depth in 0..4 {
        let left = each_lane(|lane| a[lane / 4 * 4 + depth]);
        for (parity, sums) in sums[..2].iter_mut().enumerate() {
            let right = each_lane(|lane| b[(lane % 4 * 2 + parity) * 4 + depth]);
            *sums = each_lane(|lane| left[lane].mul_add(right[lane], sums[lane]));
        }
    }
}

/// Reads accumulators: four registers of `f32`, or two of paired halves.
fn read_sums(warp: &Warp, registers: &[Register]) -> [[f32; 32]; 4] {
    match *registers {
        [top, bottom] => {
            let ([a, b], [c, d]) =
                (unpack(Format::Half, warp.row(top)), unpack(Format::Half, warp.row(bottom)));
            [a, b, c, d]
        }
        _ => std::array::from_fn(|index| warp.get(registers[index])),
    }
}

fn write_sums(warp: &mut Warp, registers: &[Register], sums: &[[f32; 32]; 4]) {
    let half = |sum: f32| {
        Format::Half.encode(Format::Half.round(f64::from(sum).into(), Rounding::NearestEven)) as u32
    };
    for (index, &register) in registers.iter().enumerate() {
        if registers.len() == 4 {
            warp.set(register, ALL_LANES, sums[index]);
        } else {
            let pairs = each_lane(|lane| half(sums[2 * index][lane]) | half(sums[2 * index + 1][lane]) << 16);
            warp.set(register, ALL_LANES, pairs);
        }
    }
}

pub fn multiply(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["sync", "aligned"])?;
    decoder.converge();
    let shape = decoder.choice(&["m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"]);
    let layouts = [decoder.choice(&["row", "col"]), decoder.choice(&["row", "col"])];
    let [result, left, right, addend] =
        [decoder.take_type()?, decoder.take_type()?, decoder.take_type()?, decoder.take_type()?];
    if shape == Some("m16n8k32") && layouts == [Some("row"), Some("col")] {
        return multiply_bytes(decoder, [result, left, right, addend]);
    }
    let format = Format::of(left);
    // How many tiles deep the operands are, and the first target that has the form.
    let (depth, target) = match (shape, format) {
        _ if layouts != [Some("row"), Some("col")] || left != right || !left.is_float() => {
            return decoder.unknown();
        }
        (Some("m16n8k8"), Format::Half) => (1, 75),
        (Some("m16n8k8"), Format::Brain) | (Some("m16n8k4"), Format::Tensor) => (1, 80),
        (Some("m16n8k16"), Format::Half | Format::Brain) | (Some("m16n8k8"), Format::Tensor) => (2, 80),
        _ => return decoder.unknown(),
    };
    decoder.require_target(target)?;
    let count = |element: Type| element.bytes();
    let (results, addends) = (decoder.registers(0, count(result))?, decoder.registers(3, count(addend))?);
    let (a, b) = (decoder.registers(1, 2 * depth)?, decoder.registers(2, depth)?);
    let parts = 4 / left.bytes();
    effect(move |warp, block, mask| {
        require_whole_warp(mask)?;
        block.counters.tensor_instructions += 1;
        let mut sums = read_sums(warp, &addends);
        for (a, &b) in a.chunks(2).zip(&b) {
            let b = unpack(format, warp.row(b));
            for (sums, &a) in sums.chunks_mut(2).zip(a) {
                let a = unpack(format, warp.row(a));
                (0..parts).for_each(|part| accumulate(sums, &a[part], &b[part]));
            }
        }
        write_sums(warp, &results, &sums);
        Ok(())
    })
}

/// `mma.m16n8k32` on bytes of either sign. A word holds four neighbours along K, and the sums wrap or saturate.
fn multiply_bytes(decoder: &mut Decoder, [result, left, right, addend]: [Type; 4]) -> Result<Operation> {
    let is_byte = |operand: Type| operand.bits == 8 && operand.class != Class::Bits;
    if [result, addend].map(Some) != [Type::parse("s32"); 2] || !is_byte(left) || !is_byte(right) {
        return decoder.unknown();
    }
    decoder.require_target(80)?;
    let add = if decoder.flag("satfinite") { i32::saturating_add } else { i32::wrapping_add };
    let (results, addends) = (decoder.registers(0, 4)?, decoder.registers(3, 4)?);
    let (a, b) = (decoder.registers(1, 4)?, decoder.registers(2, 2)?);
    let bytes = |word: u32, operand: Type| {
        word.to_le_bytes()
            .map(|it| if operand.class == Class::Signed { i32::from(it as i8) } else { it.into() })
    };
    effect(move |warp, block, mask| {
        require_whole_warp(mask)?;
        block.counters.tensor_instructions += 1;
        // Register `index` has the upper or the lower rows, and the even or the odd columns.
        let sums: [[u32; 32]; 4] = std::array::from_fn(|index| {
            each_lane(|lane| {
                let products = (0..8).map(|word| {
                    let row = bytes(warp.row(a[word / 4 * 2 + index / 2])[lane / 4 * 4 + word % 4], left);
                    let column =
                        bytes(warp.row(b[word / 4])[(lane % 4 * 2 + index % 2) * 4 + word % 4], right);
                    (0..4).map(|byte| row[byte] * column[byte]).sum::<i32>()
                });
                add(warp.row(addends[index])[lane] as i32, products.sum()) as u32
            })
        });
        results.iter().zip(sums).for_each(|(&register, sums)| warp.set(register, ALL_LANES, sums));
        Ok(())
    })
}
