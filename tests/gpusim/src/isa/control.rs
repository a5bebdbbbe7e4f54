//! Branches, barriers, and the instructions through which a warp's lanes talk to each other.

use super::convert::integer_value;
use super::decoder::{Decoder, SINK, Slot};
use super::{effect, pure, steering};
use crate::fault::{Result, ensure, fail};
use crate::machine::warp::{Mask, Register, Warp, each_lane, lanes, lanes_where};
use crate::machine::{Flow, Operation};
use crate::ptx::Space;
use crate::ptx::body::Operand;

pub const SCOPES: &[&str] = &["cta", "cluster", "gpu", "sys"];

fn target(decoder: &Decoder, operand: &Operand) -> Result<u32> {
    match *operand {
        Operand::Label(label) => Ok(decoder.body.labels[label] as u32),
        _ => fail!(InvalidPtx, "a branch needs a label"),
    }
}

pub fn flow(decoder: &mut Decoder) -> Result<Operation> {
    decoder.flag("uni");
    match decoder.opcode {
        "bra" => {
            let target = target(decoder, decoder.operand(0)?)?;
            steering(move |_, _, _| Ok(Flow::Jump(target)))
        }
        "brx" => {
            decoder.require(&["idx"])?;
            let index = decoder.source(0)?.register;
            let targets =
                decoder.items(1)?.iter().map(|item| target(decoder, item)).collect::<Result<Vec<_>>>()?;
            steering(move |warp, _, mask| {
                let mut chosen = *warp.row(index);
                for lane in lanes(mask) {
                    let index = chosen[lane] as usize;
                    ensure!(index < targets.len(), IllegalInstruction, "there is no branch target {index}");
                    chosen[lane] = targets[index];
                }
                warp.set(SINK, mask, chosen);
                Ok(Flow::JumpEach(SINK))
            })
        }
        "exit" => steering(|_, _, _| Ok(Flow::Exit)),
        "trap" => effect(|_, _, _| fail!(LaunchFailed, "the kernel trapped")),
        // The rest concern only speed and the sharing of registers.
        _ => {
            const KNOWN: &[&str] = &["u32", "inc", "dec", "sync", "aligned", "tensormap", "L1", "L2"];
            decoder.take_space();
            decoder.modifiers.retain(|word| !KNOWN.contains(word));
            pure(|_, _| {})
        }
    }
}

/// Launches never overlap here, so a wait only lets the warp use global memory from then on.
pub fn grid_dependency(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require_target(90)?;
    match decoder.choice(&["wait", "launch_dependents"]) {
        Some("wait") => pure(|warp, _| warp.is_early = false),
        Some(_) => pure(|_, _| {}),
        None => decoder.unknown(),
    }
}

pub fn fence(decoder: &mut Decoder) -> Result<Operation> {
    if decoder.flag("proxy") {
        decoder.require(&["async"])?;
        decoder.require_target(90)?;
        if decoder.take_space() != Space::Global {
            return effect(|warp, block, _| block.shared.fence_proxy(warp.index));
        }
    }
    decoder.flag("mbarrier_init");
    decoder.choice(&["gl", "sc", "acq_rel", "acquire", "release"]);
    decoder.choice(SCOPES);
    pure(|_, _| std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst))
}

/// Reads the member mask, whose lanes must all meet at the instruction.
fn members(decoder: &mut Decoder) -> Result<Register> {
    decoder.require(&["sync"])?;
    let members = decoder.source(decoder.operand_count().saturating_sub(1))?.register;
    decoder.members = Some(members);
    Ok(members)
}

/// The lanes that each lane works with, which must include itself.
fn teams(warp: &Warp, members: Register, mask: Mask) -> Result<[Mask; 32]> {
    let members = warp.row(members);
    let outside = mask & lanes_where(|lane| members[lane] >> lane & 1 == 0);
    ensure!(outside == 0, IllegalInstruction, "lanes {outside:#010x} are not in their own member mask");
    Ok(each_lane(|lane| members[lane] & mask))
}

pub fn barrier(decoder: &mut Decoder) -> Result<Operation> {
    if decoder.flag("warp") {
        members(decoder)?;
        return effect(|warp, block, _| block.shared.advance(warp.index));
    }
    decoder.flag("cta");
    decoder.flag("aligned");
    decoder.converge();
    let Some(mode) = decoder.choice(&["sync", "arrive", "red"]) else { return decoder.unknown() };
    let reduces = mode == "red";
    let reduce: fn(u32, u32) -> u32 = match decoder.choice(&["popc", "and", "or"]) {
        Some("popc") if decoder.flag("u32") => |votes, _| votes,
        Some("and") if decoder.flag("pred") => |votes, threads| (votes == threads).into(),
        Some("or") if decoder.flag("pred") => |votes, _| (votes > 0).into(),
        None if !reduces => |_, _| 0,
        _ => return decoder.unknown(),
    };
    let (first, count) = (usize::from(reduces), decoder.operand_count());
    let id = decoder.source(first)?.register;
    let threads = if count > 1 + 2 * first { Some(decoder.source(first + 1)?.register) } else { None };
    let (result, (vote, flip)) = match reduces {
        true => (decoder.destination(0)?.register, decoder.predicate(count - 1)?),
        false => (SINK, (decoder.constant(0), 0)),
    };
    let waits = mode != "arrive";
    steering(move |warp, block, mask| {
        ensure!(mask == warp.live, LaunchTimeout, "deadlock: only lanes {mask:#010x} reach the barrier");
        let threads = threads.map(|threads| warp.first(threads, mask));
        let votes = mask & (warp.truth(vote) ^ flip);
        let Some(tally) = block.barrier(warp, warp.first(id, mask), threads, votes, waits)? else {
            return Ok(Flow::Stall);
        };
        warp.set(result, mask, [reduce(tally.votes, tally.threads); 32]);
        Ok(Flow::Next)
    })
}

pub fn shuffle(decoder: &mut Decoder) -> Result<Operation> {
    let members = members(decoder)?;
    decoder.require(&["b32"])?;
    // The lane to read, from the reader, its operand and the bits that name its segment.
    let source_of: fn(i32, i32, i32) -> i32 = match decoder.modifiers.first() {
        Some(&"up") => |lane, operand, _| lane - operand,
        Some(&"down") => |lane, operand, _| lane + operand,
        Some(&"bfly") => |lane, operand, _| lane ^ operand,
        Some(&"idx") => |lane, operand, segment| lane & segment | operand & !segment,
        _ => return decoder.unknown(),
    };
    let is_up = decoder.take(Some) == Some("up");
    let [result, in_range] = decoder.destination_pair()?;
    let [value, operand, control] =
        [decoder.source(1)?, decoder.source(2)?, decoder.source(3)?].map(|slot| slot.register);
    effect(move |warp, _, mask| {
        let teams = teams(warp, members, mask)?;
        let (values, operands, controls) =
            (warp.row(value), warp.get::<i32>(operand), warp.get::<i32>(control));
        let sources = each_lane(|lane| {
            let (own, segment) = (lane as i32, controls[lane] >> 8 & 31);
            let (source, bound) = (
                source_of(own, operands[lane] & 31, segment),
                own & segment | controls[lane] & 31 & !segment,
            );
            (if is_up { source >= bound } else { source <= bound }).then_some(source as usize)
        });
        // What a lane outside the team gives is undefined, so it is all ones: a NaN.
        let results = each_lane(|lane| {
            let source = sources[lane].unwrap_or(lane);
            if teams[lane] >> source & 1 != 0 { values[source] } else { !0 }
        });
        warp.set(result, mask, results);
        warp.set(in_range, mask, each_lane(|lane| sources[lane].is_some()));
        Ok(())
    })
}

/// Votes, matches, reductions and elections.
pub fn collective(decoder: &mut Decoder) -> Result<Operation> {
    let [result, second] = decoder.destination_pair()?;
    if decoder.opcode == "activemask" {
        decoder.require(&["b32"])?;
        return pure(move |warp, mask| warp.set(result, mask, [mask; 32]));
    }
    let members = members(decoder)?;
    if decoder.opcode == "elect" {
        return effect(move |warp, _, mask| {
            let leaders = teams(warp, members, mask)?.map(Mask::trailing_zeros);
            warp.set(result, mask, leaders);
            warp.set(second, mask, each_lane(|lane| leaders[lane] as usize == lane));
            Ok(())
        });
    }
    let element = decoder.take_type()?;
    let (value, flip) = match decoder.opcode {
        "vote" => decoder.predicate(1).map(|(register, flip)| (Slot { register, is_wide: false }, flip))?,
        _ => (decoder.source(1)?, 0),
    };
    type Values = [i128; 32];
    fn of(values: &Values, team: Mask) -> impl Iterator<Item = i128> {
        lanes(team).map(|lane| values[lane])
    }
    fn ballot(values: &Values, team: Mask, wanted: i128) -> i128 {
        (team & lanes_where(|lane| values[lane] == wanted)).into()
    }
    // A lane's result, from all lanes' values, its team and its own value.
    let combine: fn(&Values, Mask, i128) -> i128 = match (decoder.opcode, decoder.take(Some)) {
        _ if element.is_float() => return decoder.unknown(),
        ("vote", Some("all")) => |values, team, _| (ballot(values, team, 0) == 0).into(),
        ("vote", Some("any")) => |values, team, _| (ballot(values, team, 1) != 0).into(),
        ("vote", Some("uni")) => |values, team, own| (ballot(values, team, own) == team.into()).into(),
        ("vote", Some("ballot")) => |values, team, _| ballot(values, team, 1),
        ("match", Some("any")) => ballot,
        ("redux", Some("add")) => |values, team, _| of(values, team).sum(),
        ("redux", Some("min")) => |values, team, own| of(values, team).fold(own, i128::min),
        ("redux", Some("max")) => |values, team, own| of(values, team).fold(own, i128::max),
        ("redux", Some("and")) => |values, team, _| of(values, team).fold(!0, |a, b| a & b),
        ("redux", Some("or")) => |values, team, _| of(values, team).fold(0, |a, b| a | b),
        ("redux", Some("xor")) => |values, team, _| of(values, team).fold(0, |a, b| a ^ b),
        _ => return decoder.unknown(),
    };
    effect(move |warp, _, mask| {
        let teams = teams(warp, members, mask)?;
        let values = value.get(warp).map(|bits| integer_value(element, bits ^ u64::from(flip & 1)));
        warp.set(result, mask, each_lane(|lane| combine(&values, teams[lane], values[lane]) as u32));
        Ok(())
    })
}
