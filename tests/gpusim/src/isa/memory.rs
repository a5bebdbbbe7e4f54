//! Loads, stores, atomics, asynchronous copies and conversions between state spaces.

use super::control::SCOPES;
use super::convert::integer_value;
use super::decoder::{Decoder, Slot};
use super::number::{Format, Real, Rounding};
use super::{effect, pure};
use crate::fault::{Result, ensure, fail};
use crate::machine::memory::{Data, Request};
use crate::machine::races::Use;
use crate::machine::warp::{Mask, Warp, each_lane, lanes, lanes_where};
use crate::machine::{LOCAL_WINDOW, Operation, PARAMETER_WINDOW, SHARED_WINDOW};
use crate::ptx::body::Operand;
use crate::ptx::{Space, Type};

/// An operand in square brackets.
#[derive(Clone, Copy)]
pub struct Address {
    space: Space,
    base: Slot,
    offset: u64,
}

impl Address {
    #[inline]
    pub fn request(&self, warp: &Warp, mask: Mask, size: usize) -> Request {
        let bases = self.base.get(warp);
        Request {
            space: self.space,
            addresses: each_lane(|lane| bases[lane].wrapping_add(self.offset)),
            mask,
            size,
        }
    }
}

fn window(space: Space) -> u64 {
    match space {
        Space::Shared => SHARED_WINDOW,
        Space::Local => LOCAL_WINDOW,
        // A parameter's own address is generic already.
        Space::Generic | Space::Global | Space::Parameter => 0,
    }
}

impl Decoder<'_> {
    pub fn take_space(&mut self) -> Space {
        let parse = |word| match word {
            "global" | "const" => Some(Space::Global),
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" | "param::func" => Some(Space::Parameter),
            _ => None,
        };
        self.take(parse).unwrap_or(Space::Generic)
    }

    /// Reads an address that is accessed `size` bytes at a time.
    pub fn address(&mut self, index: usize, space: Space, size: usize) -> Result<Address> {
        let Operand::Address { base, offset, .. } = self.operand(index)? else {
            fail!(InvalidPtx, "operand {index} must be an address")
        };
        let space = match **base {
            Operand::Variable(own, _) => own,
            Operand::DynamicShared(_) => Space::Shared,
            _ => space,
        };
        if matches!(space, Space::Shared | Space::Generic) {
            self.shared_grain = self.shared_grain.min(size);
        }
        Ok(Address { space, base: self.readable(base)?, offset: *offset })
    }

    /// Consumes the modifiers that concern only caches and the ordering between blocks.
    pub fn skip_hints(&mut self) {
        const HINTS: &[&str] = &[
            "weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "ca", "cg", "cs", "lu", "cv",
            "wb", "wt",
        ];
        let is_cache =
            |word: &str| word.starts_with("L1::") || word.starts_with("L2::") && word != "L2::cache_hint";
        self.modifiers.retain(|word| !(HINTS.contains(word) || SCOPES.contains(word) || is_cache(word)));
    }
}

/// A load or store of at most 16 bytes a lane. A wider one is made of two.
struct Piece {
    address: Address,
    slots: Vec<Slot>,
}

fn pieces(decoder: &mut Decoder, stores: bool) -> Result<(Type, Vec<Piece>)> {
    decoder.skip_hints();
    let (space, element) = (decoder.take_space(), decoder.take_type()?);
    let count = decoder.choice(&["v2", "v4", "v8"]).map_or(1, |word| usize::from(word.as_bytes()[1] - b'0'));
    let items = decoder.items(usize::from(stores))?;
    ensure!(items.len() == count, InvalidPtx, "expected {count} registers");
    // An element written as `_` is not accessed, so the others go one by one.
    let is_sink = |item: &Operand| matches!(item, Operand::Sink);
    let length = if items.iter().any(is_sink) { 1 } else { 16 / element.bytes() };
    let address = decoder.address(usize::from(!stores), space, count.min(length) * element.bytes())?;
    let mut pieces = Vec::new();
    for (index, items) in items.chunks(length).enumerate().filter(|(_, items)| !is_sink(&items[0])) {
        let slots =
            items.iter().map(|item| if stores { decoder.readable(item) } else { decoder.writable(item) });
        let offset = address.offset.wrapping_add((index * length * element.bytes()) as u64);
        pieces.push(Piece { address: Address { offset, ..address }, slots: slots.collect::<Result<_>>()? });
    }
    Ok((element, pieces))
}

/// Each lane's `index`th word.
#[inline(always)]
pub fn word(data: &Data, index: usize) -> [u32; 32] {
    each_lane(|lane| u32::from_le_bytes(data[lane].as_chunks().0[index % 4]))
}

pub fn load(decoder: &mut Decoder) -> Result<Operation> {
    let is_read_only = decoder.flag("nc");
    let (element, pieces) = pieces(decoder, false)?;
    let size = element.bytes();
    let whole = Type { bits: 8 * size as u32, ..element };
    let is_parameter = matches!(decoder.operand(1)?, Operand::Address { base, .. } if matches!(**base, Operand::Variable(Space::Parameter, _)));
    effect(move |warp, block, mask| {
        let mut data = [[0; 16]; 32];
        // The last piece goes first, in case the first one overwrites the address.
        for Piece { address, slots } in pieces.iter().rev() {
            if is_parameter {
                block.load(warp, &address.request(warp, 1, size * slots.len()), &mut data)?;
                data = [data[0]; 32];
            } else {
                let request = address.request(warp, mask, size * slots.len());
                block.load(warp, &request, &mut data)?;
                if is_read_only {
                    let is_table = |lane: usize| {
                        block.launch.heap.find(request.addresses[lane]).is_ok_and(|it| it.is_of_module)
                    };
                    let is_safe = !block.launch.kernel.overlaps || lanes(mask).all(is_table);
                    ensure!(
                        is_safe,
                        LaunchFailed,
                        "missing wait: a read-only load may pass `griddepcontrol.wait`"
                    );
                    block.check_races(warp, &request, Use::ReadOnly)?;
                }
            }
            for (index, slot) in slots.iter().enumerate() {
                let lower = word(&data, index * size / 4);
                if size == 8 {
                    warp.set(slot.register, mask, lower);
                    warp.set(slot.register.upper(), mask, word(&data, 2 * index + 1));
                } else if size == 4 && !slot.is_wide {
                    warp.set(slot.register, mask, lower);
                } else {
                    let shift = 8 * (index * size % 4);
                    slot.set(warp, mask, each_lane(|lane| whole.extend((lower[lane] >> shift).into())));
                }
            }
        }
        Ok(())
    })
}

pub fn store(decoder: &mut Decoder) -> Result<Operation> {
    let (element, pieces) = pieces(decoder, true)?;
    let size = element.bytes();
    effect(move |warp, block, mask| {
        for Piece { address, slots } in &pieces {
            let mut data = [[0; 16]; 32];
            for (index, slot) in slots.iter().enumerate() {
                for (bytes, value) in data.iter_mut().zip(slot.get(warp)) {
                    let (place, value) = (&mut bytes[index * size..], value.to_le_bytes());
                    // Arms of constant length compile to plain moves.
                    match size {
                        1 => place[0] = value[0],
                        2 => place[..2].copy_from_slice(&value[..2]),
                        4 => place[..4].copy_from_slice(&value[..4]),
                        _ => place[..8].copy_from_slice(&value),
                    }
                }
            }
            block.store(warp, &address.request(warp, mask, size * slots.len()), &mut data)?;
        }
        Ok(())
    })
}

fn add_floats(element: Type, a: u64, b: u64) -> u64 {
    let format = Format::of(element);
    let part = |shift: u32| {
        let sum = Real::sum(format.decode(a >> shift), format.decode(b >> shift));
        format.encode(format.round(sum, Rounding::NearestEven)) << shift
    };
    if element.paired { part(0) | part(16) } else { part(0) }
}

pub fn atomic(decoder: &mut Decoder) -> Result<Operation> {
    decoder.skip_hints();
    decoder.flag("noftz");
    let (space, element) = (decoder.take_space(), decoder.take_type()?);
    let name = decoder.take(Some);
    // The new value, from the old one and the operands.
    let change: fn(Type, u64, u64, u64) -> u64 = match (name, element.is_float()) {
        (Some("add"), true) => |element, old, a, _| add_floats(element, old, a),
        (Some("add"), false) => |_, old, a, _| old.wrapping_add(a),
        (Some("min"), false) => {
            |element, old, a, _| integer_value(element, old).min(integer_value(element, a)) as u64
        }
        (Some("max"), false) => {
            |element, old, a, _| integer_value(element, old).max(integer_value(element, a)) as u64
        }
        (Some("inc"), false) => |element, old, a, _| if old >= element.extend(a) { 0 } else { old + 1 },
        (Some("dec"), false) => {
            |element, old, a, _| if old == 0 || old > element.extend(a) { a } else { old - 1 }
        }
        (Some("and"), false) => |_, old, a, _| old & a,
        (Some("or"), false) => |_, old, a, _| old | a,
        (Some("xor"), false) => |_, old, a, _| old ^ a,
        (Some("exch"), false) => |_, _, a, _| a,
        (Some("cas"), false) => |element, old, a, b| if old == element.extend(a) { b } else { old },
        _ => return decoder.unknown(),
    };
    let first = usize::from(decoder.opcode == "atom");
    let result = if first == 1 { decoder.destination(0) } else { decoder.writable(&Operand::Sink) }?;
    let address = decoder.address(first, space, element.bytes())?;
    let (a, b) = (decoder.source(first + 1)?, decoder.source(first + 1 + usize::from(name == Some("cas")))?);
    effect(move |warp, block, mask| {
        let (request, a, b) = (address.request(warp, mask, element.bytes()), a.get(warp), b.get(warp));
        let old = block.update(warp, &request, |lane, old| change(element, old, a[lane], b[lane]))?;
        result.set(warp, mask, old);
        Ok(())
    })
}

pub fn address_space(decoder: &mut Decoder) -> Result<Operation> {
    let space = decoder.take_space();
    if decoder.opcode == "isspacep" {
        let start = if space == Space::Parameter { PARAMETER_WINDOW } else { window(space) };
        return decoder.unary(move |address: u64| match space {
            Space::Global => address >> 32 > PARAMETER_WINDOW >> 32,
            _ => address >> 32 == start >> 32,
        });
    }
    decoder.require(&["u64"])?;
    let shift = if decoder.flag("to") { window(space).wrapping_neg() } else { window(space) };
    decoder.unary(move |address: u64| address.wrapping_add(shift))
}

/// `cp.async` and its groups.
pub fn copy(decoder: &mut Decoder) -> Result<Operation> {
    decoder.require(&["async"])?;
    decoder.require_target(80)?;
    match decoder.choice(&["commit_group", "wait_group", "wait_all", "ca", "cg"]) {
        Some("commit_group") => pure(|warp, mask| warp.in_flight.commit_copies(mask)),
        Some(wait @ ("wait_group" | "wait_all")) => {
            let commits = wait == "wait_all";
            let spared = if commits { 0 } else { decoder.immediate(0)? as u32 };
            effect(move |warp, block, mask| {
                warp.in_flight.commit_copies(if commits { mask } else { 0 });
                block.wait_for_copies(warp, mask, spared);
                Ok(())
            })
        }
        Some(cache) => start_copy(decoder, cache),
        None => decoder.unknown(),
    }
}

fn start_copy(decoder: &mut Decoder, cache: &str) -> Result<Operation> {
    decoder.skip_hints();
    let size = decoder.immediate(2)? as usize;
    let is_legal = size == 16 || cache == "ca" && matches!(size, 4 | 8);
    if !is_legal || (decoder.take_space(), decoder.take_space()) != (Space::Shared, Space::Global) {
        return decoder.unknown();
    }
    let (destination, source) =
        (decoder.address(0, Space::Shared, size)?, decoder.address(1, Space::Global, size)?);
    // The fourth operand is how many bytes to read, or a predicate that says to read none.
    let last = decoder.operand_count().min(4) - 1;
    let is_predicate =
        matches!(*decoder.operand(last)?, Operand::Register(id) if decoder.body.registers[id].bits == 1);
    let limit = decoder.source(last)?.register;
    effect(move |warp, block, mask| {
        let limits = warp.row(limit);
        let lengths = each_lane(|lane| {
            if is_predicate { size * usize::from(limits[lane] == 0) } else { limits[lane] as usize }
        });
        let whole = source.request(warp, mask & lanes_where(|lane| lengths[lane] == size), size);
        let mut data = [[0; 16]; 32];
        block.load(warp, &whole, &mut data)?;
        let partial = Request { mask: mask & !whole.mask & lanes_where(|lane| lengths[lane] != 0), ..whole };
        partial.check_alignment(size)?;
        block.count(&partial, false);
        for lane in lanes(partial.mask) {
            ensure!(
                lengths[lane] < size,
                IllegalInstruction,
                "lane {lane} reads more than the {size} bytes it copies"
            );
            block.global.load(partial.addresses[lane], &mut data[lane][..lengths[lane]])?;
        }
        block.start_copy(warp, destination.request(warp, mask, size), data)
    })
}
