//! Reads a PTX module's header, variables and function signatures. [`body`] reads the code.

pub mod body;
pub mod tokens;

use std::collections::HashMap;

use crate::fault::{Result, Status, ensure, fail};
use crate::machine::global::Allocation;
use tokens::Cursor;

/// How the bits of a value are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float,
    BrainFloat,
    TensorFloat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    /// The width of one element.
    pub bits: u32,
    /// Whether two elements share a register, as in `f16x2`.
    pub paired: bool,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        let (class, bits) = match name {
            "pred" => (Class::Predicate, "1"),
            "b8" | "b16" | "b32" | "b64" => (Class::Bits, &name[1..]),
            "u8" | "u16" | "u32" | "u64" => (Class::Unsigned, &name[1..]),
            "s8" | "s16" | "s32" | "s64" => (Class::Signed, &name[1..]),
            "f16" | "f16x2" | "f32" | "f64" => (Class::Float, &name[1..3]),
            "bf16" | "bf16x2" => (Class::BrainFloat, "16"),
            "tf32" => (Class::TensorFloat, "32"),
            _ => return None,
        };
        Some(Self { class, bits: bits.parse().ok()?, paired: name.ends_with("x2") })
    }

    pub fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize * (1 + usize::from(self.paired))
    }

    pub fn is_float(self) -> bool {
        matches!(self.class, Class::Float | Class::BrainFloat | Class::TensorFloat)
    }

    /// The low bits of `value` that this type holds, extended to 64 by its signedness.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits;
        match self.class {
            Class::Signed => ((value << spare) as i64 >> spare) as u64,
            _ => value << spare >> spare,
        }
    }
}

/// A state space. Constant memory is global memory here.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Parameter,
}

/// A declared variable or parameter.
#[derive(Clone, Copy)]
pub struct Variable<'a> {
    pub name: &'a str,
    pub element_bytes: usize,
    /// Zero for an array of unstated length.
    pub bytes: usize,
    pub alignment: usize,
}

impl<'a> Variable<'a> {
    /// Reads what follows the state space in a declaration.
    fn parse(cursor: &mut Cursor<'a>) -> Result<Self> {
        let (mut element_bytes, mut alignment, mut is_pointer) = (1, 1, false);
        while let Some(word) = cursor.peek().strip_prefix('.') {
            cursor.next()?;
            match (word, Type::parse(word)) {
                (_, Some(element)) => element_bytes = element.bytes(),
                ("align", _) if is_pointer => _ = cursor.number()?,
                ("align", _) => alignment = cursor.number()? as usize,
                ("ptr", _) => is_pointer = true,
                ("global", _) if is_pointer => {}
                _ => fail!(InvalidPtx, "unknown attribute `.{word}`"),
            }
        }
        let (name, mut bytes) = (cursor.next()?, element_bytes);
        while cursor.eat("[") {
            bytes *= cursor.list("]", Cursor::number)?.first().map_or(0, |&length| length as usize);
        }
        Ok(Self { name, element_bytes, bytes, alignment: alignment.max(element_bytes) })
    }

    /// Puts the variable after `used` bytes, and returns its offset.
    fn place(&self, used: &mut usize) -> usize {
        let offset = used.next_multiple_of(self.alignment);
        *used = offset + self.bytes;
        offset
    }
}

/// The block shapes that a kernel accepts.
#[derive(Clone, Copy, Default)]
pub struct Bounds {
    pub most_threads: Option<u32>,
    pub required_shape: Option<[u32; 3]>,
}

pub struct Function<'a> {
    pub is_kernel: bool,
    pub bounds: Bounds,
    results: Vec<Variable<'a>>,
    parameters: Vec<Variable<'a>>,
    body: Cursor<'a>,
}

#[derive(Default)]
pub struct Module<'a> {
    /// The PTX version times ten.
    pub version: u32,
    pub target: u32,
    /// Whether the target ends in `a`, and so runs on that architecture alone.
    pub is_specific: bool,
    pub functions: HashMap<&'a str, Function<'a>>,
    pub globals: HashMap<&'a str, Allocation>,
    shared: HashMap<&'a str, Variable<'a>>,
}

impl<'a> Module<'a> {
    pub fn parse(mut cursor: Cursor<'a>) -> Result<Self> {
        ensure!(cursor.peek() == ".version", InvalidImage, "the image is neither a cubin nor PTX");
        let mut module = Self::default();
        while let Ok(directive) = cursor.next() {
            match directive {
                ".version" => module.version = cursor.next()?.replace('.', "").parse().unwrap_or(u32::MAX),
                ".target" => {
                    let name = cursor.next()?;
                    let digits = name.trim_start_matches("sm_").trim_end_matches(['a', 'f']);
                    module.target = digits.parse().unwrap_or(u32::MAX);
                    module.is_specific = name.ends_with('a');
                }
                ".address_size" => cursor.expect("64")?,
                ".visible" | ".extern" | ".weak" | ".pragma" | ";" => {}
                ".entry" | ".func" => module.function(&mut cursor, directive == ".entry")?,
                ".global" | ".const" => module.global(&mut cursor)?,
                ".shared" => {
                    let variable = Variable::parse(&mut cursor)?;
                    module.shared.insert(variable.name, variable);
                }
                _ => fail!(InvalidPtx, "unknown directive `{directive}`"),
            }
        }
        Ok(module)
    }

    fn function(&mut self, cursor: &mut Cursor<'a>, is_kernel: bool) -> Result {
        let signature = |cursor: &mut Cursor<'a>| match cursor.eat("(") {
            true => cursor.list(")", |cursor| cursor.expect(".param").and_then(|()| Variable::parse(cursor))),
            false => Ok(Vec::new()),
        };
        let (results, name, parameters) = (signature(cursor)?, cursor.next()?, signature(cursor)?);
        let mut bounds = Bounds::default();
        loop {
            match cursor.next()? {
                ";" => return Ok(()),
                "{" => break,
                ".noreturn" => {}
                ".minnctapersm" | ".maxnreg" => _ = cursor.number()?,
                directive @ (".maxntid" | ".reqntid") => {
                    let mut shape = [cursor.number()? as u32, 1, 1];
                    for size in &mut shape[1..] {
                        if cursor.eat(",") {
                            *size = cursor.number()? as u32;
                        }
                    }
                    bounds.most_threads = Some(shape.iter().product());
                    bounds.required_shape = (directive == ".reqntid").then_some(shape);
                }
                other => fail!(InvalidPtx, "unknown directive `{other}` on `{name}`"),
            }
        }
        self.functions
            .insert(name, Function { is_kernel, bounds, results, parameters, body: cursor.braced()? });
        Ok(())
    }

    fn global(&mut self, cursor: &mut Cursor<'a>) -> Result {
        let variable = Variable::parse(cursor)?;
        let values = match cursor.eat("=") {
            true if cursor.eat("{") => cursor.list("}", |cursor| self.initial_value(cursor))?,
            true => vec![self.initial_value(cursor)?],
            false => Vec::new(),
        };
        let mut bytes: Vec<u8> = values
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(variable.element_bytes))
            .collect();
        bytes.resize(bytes.len().max(variable.bytes), 0);
        let mut allocation = Allocation::new(bytes.len())?;
        allocation.is_of_module = true;
        allocation.write(0, &bytes);
        self.globals.insert(variable.name, allocation);
        Ok(())
    }

    /// A number, or the address of an earlier variable.
    fn initial_value(&self, cursor: &mut Cursor<'a>) -> Result<u64> {
        let is_generic = cursor.eat("generic") && cursor.eat("(");
        let Some(allocation) = self.globals.get(cursor.peek()) else { return cursor.number() };
        cursor.next()?;
        if is_generic {
            cursor.expect(")")?;
        }
        Ok(allocation.address.wrapping_add(cursor.offset()?))
    }

    fn function_named(&self, name: &str) -> Result<&Function<'a>> {
        let unknown = || Status::InvalidPtx.because(format_args!("the function `{name}` has no body"));
        self.functions.get(name).ok_or_else(unknown)
    }
}
