//! `mbarrier` and `cp.async.bulk`, which each thread runs on its own.

use std::sync::atomic::Ordering::Relaxed;

use super::decoder::Decoder;
use super::memory::Address;
use super::{effect, pure, steering};
use crate::fault::{Result, ensure};
use crate::machine::block::Block;
use crate::machine::memory::Request;
use crate::machine::tensor_map::{Chunk, TensorMap};
use crate::machine::warp::{Mask, Warp, lanes};
use crate::machine::{Flow, Operation};
use crate::ptx::Space;
use crate::ptx::body::Operand;

/// The addresses of the lanes in `mask`, checked for alignment.
fn aligned(address: &Address, warp: &Warp, mask: Mask, alignment: usize) -> Result<Request> {
    let request = address.request(warp, mask, alignment);
    request.check_alignment(alignment).map(|()| request)
}

pub fn memory_barrier(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require_target(80)?;
    decoder.require(&["b64"])?;
    decoder.skip_hints();
    let space = decoder.take_space();
    let Some(verb) = decoder.choice(&["init", "inval", "arrive", "expect_tx", "try_wait"]) else {
        return decoder.unknown();
    };
    let place = usize::from(matches!(verb, "arrive" | "try_wait"));
    let result = if place == 1 { decoder.destination(0) } else { decoder.writable(&Operand::Sink) }?;
    let barrier = decoder.address(place, space, 8)?;
    let has_operand = decoder.operand_count() > place + 1;
    let operand = if has_operand { decoder.source(place + 1)?.register } else { decoder.constant(1) };
    // What a thread does with its barrier and its operand, and its result unless it must wait. The
    // state that `arrive` gives is the phase, so both forms of `try_wait` read a parity.
    let run: fn(&mut Block, usize, usize, u32) -> Result<Option<u64>> = match verb {
        "init" => |block, thread, at, count| block.init_barrier(thread, at, count).map(|()| Some(0)),
        "inval" => |block, thread, at, _| block.invalidate_barrier(thread, at).map(|()| Some(0)),
        "expect_tx" => |block, thread, at, bytes| block.arrive(thread, at, bytes, 0).map(Some),
        "arrive" if decoder.flag("expect_tx") => {
            |block, thread, at, bytes| block.arrive(thread, at, bytes, 1).map(Some)
        }
        "arrive" => |block, thread, at, count| block.arrive(thread, at, 0, count).map(Some),
        _ => {
            decoder.flag("parity");
            |block, thread, at, phase| Ok(block.try_wait(thread, at, u64::from(phase % 2))?.then_some(1))
        }
    };
    let time_limit =
        (verb == "try_wait" && decoder.operand_count() == 4).then(|| decoder.source(3)).transpose()?;
    steering(move |warp, block, mask| {
        let (request, mut results, mut waited) = (aligned(&barrier, warp, mask, 8)?, [0; 32], 0_u64);
        for lane in lanes(mask) {
            match (
                run(block, 32 * warp.index + lane, request.offset(lane), warp.row(operand)[lane])?,
                time_limit,
            ) {
                (Some(value), _) => results[lane] = value,
                (None, Some(limit)) if block.is_idle => waited = warp.row(limit.register)[lane].into(),
                (None, _) => return Ok(Flow::Stall),
            }
        }
        block.nanoseconds += waited;
        result.set(warp, mask, results);
        Ok(Flow::Next)
    })
}

fn read_tensor_map(warp: &mut Warp, block: &mut Block, address: u64) -> Result<TensorMap> {
    let addresses = std::array::from_fn(|lane| address + 8 * lane as u64);
    let mut data = [[0; 16]; 32];
    block.load(warp, &Request { space: Space::Generic, addresses, mask: 0xffff, size: 8 }, &mut data)?;
    TensorMap::decode(std::array::from_fn(|lane| u128::from_le_bytes(data[lane]) as u64))
}

pub fn copy(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["async", "bulk"])?;
    decoder.require_target(90)?;
    if decoder.flag("commit_group") {
        return pure(|warp, mask| lanes(mask).for_each(|lane| warp.in_flight.store_groups[lane] += 1));
    }
    if decoder.flag("wait_group") {
        decoder.flag("read");
        let spared = decoder.immediate(0)? as u32;
        return effect(move |warp, block, mask| {
            lanes(mask).try_for_each(|lane| block.wait_for_bulk_stores(warp, lane, spared))
        });
    }
    decoder.flag("L2::cache_hint");
    let stores = match (decoder.take_space(), decoder.take_space()) {
        (Space::Shared, Space::Global) if decoder.flag("mbarrier::complete_tx::bytes") => false,
        (Space::Global, Space::Shared) if decoder.flag("bulk_group") => true,
        _ => return decoder.unknown(),
    };
    let shared = decoder.address(usize::from(stores), Space::Shared, 16)?;
    let global = decoder.address(usize::from(!stores), Space::Global, 16)?;
    let is_tensor = decoder.flag("tensor");
    let offsets = match is_tensor && !stores && decoder.flag("im2col") {
        true => decoder.items(3)?.iter().map(|item| decoder.readable(item)).collect::<Result<_>>()?,
        false => Vec::new(),
    };
    // A box's coordinates, or else the number of bytes.
    let extent = match decoder.operand(usize::from(!stores))? {
        Operand::Address { coordinates, .. } if is_tensor => {
            decoder.flag("tile");
            decoder.require(&[&format!("{}d", coordinates.len())])?;
            coordinates.iter().map(|item| decoder.readable(item)).collect::<Result<_>>()?
        }
        _ => vec![decoder.source(2)?],
    };
    let barrier =
        if stores { None } else { Some(decoder.address(3 - usize::from(is_tensor), Space::Shared, 8)?) };
    effect(move |warp, block, mask| {
        let (shared, global) = (
            aligned(&shared, warp, mask, 16)?,
            aligned(&global, warp, mask, if is_tensor { 64 } else { 16 })?,
        );
        for lane in lanes(mask) {
            let (shared, global) = (shared.offset(lane), global.addresses[lane]);
            let extent: Vec<i64> =
                extent.iter().map(|slot| (warp.row(slot.register)[lane] as i32).into()).collect();
            let chunks = if is_tensor {
                let offsets: Vec<i64> =
                    offsets.iter().map(|slot| (warp.row(slot.register)[lane] as u16).into()).collect();
                read_tensor_map(warp, block, global)?.chunks(&extent, &offsets, shared)?
            } else {
                let bytes = extent[0] as usize;
                let is_legal = bytes.is_multiple_of(16) && bytes <= block.shared.bytes.len();
                ensure!(is_legal, IllegalInstruction, "a bulk copy cannot move {bytes} bytes");
                (0..bytes)
                    .step_by(16)
                    .map(|at| Chunk { shared: shared + at, global: global + at as u64, size: 16 })
                    .collect()
            };
            if let Some(chunk) = chunks.iter().find(|chunk| warp.is_early && chunk.size > 0) {
                let is_constant = !stores && !block.launch.heap.find(chunk.global)?.is_computed.load(Relaxed);
                ensure!(
                    is_constant,
                    LaunchFailed,
                    "missing wait: a kernel's result is copied before `griddepcontrol.wait`"
                );
            }
            match &barrier {
                Some(barrier) => {
                    block.start_bulk_load(
                        32 * warp.index + lane,
                        &chunks,
                        aligned(barrier, warp, mask, 8)?.offset(lane),
                    )?;
                }
                None => block.start_bulk_store(warp, lane, chunks)?,
            }
        }
        Ok(())
    })
}
