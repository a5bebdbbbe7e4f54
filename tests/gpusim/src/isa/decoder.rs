//! Reads the modifiers and operands of a statement, for the rules that build its operation.
//!
//! Every source becomes a register: immediates and special registers get rows of their own.

use std::collections::HashMap;

use super::{pure, rows};
use crate::fault::{Result, Status, ensure, fail};
use crate::machine::warp::{ALL_LANES, Mask, Register, Value, Warp, each_lane, lanes};
use crate::machine::{Operation, Special, position};
use crate::ptx::body::{Body, Operand, Statement};
use crate::ptx::{Module, Type};

/// Two rows that take unwanted results, and one for the carry flag.
pub const SINK: Register = Register(0);
pub const CARRY: Register = Register(2);
const RESERVED_ROWS: u32 = 3;

/// A register together with whether it holds 64 bits.
#[derive(Clone, Copy)]
pub struct Slot {
    pub register: Register,
    pub is_wide: bool,
}

impl Slot {
    #[inline]
    pub fn get(self, warp: &Warp) -> [u64; 32] {
        let lower = warp.row(self.register);
        if self.is_wide { warp.get(self.register) } else { each_lane(|lane| u64::from(lower[lane])) }
    }

    #[inline]
    pub fn set(self, warp: &mut Warp, mask: Mask, values: [u64; 32]) {
        match self.is_wide {
            true => warp.set(self.register, mask, values),
            false => warp.set(self.register, mask, each_lane(|lane| values[lane] as u32)),
        }
    }
}

pub struct Decoder<'a> {
    pub module: &'a Module<'a>,
    pub body: &'a Body<'a>,
    pub statement: &'a Statement<'a>,
    pub opcode: &'a str,
    /// The modifiers that no rule has consumed yet.
    pub modifiers: Vec<&'a str>,
    pub members: Option<Register>,
    pub row_count: u32,
    pub constants: HashMap<u64, Register>,
    pub specials: HashMap<&'a str, (Register, Special)>,
    pub shared_grain: usize,
    rows: Vec<Register>,
}

impl<'a> Decoder<'a> {
    pub fn new(module: &'a Module<'a>, body: &'a Body<'a>) -> Self {
        let (rows, row_count) = rows::assign(body, RESERVED_ROWS);
        Self {
            module,
            body,
            statement: &body.statements[0],
            opcode: "",
            modifiers: Vec::new(),
            members: None,
            row_count,
            constants: HashMap::new(),
            specials: HashMap::new(),
            shared_grain: 4,
            rows,
        }
    }

    pub fn begin(&mut self, statement: &'a Statement<'a>) {
        self.statement = statement;
        self.modifiers.extend(statement.name.split('.'));
        self.opcode = self.modifiers.remove(0);
    }

    pub fn unknown<T>(&self) -> Result<T> {
        fail!(InvalidPtx, "the simulator does not know this form of `{}`", self.opcode)
    }

    pub fn require_target(&self, target: u32) -> Result {
        ensure!(self.module.target >= target, InvalidPtx, "the instruction needs sm_{target} or later");
        Ok(())
    }

    /// Consumes the first modifier that `parse` accepts.
    pub fn take<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (place, value) =
            self.modifiers.iter().enumerate().find_map(|(at, word)| Some((at, parse(word)?)))?;
        self.modifiers.remove(place);
        Some(value)
    }

    pub fn choice(&mut self, options: &[&str]) -> Option<&'a str> {
        self.take(|word| options.contains(&word).then_some(word))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.choice(&[name]).is_some()
    }

    pub fn require(&mut self, names: &[&str]) -> Result {
        if names.iter().all(|name| self.flag(name)) { Ok(()) } else { self.unknown() }
    }

    pub fn take_type(&mut self) -> Result<Type> {
        self.take(Type::parse).map_or_else(|| self.unknown(), Ok)
    }

    /// Makes all live lanes of the warp meet at this instruction.
    pub fn converge(&mut self) {
        self.members = Some(self.constant(ALL_LANES.into()));
    }

    pub fn operand(&self, index: usize) -> Result<&'a Operand<'a>> {
        self.statement.operands.get(index).ok_or_else(|| Status::InvalidPtx.because("too few operands"))
    }

    pub fn operand_count(&self) -> usize {
        self.statement.operands.len()
    }

    /// The items of an operand in braces, or the operand alone.
    pub fn items(&self, index: usize) -> Result<&'a [Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(items) => items,
            single => std::slice::from_ref(single),
        })
    }

    pub fn immediate(&self, index: usize) -> Result<u64> {
        match self.operand(index)? {
            Operand::Immediate(value) => Ok(*value),
            _ => fail!(InvalidPtx, "operand {index} must be a number"),
        }
    }

    pub fn row(&self, register: usize) -> Register {
        self.rows[register]
    }

    pub fn constant(&mut self, value: u64) -> Register {
        *self.constants.entry(value).or_insert_with(|| {
            self.row_count += 2;
            Register(self.row_count - 2)
        })
    }

    pub fn readable(&mut self, operand: &Operand<'a>) -> Result<Slot> {
        let value = match *operand {
            Operand::Register(_) => return self.writable(operand),
            Operand::Special(name) => return Ok(Slot { register: self.special(name)?, is_wide: false }),
            Operand::Immediate(value) | Operand::Variable(_, value) => value,
            Operand::DynamicShared(offset) => offset.wrapping_add(self.body.shared_bytes as u64),
            _ => fail!(InvalidPtx, "an operand is not a value"),
        };
        Ok(Slot { register: self.constant(value), is_wide: true })
    }

    pub fn writable(&self, operand: &Operand) -> Result<Slot> {
        match *operand {
            Operand::Register(id) => {
                Ok(Slot { register: self.row(id), is_wide: self.body.registers[id].bits == 64 })
            }
            Operand::Sink => Ok(Slot { register: SINK, is_wide: true }),
            _ => fail!(InvalidPtx, "a destination is not a register"),
        }
    }

    pub fn source(&mut self, index: usize) -> Result<Slot> {
        self.readable(self.operand(index)?)
    }

    pub fn destination(&self, index: usize) -> Result<Slot> {
        self.writable(self.operand(index)?)
    }

    /// The registers of an operand in braces, which must number `count`.
    pub fn registers(&mut self, index: usize, count: usize) -> Result<Vec<Register>> {
        let items = self.items(index)?;
        ensure!(items.len() == count, InvalidPtx, "operand {index} must have {count} registers");
        items.iter().map(|item| Ok(self.readable(item)?.register)).collect()
    }

    /// The destinations `a|b`, of which the second is optional.
    pub fn destination_pair(&self) -> Result<[Register; 2]> {
        let items = self.items(0)?;
        let register =
            |place| self.writable(items.get(place).unwrap_or(&Operand::Sink)).map(|slot| slot.register);
        Ok([register(0)?, register(1)?])
    }

    /// A predicate that may be negated, and what to flip its lanes with.
    pub fn predicate(&mut self, index: usize) -> Result<(Register, Mask)> {
        match *self.operand(index)? {
            Operand::Negated(predicate) => Ok((self.row(predicate), ALL_LANES)),
            _ => Ok((self.source(index)?.register, 0)),
        }
    }

    fn special(&mut self, name: &'a str) -> Result<Register> {
        if let Some((register, _)) = self.specials.get(name) {
            return Ok(*register);
        }
        let (family, axis) = name.split_once('.').unwrap_or((name, ""));
        let special: Special = match (family, ["x", "y", "z"].iter().position(|&name| name == axis)) {
            ("%tid", Some(axis)) => Box::new(move |block, thread| match block.launch.geometry.block {
                [_, 1, 1] => [thread, 0, 0][axis],
                shape => position(thread.into(), shape)[axis],
            }),
            ("%ntid", Some(axis)) => Box::new(move |block, _| block.launch.geometry.block[axis]),
            ("%ctaid", Some(axis)) => Box::new(move |block, _| block.position[axis]),
            ("%nctaid", Some(axis)) => Box::new(move |block, _| block.launch.geometry.grid[axis]),
            ("%laneid", None) => Box::new(|_, thread| thread % 32),
            ("%warpid", None) => Box::new(|_, thread| thread / 32),
            ("%lanemask_lt", None) => Box::new(|_, thread| (1 << (thread % 32)) - 1),
            ("%dynamic_smem_size", None) => Box::new(|block, _| block.launch.geometry.dynamic_shared_bytes),
            _ => fail!(InvalidPtx, "unknown register `{name}`"),
        };
        let register = Register(self.row_count);
        self.row_count += 1;
        self.specials.insert(name, (register, special));
        Ok(register)
    }

    /// The destination and then the sources, checked against the widths that they are used at.
    fn signature<const COUNT: usize>(&mut self, are_wide: [bool; COUNT]) -> Result<[Register; COUNT]> {
        ensure!(self.operand_count() == COUNT, InvalidPtx, "expected {COUNT} operands");
        let mut registers = [SINK; COUNT];
        for (index, is_wide) in are_wide.into_iter().enumerate() {
            let slot = if index == 0 { self.destination(0) } else { self.source(index) }?;
            let fits = if index == 0 { slot.is_wide == is_wide } else { slot.is_wide || !is_wide };
            ensure!(fits, InvalidPtx, "operand {index} has the wrong width");
            registers[index] = slot.register;
        }
        Ok(registers)
    }

    /// Applies a function to every lane at once, as vector code. It runs on inactive lanes too.
    pub fn unary<A: Value, R: Value>(
        &mut self,
        function: impl Fn(A) -> R + Send + Sync + 'static,
    ) -> Result<Operation> {
        let [result, a] = self.signature([R::IS_WIDE, A::IS_WIDE])?;
        pure(move |warp, mask| {
            let a = warp.get(a);
            warp.set(result, mask, each_lane(|lane| function(a[lane])));
        })
    }

    pub fn binary<A: Value, B: Value, R: Value>(
        &mut self,
        function: impl Fn(A, B) -> R + Send + Sync + 'static,
    ) -> Result<Operation> {
        let [result, a, b] = self.signature([R::IS_WIDE, A::IS_WIDE, B::IS_WIDE])?;
        pure(move |warp, mask| {
            let (a, b) = (warp.get(a), warp.get(b));
            warp.set(result, mask, each_lane(|lane| function(a[lane], b[lane])));
        })
    }

    pub fn ternary<A: Value, C: Value, R: Value>(
        &mut self,
        function: impl Fn(A, A, C) -> R + Send + Sync + 'static,
    ) -> Result<Operation> {
        let [result, a, b, c] = self.signature([R::IS_WIDE, A::IS_WIDE, A::IS_WIDE, C::IS_WIDE])?;
        pure(move |warp, mask| {
            let (a, b, c) = (warp.get(a), warp.get(b), warp.get(c));
            warp.set(result, mask, each_lane(|lane| function(a[lane], b[lane], c[lane])));
        })
    }

    /// Applies a function of the raw bits of `count` sources to one active lane after another.
    /// This is for instructions too rare or too intricate to be worth vector code.
    pub fn scalar(
        &mut self,
        count: usize,
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Result<Operation> {
        ensure!(self.operand_count() == count + 1, InvalidPtx, "expected {} operands", count + 1);
        let result = self.destination(0)?;
        let sources = (1..=count).map(|index| self.source(index)).collect::<Result<Vec<_>>>()?;
        pure(move |warp, mask| run_scalar(warp, mask, result, &sources, &function))
    }
}

#[inline(never)]
fn run_scalar(
    warp: &mut Warp,
    mask: Mask,
    result: Slot,
    sources: &[Slot],
    function: &dyn Fn([u64; 4]) -> u64,
) {
    let (mut inputs, mut outputs) = ([[0; 32]; 4], [0; 32]);
    for (input, source) in inputs.iter_mut().zip(sources) {
        *input = source.get(warp);
    }
    for lane in lanes(mask) {
        outputs[lane] = function([inputs[0][lane], inputs[1][lane], inputs[2][lane], inputs[3][lane]]);
    }
    result.set(warp, mask, outputs);
}
