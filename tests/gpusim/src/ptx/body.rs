//! Reads a kernel into one flat list of statements, with every name resolved.
//!
//! Calls are expanded in place, so a warp needs no call stack and its lanes meet again after a
//! call as they do after any branch. A callee's parameters live in local memory.

use std::collections::HashMap;
use std::ops::Range;

use super::tokens::{Cursor, literal};
use super::{Function, Module, Space, Type, Variable};
use crate::fault::{Result, Status, ensure, fail};
use crate::machine::PARAMETER_WINDOW;

const DEEPEST_NESTING: usize = 200;

#[derive(Clone)]
pub enum Operand<'a> {
    /// An index into [`Body::registers`].
    Register(usize),
    Negated(usize),
    Immediate(u64),
    /// A name such as `%tid.x`.
    Special(&'a str),
    Variable(Space, u64),
    /// An offset into the dynamic shared memory, whose start is known only at the end.
    DynamicShared(u64),
    /// `[base + offset]`, or `[base, {coordinates}]`.
    Address {
        base: Box<Self>,
        offset: u64,
        coordinates: Vec<Self>,
    },
    /// `{a, b}` or `a|b`.
    List(Vec<Self>),
    /// An index into [`Body::labels`].
    Label(usize),
    Sink,
}

impl Operand<'_> {
    pub fn visit_registers(&self, visit: &mut impl FnMut(usize)) {
        match self {
            Self::Register(register) | Self::Negated(register) => visit(*register),
            Self::List(items) => items.iter().for_each(|item| item.visit_registers(visit)),
            Self::Address { base, coordinates, .. } => {
                coordinates.iter().chain([&**base]).for_each(|item| item.visit_registers(visit));
            }
            _ => {}
        }
    }
}

pub struct Statement<'a> {
    pub guard: Option<Operand<'a>>,
    /// The opcode with its modifiers.
    pub name: &'a str,
    pub operands: Vec<Operand<'a>>,
    pub tokens: &'a [&'a str],
}

#[derive(Default)]
pub struct Body<'a> {
    pub statements: Vec<Statement<'a>>,
    pub registers: Vec<Type>,
    /// The statement that each label marks.
    pub labels: Vec<usize>,
    pub parameters: Vec<Range<usize>>,
    pub local_bytes: usize,
    /// The static shared memory, padded to where the dynamic part starts.
    pub shared_bytes: usize,
}

#[derive(Default)]
struct Scope<'a> {
    names: HashMap<&'a str, Operand<'a>>,
    /// The registers of each declaration such as `%r<8>`, by prefix.
    families: HashMap<&'a str, Range<usize>>,
}

struct Reader<'a, 'm> {
    module: &'m Module<'a>,
    body: Body<'a>,
    scopes: Vec<Scope<'a>>,
    /// Where each shared variable lies, by the place of its name in the text.
    shared: HashMap<*const u8, usize>,
    dynamic_alignment: usize,
    local_used: usize,
}

impl<'a> Body<'a> {
    pub fn read(module: &Module<'a>, kernel: &Function<'a>) -> Result<Self> {
        let (mut body, mut scope, mut used) = (Self::default(), Scope::default(), 0);
        for parameter in &kernel.parameters {
            let offset = parameter.place(&mut used);
            body.parameters.push(offset..used);
            let address = PARAMETER_WINDOW + offset as u64;
            scope.names.insert(parameter.name, Operand::Variable(Space::Parameter, address));
        }
        let (scopes, shared) = (Vec::new(), HashMap::new());
        let mut reader = Reader { module, body, scopes, shared, dynamic_alignment: 1, local_used: 0 };
        reader.block(kernel.body, scope, None)?;
        let mut body = reader.body;
        body.statements.push(Statement {
            guard: None,
            name: "exit",
            operands: Vec::new(),
            tokens: &["exit"],
        });
        body.shared_bytes = body.shared_bytes.next_multiple_of(reader.dynamic_alignment);
        Ok(body)
    }
}

impl<'a> Reader<'a, '_> {
    /// Reads a braced block. Inside a callee, `ret` goes to `return_label`.
    fn block(&mut self, mut cursor: Cursor<'a>, mut scope: Scope<'a>, return_label: Option<usize>) -> Result {
        ensure!(self.scopes.len() < DEEPEST_NESTING, InvalidPtx, "recursion is not simulated");
        let mut ahead = cursor;
        while let Ok(token) = ahead.next() {
            if token == "{" {
                ahead.braced()?;
            } else if ahead.eat(":") {
                scope.names.insert(token, Operand::Label(self.new_label()));
            }
        }
        self.scopes.push(scope);
        let local_used = self.local_used;
        while !cursor.0.is_empty() {
            let start = cursor;
            match cursor.next()? {
                ";" | ".pragma" => {}
                "{" => self.block(cursor.braced()?, Scope::default(), return_label)?,
                word if word.starts_with(".reg") => self.registers(&mut cursor, &word[4..])?,
                ".local" | ".param" => {
                    let variable = Variable::parse(&mut cursor)?;
                    let offset = variable.place(&mut self.local_used);
                    self.body.local_bytes = self.body.local_bytes.max(self.local_used);
                    self.declare(variable.name, Operand::Variable(Space::Local, offset as u64));
                }
                ".shared" => {
                    let variable = Variable::parse(&mut cursor)?;
                    let operand = self.shared_variable(variable);
                    self.declare(variable.name, operand);
                }
                name if cursor.eat(":") => self.label(name, &mut cursor)?,
                _ => {
                    cursor = start;
                    self.statement(&mut cursor, return_label)?;
                }
            }
        }
        self.local_used = local_used;
        self.scopes.pop();
        Ok(())
    }

    fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("declarations are read inside a block")
    }

    fn declare(&mut self, name: &'a str, operand: Operand<'a>) {
        self.scope().names.insert(name, operand);
    }

    fn new_label(&mut self) -> usize {
        self.body.labels.push(0);
        self.body.labels.len() - 1
    }

    fn label(&mut self, name: &'a str, cursor: &mut Cursor<'a>) -> Result {
        if cursor.eat(".branchtargets") {
            let targets = cursor.list(";", |cursor| self.operand(cursor))?;
            self.declare(name, Operand::List(targets));
        } else if let Operand::Label(label) = self.resolve(name)? {
            self.body.labels[label] = self.body.statements.len();
        }
        Ok(())
    }

    /// Reads a `.reg` declaration, whose type may be `attached` to the directive without a space.
    fn registers(&mut self, cursor: &mut Cursor<'a>, attached: &'a str) -> Result {
        let word = if attached.is_empty() { cursor.next()? } else { attached };
        let Some(element) = word.strip_prefix('.').and_then(Type::parse) else {
            fail!(InvalidPtx, "unknown register type `{word}`")
        };
        let declare = |cursor: &mut Cursor<'a>| {
            let (name, first) = (cursor.next()?, self.body.registers.len());
            if cursor.eat("<") {
                let end = first + cursor.number()? as usize;
                self.body.registers.resize(end, element);
                self.scope().families.insert(name, first..end);
                return cursor.expect(">");
            }
            self.body.registers.push(element);
            self.declare(name, Operand::Register(first));
            Ok(())
        };
        cursor.list(";", declare).map(drop)
    }

    fn shared_variable(&mut self, variable: Variable<'a>) -> Operand<'a> {
        if variable.bytes == 0 {
            self.dynamic_alignment = self.dynamic_alignment.max(variable.alignment);
            return Operand::DynamicShared(0);
        }
        let place = || variable.place(&mut self.body.shared_bytes);
        Operand::Variable(
            Space::Shared,
            *self.shared.entry(variable.name.as_ptr()).or_insert_with(place) as u64,
        )
    }

    fn statement(&mut self, cursor: &mut Cursor<'a>, return_label: Option<usize>) -> Result {
        let start = cursor.0;
        let guard = if cursor.eat("@") { Some(self.operand(cursor)?) } else { None };
        let (name, operands) = match (cursor.next()?, return_label) {
            ("call" | "call.uni", _) if guard.is_none() => return self.call(cursor),
            ("ret" | "ret.uni", Some(label)) => ("bra", vec![Operand::Label(label)]),
            ("ret" | "ret.uni", None) => ("exit", Vec::new()),
            (name, _) => {
                (name, cursor.list(";", |cursor| self.operand(cursor)).map_err(|fault| fault.at(name))?)
            }
        };
        let tokens = &start[..start.len() - cursor.0.len()];
        self.body.statements.push(Statement { guard, name, operands, tokens });
        Ok(())
    }

    fn call(&mut self, cursor: &mut Cursor<'a>) -> Result {
        let mut arguments = Vec::new();
        if cursor.eat("(") {
            arguments = cursor.list(")", |cursor| self.operand(cursor))?;
            cursor.expect(",")?;
        }
        let callee = self.module.function_named(cursor.next()?)?;
        if cursor.eat(",") && cursor.eat("(") {
            arguments.extend(cursor.list(")", |cursor| self.operand(cursor))?);
        }
        let names = callee.results.iter().chain(&callee.parameters).map(|variable| variable.name);
        let scope = Scope { names: names.zip(arguments).collect(), ..Scope::default() };
        let return_label = self.new_label();
        self.block(callee.body, scope, Some(return_label))?;
        self.body.labels[return_label] = self.body.statements.len();
        Ok(())
    }

    fn operand(&mut self, cursor: &mut Cursor<'a>) -> Result<Operand<'a>> {
        if cursor.peek() == "-" || literal(cursor.peek()).is_some() {
            return cursor.number().map(Operand::Immediate);
        }
        let operand = match cursor.next()? {
            "{" => Operand::List(cursor.list("}", |cursor| self.operand(cursor))?),
            "[" => {
                let (base, offset) = (Box::new(self.operand(cursor)?), cursor.offset()?);
                let coordinates = match cursor.eat(",") && cursor.eat("{") {
                    true => cursor.list("}", |cursor| self.operand(cursor))?,
                    false => Vec::new(),
                };
                cursor.expect("]")?;
                Operand::Address { base, offset, coordinates }
            }
            "!" => match self.operand(cursor)? {
                Operand::Register(register) => Operand::Negated(register),
                _ => fail!(InvalidPtx, "only a predicate can be negated"),
            },
            "_" => Operand::Sink,
            name => match self.resolve(name)? {
                Operand::Variable(space, at) => Operand::Variable(space, at.wrapping_add(cursor.offset()?)),
                Operand::DynamicShared(_) => Operand::DynamicShared(cursor.offset()?),
                other => other,
            },
        };
        Ok(if cursor.eat("|") { Operand::List(vec![operand, self.operand(cursor)?]) } else { operand })
    }

    fn resolve(&mut self, name: &'a str) -> Result<Operand<'a>> {
        let prefix = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let index = name[prefix.len()..].parse::<usize>().ok();
        let declared = self.scopes.iter().rev().find_map(|scope| {
            let member = index.and_then(|index| scope.families.get(prefix)?.clone().nth(index));
            member.map(Operand::Register).or_else(|| scope.names.get(name).cloned())
        });
        let module = self.module;
        declared
            .or_else(|| {
                module.globals.get(name).map(|global| Operand::Variable(Space::Global, global.address))
            })
            .or_else(|| module.shared.get(name).map(|&variable| self.shared_variable(variable)))
            .or_else(|| name.starts_with('%').then_some(Operand::Special(name)))
            .or_else(|| (name == "WARP_SZ").then_some(Operand::Immediate(32)))
            .ok_or_else(|| Status::InvalidPtx.because(format_args!("`{name}` is not declared")))
    }
}
