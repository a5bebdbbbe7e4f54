//! Turns each PTX statement into a closure over a warp.
//!
//! Decoding is strict: an opcode, modifier or type that no rule consumes refuses the whole module.

mod bulk;
mod compare;
mod control;
mod convert;
mod decoder;
mod float;
mod integer;
mod matrix;
mod memory;
mod number;
mod rows;
mod warpgroup;

use std::collections::HashSet;

use crate::fault::{Result, ensure, fail};
use crate::machine::block::Block;
use crate::machine::warp::{ALL_LANES, Mask, Warp};
use crate::machine::{Flow, Instruction, Kernel, Operation};
use crate::ptx::Module;
use crate::ptx::body::{Body, Operand};
use decoder::Decoder;

pub fn decode(module: &Module, name: &str) -> Result<Kernel> {
    let function = &module.functions[name];
    let body = Body::read(module, function)?;
    let mut decoder = Decoder::new(module, &body);
    let product_registers = warpgroup::product_registers(&body);
    let (mut instructions, mut texts) = (Vec::new(), Vec::new());
    for statement in &body.statements {
        let text = spell(statement.tokens);
        decoder.begin(statement);
        instructions.push(
            instruction(&mut decoder, &product_registers)
                .map_err(|fault| fault.at(format_args!("`{text}`")))?,
        );
        texts.push(text);
    }
    let overlaps = texts.iter().any(|text| text.contains("griddepcontrol.wait"));
    Ok(Kernel {
        name: name.to_owned(),
        instructions,
        texts,
        rows: decoder.row_count as usize,
        constants: decoder.constants.into_iter().map(|(value, register)| (register, value)).collect(),
        specials: decoder.specials.into_values().collect(),
        shared_grain: decoder.shared_grain,
        parameters: body.parameters.clone(),
        bounds: function.bounds,
        overlaps,
        local_bytes: body.local_bytes,
        shared_bytes: body.shared_bytes,
    })
}

/// A statement's text, spaced as it is usually written.
fn spell(tokens: &[&str]) -> String {
    let mut text = String::new();
    for &token in tokens.iter().filter(|&&token| token != ";") {
        if !(text.is_empty() || text.ends_with(['@', '!', '[', '{', '+', '-']) || ",]}+".contains(token)) {
            text.push(' ');
        }
        text.push_str(token);
    }
    text
}

fn instruction(decoder: &mut Decoder, product_registers: &HashSet<usize>) -> Result<Instruction> {
    let guard = match decoder.statement.guard {
        None => None,
        Some(Operand::Register(predicate)) => Some((decoder.row(predicate), 0)),
        Some(Operand::Negated(predicate)) => Some((decoder.row(predicate), ALL_LANES)),
        Some(_) => fail!(InvalidPtx, "a guard must be a predicate"),
    };
    let operation = match decoder.opcode {
        "bra" | "brx" | "exit" | "trap" | "nanosleep" | "prefetch" | "setmaxnreg" => control::flow(decoder),
        "griddepcontrol" => control::grid_dependency(decoder),
        "membar" | "fence" => control::fence(decoder),
        "bar" | "barrier" => control::barrier(decoder),
        "shfl" => control::shuffle(decoder),
        "vote" | "activemask" | "match" | "redux" | "elect" => control::collective(decoder),
        "ld" | "ldu" => memory::load(decoder),
        "st" => memory::store(decoder),
        "atom" | "red" => memory::atomic(decoder),
        "cp" if decoder.modifiers.contains(&"bulk") => bulk::copy(decoder),
        "mbarrier" => bulk::memory_barrier(decoder),
        "wgmma" => warpgroup::decode(decoder),
        "cp" => memory::copy(decoder),
        "cvta" | "isspacep" => memory::address_space(decoder),
        "ldmatrix" | "stmatrix" => matrix::transfer(decoder),
        "mma" => matrix::multiply(decoder),
        "mov" => convert::mov(decoder),
        "cvt" => convert::convert(decoder),
        "setp" | "set" => compare::compare(decoder),
        "dp2a" | "dp4a" => integer::dot_product(decoder),
        "selp" => compare::select(decoder),
        _ => match decoder.take_type()? {
            element if element.is_float() => float::arithmetic(decoder, element),
            element => integer::arithmetic(decoder, element),
        },
    }?;
    ensure!(decoder.modifiers.is_empty(), InvalidPtx, "unknown modifier `.{}`", decoder.modifiers[0]);
    let operation = warpgroup::watch(decoder, product_registers, operation)?;
    Ok(Instruction { operation, guard, members: decoder.members.take() })
}

/// An operation that decides where its lanes go.
fn steering(
    run: impl Fn(&mut Warp, &mut Block, Mask) -> Result<Flow> + Send + Sync + 'static,
) -> Result<Operation> {
    Ok(Box::new(run))
}

/// An operation that goes on to the next instruction unless it faults.
fn effect(run: impl Fn(&mut Warp, &mut Block, Mask) -> Result + Send + Sync + 'static) -> Result<Operation> {
    steering(move |warp, block, mask| run(warp, block, mask).map(|()| Flow::Next))
}

/// An operation on registers alone.
fn pure(run: impl Fn(&mut Warp, Mask) + Send + Sync + 'static) -> Result<Operation> {
    steering(move |warp, _, mask| {
        run(warp, mask);
        Ok(Flow::Next)
    })
}
