//! `wgmma`: matrix products that four warps start together and wait for later.
//!
//! Each warp computes its own 16 rows. Operands in shared memory are cut into the same 8-row tiles
//! that `mma` keeps in registers.

use std::collections::HashSet;
use std::sync::Arc;

use super::decoder::Decoder;
use super::matrix::{Operands, accumulate, require_whole_warp, transpose, unpack};
use super::number::Format;
use super::{effect, pure, steering};
use crate::fault::{Result, ensure};
use crate::machine::Operation;
use crate::machine::asynchronous::Product;
use crate::machine::tensor_map::swizzle;
use crate::machine::warp::{ALL_LANES, Register, Warp, each_lane};
use crate::ptx::body::{Body, Operand};
use crate::ptx::{Class, Type};

/// The shared-memory addresses of the eight 16-byte rows of each tile of an operand that is
/// `groups` times 8 wide and two tiles deep.
fn tile_rows(descriptor: u64, groups: usize, is_transposed: bool) -> Result<Vec<usize>> {
    let field = |shift: u32| (descriptor >> shift & 0x3fff) as usize * 16;
    let (start, leading, stride) = (field(0), field(16), field(32));
    ensure!(descriptor >> 49 & 7 == 0, NotSupported, "a descriptor's base offset is not simulated");
    let width = [16, 128, 64, 32][(descriptor >> 62) as usize];
    let tile = |group: usize, depth: usize| match (width, is_transposed) {
        (16, _) => group * stride + depth * leading,
        (_, false) => group * stride + depth * 16,
        (_, true) => group * 16 / width * leading + group * 16 % width + depth * stride,
    };
    Ok((0..16 * groups)
        .map(|row| swizzle(start + tile(row / 16, row / 8 % 2) + row % 8 * width, width))
        .collect())
}

/// What is fixed about a `wgmma.mma_async`.
struct Form {
    format: Format,
    sums: Vec<Register>,
    /// A's fragments, unless it is in shared memory.
    fragments: Vec<Register>,
    are_transposed: [bool; 2],
    sign: f32,
}

impl Form {
    fn tile(&self, shared: &[u8], rows: &[usize], is_transposed: bool) -> Operands {
        let mut bytes = [[0; 16]; 8];
        for (bytes, &row) in bytes.iter_mut().zip(rows) {
            bytes.copy_from_slice(&shared[row..][..16]);
        }
        let words = each_lane(|lane| u32::from_le_bytes(bytes.as_flattened().as_chunks().0[lane]));
        unpack(self.format, &if is_transposed { transpose(words) } else { words })
    }

    /// `rows` lists B's tiles, and then A's if they are in shared memory.
    fn compute(&self, warp: &mut Warp, shared: &[u8], rows: &[usize], fragments: &[[u32; 32]], adds: bool) {
        let (b_rows, a_rows) = rows.split_at(4 * self.sums.len());
        let a = [0, 1].map(|group| {
            [0, 1].map(|depth| {
                let tile = match fragments.get(2 * depth + group) {
                    Some(fragment) => unpack(self.format, fragment),
                    None => self.tile(shared, &a_rows[16 * group + 8 * depth..], self.are_transposed[0]),
                };
                tile.map(|part| each_lane(|lane| part[lane] * self.sign))
            })
        });
        for (registers, rows) in self.sums.chunks(4).zip(b_rows.chunks(16)) {
            let mut sums: [_; 4] =
                std::array::from_fn(|index| if adds { warp.get(registers[index]) } else { [0.0; 32] });
            for depth in 0..2 {
                let b = self.tile(shared, &rows[8 * depth..], self.are_transposed[1]);
                for (sums, a) in sums.chunks_mut(2).zip(&a) {
                    (0..2).for_each(|part| accumulate(sums, &a[depth][part], &b[part]));
                }
            }
            registers.iter().zip(sums).for_each(|(&register, sums)| warp.set(register, ALL_LANES, sums));
        }
    }
}

pub fn decode(decoder: &mut Decoder) -> Result<Operation> {
    ensure!(
        decoder.module.target == 90 && decoder.module.is_specific,
        InvalidPtx,
        "the instruction needs sm_90a"
    );
    decoder.require(&["sync", "aligned"])?;
    decoder.converge();
    match decoder.choice(&["fence", "commit_group", "wait_group", "mma_async"]) {
        Some("fence") => pure(|warp, _| warp.in_flight.unfenced = Some(Vec::new())),
        Some("commit_group") => pure(|warp, _| warp.in_flight.product_groups += 1),
        Some("wait_group") => {
            let spared = decoder.immediate(0)? as u32;
            effect(move |warp, block, _| block.wait_for_products(warp, spared))
        }
        Some(_) => multiply(decoder),
        None => decoder.unknown(),
    }
}

fn multiply(decoder: &mut Decoder) -> Result<Operation> {
    let shape = decoder.take(|word| word.strip_prefix("m64n")?.split_once('k'));
    let (result, left, right) = (decoder.take_type()?, decoder.take_type()?, decoder.take_type()?);
    let is_legal =
        result == Type { class: Class::Float, bits: 32, paired: false } && left == right && left.is_float();
    let columns: usize = match (shape, Format::of(left)) {
        (Some((columns, "16")), Format::Half | Format::Brain) | (Some((columns, "8")), Format::Tensor)
            if is_legal =>
        {
            columns.parse().unwrap_or(0)
        }
        _ => return decoder.unknown(),
    };
    ensure!(
        (8..=256).contains(&columns) && columns.is_multiple_of(8),
        InvalidPtx,
        "N is a multiple of 8 up to 256"
    );
    let is_in_registers = matches!(decoder.operand(1)?, Operand::List(_));
    let are_transposed = match (left.bits, is_in_registers) {
        (32, _) => [false; 2],
        (_, true) => [false, decoder.immediate(6)? == 1],
        (_, false) => [decoder.immediate(6)? == 1, decoder.immediate(7)? == 1],
    };
    let form = Arc::new(Form {
        format: Format::of(left),
        sums: decoder.registers(0, columns / 2)?,
        fragments: if is_in_registers { decoder.registers(1, 4)? } else { Vec::new() },
        are_transposed,
        sign: if decoder.immediate(4)? == decoder.immediate(5)? { 1.0 } else { -1.0 },
    });
    let a = if is_in_registers { None } else { Some(decoder.source(1)?.register) };
    let (b, adds) = (decoder.source(2)?.register, decoder.source(3)?.register);
    effect(move |warp, block, mask| {
        require_whole_warp(mask)?;
        let is_whole = (warp.index as u32 / 4 + 1) * 128 <= block.launch.geometry.threads();
        ensure!(is_whole, IllegalInstruction, "the warp is not one of a group of four");
        let is_stale =
            |register: &Register| form.sums.contains(register) || form.fragments.contains(register);
        let is_fenced = warp.in_flight.unfenced.as_ref().is_some_and(|written| !written.iter().any(is_stale));
        ensure!(
            is_fenced,
            LaunchFailed,
            "missing fence: no `wgmma.fence` follows the last write of its registers"
        );

        let mut rows = tile_rows(warp.first(b, mask), columns / 8, are_transposed[1])?;
        if let Some(a) = a {
            rows.extend(&tile_rows(warp.first(a, mask), 8, are_transposed[0])?[warp.index % 4 * 32..][..32]);
        }
        let (own, adds) = (form.clone(), warp.first(adds, mask));
        // Triton overwrites fragments before it waits, so `ptxas` must keep their values aside.
        let fragments: Vec<_> = form.fragments.iter().map(|&fragment| *warp.row(fragment)).collect();
        let product = Product {
            group: warp.in_flight.product_groups,
            rows,
            written: form.sums.clone(),
            compute: Some(Box::new(move |warp, shared, rows| {
                own.compute(warp, shared, rows, &fragments, adds)
            })),
        };
        block.start_product(warp, product)
    })
}

/// The registers that some product of the kernel accumulates in or takes A from.
pub fn product_registers(body: &Body) -> HashSet<usize> {
    let mut registers = HashSet::new();
    let products = body.statements.iter().filter(|statement| statement.name.starts_with("wgmma"));
    for list in
        products.flat_map(|product| &product.operands).filter(|operand| matches!(operand, Operand::List(_)))
    {
        list.visit_registers(&mut |register| _ = registers.insert(register));
    }
    registers
}

/// Makes another instruction that names such registers keep the rules for them.
pub fn watch(decoder: &Decoder, watched: &HashSet<usize>, operation: Operation) -> Result<Operation> {
    if watched.is_empty() || decoder.opcode == "wgmma" {
        return Ok(operation);
    }
    let (mut written, mut read) = (Vec::new(), Vec::new());
    for (place, operand) in decoder.statement.operands.iter().enumerate() {
        let list =
            if place == 0 && !matches!(operand, Operand::Address { .. }) { &mut written } else { &mut read };
        operand
            .visit_registers(&mut |register| list.extend(watched.get(&register).map(|&it| decoder.row(it))));
    }
    if written.is_empty() && read.is_empty() {
        return Ok(operation);
    }
    // The compiler puts moves where it likes, and `ptxas` allocates them away or fences them itself.
    let needs_fence = decoder.opcode != "mov";
    steering(move |warp, block, mask| {
        let is_busy =
            warp.in_flight.products.iter().any(|product| {
                written.iter().chain(&read).any(|register| product.written.contains(register))
            });
        ensure!(
            !is_busy,
            LaunchFailed,
            "missing wait: a `wgmma` that has not been waited for is using the register"
        );
        if let Some(unfenced) = warp.in_flight.unfenced.as_mut().filter(|_| needs_fence) {
            unfenced.extend(&written);
        }
        operation(warp, block, mask)
    })
}
