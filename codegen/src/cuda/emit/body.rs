//! Prints a kernel's body and its stores, at one point or at a vector of them.

use std::collections::{BTreeMap, BTreeSet};

use super::printer::{Printer, emit, index, size};
use crate::DType;
use crate::cuda::vector::Vector;
use crate::ir::{Access, BinaryOp, Kernel, Op, Scalar, Size, Store, Type, UnaryOp, Value};

/// A part of the body to evaluate.
#[derive(Default)]
pub(crate) struct Part<'a> {
    pub vector: Option<Vector>,
    pub stores: Vec<&'a Store>,
    /// Statements to run at each point, each with the value that it uses.
    pub effects: Vec<(Value, String)>,
    /// Values that an enclosing scope has defined.
    pub defined: &'a [Value],
    /// Values that are read from these expressions instead of being computed.
    pub given: BTreeMap<Value, String>,
}

impl Part<'_> {
    fn roots(&self) -> impl Iterator<Item = Value> {
        let stored = self.stores.iter().flat_map(|store| store.target.index.values().chain([store.value]));
        stored.chain(self.effects.iter().map(|effect| effect.0))
    }

    /// The values that it must compute itself, in order.
    pub fn computed(&self, kernel: &Kernel) -> Vec<Value> {
        kernel.needed(self.roots(), |value| self.defined.contains(&value) || self.given.contains_key(&value))
    }
}

impl<'k> Printer<'k> {
    /// Prints, in order: the values that are uniform across the vector, the vector loads, a loop over the
    /// vector's lanes, and the vector stores.
    pub fn evaluate(&mut self, mut part: Part<'_>) {
        let rest = self.begin(&mut part, false);
        self.end(&part, &rest);
    }

    /// As [`Self::evaluate`], but after the loads it returns a function of `parameters` that does the rest.
    /// Only that function may use what the part is given.
    pub fn evaluate_later(&mut self, mut part: Part<'_>, parameters: &str) {
        let rest = self.begin(&mut part, true);
        self.enclose(format_args!("return [=]({parameters})"), "};", |printer| printer.end(&part, &rest));
    }

    /// Defines the uniform values and prints the vector loads. Returns the values that remain.
    fn begin(&mut self, part: &mut Part<'_>, defers_given: bool) -> Vec<Value> {
        let (mut values, roots) = (part.computed(self.kernel), part.roots().collect::<Vec<_>>());
        let (vector, given) = (part.vector, &mut part.given);
        let used = values.iter().flat_map(|value| self.kernel.body[value.0].op.operands());
        let used: BTreeSet<Value> = used.chain(roots).collect();
        values.extend(given.keys().filter(|value| used.contains(value)));
        values.sort();
        let mut rest = Vec::new();
        for value in values {
            let is_left = |operand: &Value| rest.binary_search(operand).is_ok();
            let waits =
                given.contains_key(&value) || self.kernel.body[value.0].op.operands().iter().any(is_left);
            match self.varies(value, vector) || defers_given && waits {
                true => rest.push(value),
                false => self.define(value, given.get(&value), None),
            }
        }

        let Some(Vector { width, .. }) = vector else { return rest };
        for &value in &rest {
            if let Op::Load { source, guard } = &self.kernel.body[value.0].op
                && !given.contains_key(&value)
                && self.is_whole(source, vector)
                && !guard.is_some_and(|guard| self.varies(guard, vector))
            {
                let guard = guard.map_or(String::new(), |guard| format!(", {}", name(guard)));
                emit!(
                    self,
                    "const auto loaded{} = fetch<{width}>({}{guard});",
                    value.0,
                    self.address(source)
                );
                given.insert(value, format!("widen(loaded{}[lane])", value.0));
            }
        }
        rest
    }

    /// Defines the `rest` of the values, and stores.
    fn end(&mut self, part: &Part<'_>, rest: &[Value]) {
        let &Part { vector, ref stores, ref effects, ref given, .. } = part;
        let Some(Vector { width, .. }) = vector else {
            rest.iter().for_each(|&value| self.define(value, given.get(&value), None));
            stores.iter().for_each(|store| self.store(&store.target, &name(store.value), None));
            return effects.iter().for_each(|(_, statement)| self.line(statement));
        };
        let (whole, scattered): (Vec<&Store>, Vec<_>) =
            stores.iter().partition(|store| self.is_whole(&store.target, vector));
        for (number, store) in whole.iter().enumerate() {
            emit!(self, "Pack<{}, {width}> result{number};", self.kernel.buffers[store.target.buffer].dtype);
        }
        self.line("#pragma unroll");
        self.block(format_args!("for (int lane = 0; lane < {width}; ++lane)"), |printer| {
            rest.iter().for_each(|&value| printer.define(value, given.get(&value), vector));
            for (number, store) in whole.iter().enumerate() {
                emit!(
                    printer,
                    "result{number}[lane] = {};",
                    printer.stored(&store.target, &name(store.value))
                );
            }
            scattered.iter().for_each(|store| printer.store(&store.target, &name(store.value), vector));
            effects.iter().for_each(|(_, statement)| printer.line(statement));
        });
        for (number, store) in whole.iter().enumerate() {
            emit!(self, "store({}, result{number});", self.address(&store.target));
        }
    }

    /// Evaluates `value` at one point and returns it from the enclosing function.
    pub fn evaluate_and_return(&mut self, value: Value) {
        self.evaluate(Part { effects: vec![(value, format!("return {};", name(value)))], ..Part::default() });
    }

    /// Gives `expression` as the value of each [`Op::Accumulator`].
    pub fn given_accumulator(&self, expression: &str) -> BTreeMap<Value, String> {
        let values =
            (0..self.kernel.body.len()).filter(|&value| self.kernel.body[value].op == Op::Accumulator);
        values.map(|value| (Value(value), expression.to_owned())).collect()
    }

    pub fn type_of(&self, value: Value) -> String {
        match self.kernel.body[value.0].ty {
            Type::Index => "Index".into(),
            Type::Data(dtype) => dtype.to_string(),
        }
    }

    pub fn address(&self, access: &Access) -> String {
        format!("&{}", self.element(access, None))
    }

    pub fn element(&self, access: &Access, lanes: Option<Vector>) -> String {
        format!("{}[{}]", self.buffer(access.buffer), index(&access.index, lanes))
    }

    /// The element at `source`, in the type that arithmetic on it is done in.
    pub fn loaded(&self, source: &Access, lanes: Option<Vector>) -> String {
        let (dtype, element) = (self.kernel.buffers[source.buffer].dtype, self.element(source, lanes));
        if dtype == dtype.widened() { element } else { format!("widen({element})") }
    }

    fn stored(&self, target: &Access, value: &str) -> String {
        let dtype = self.kernel.buffers[target.buffer].dtype;
        if dtype == dtype.widened() { value.to_owned() } else { format!("narrow<{dtype}>({value})") }
    }

    pub fn assignment(&self, target: &Access, value: &str, lanes: Option<Vector>) -> String {
        format!("{} = {};", self.element(target, lanes), self.stored(target, value))
    }

    pub fn store(&mut self, target: &Access, value: &str, lanes: Option<Vector>) {
        self.line(&self.assignment(target, value, lanes));
    }

    pub fn varies(&self, value: Value, vector: Option<Vector>) -> bool {
        vector.is_some_and(|vector| self.variation[value.0].contains(vector.axis))
    }

    /// The lane at which to read `value`: 0 unless it varies across the vector.
    pub fn lane_of(&self, value: Value, vector: Option<Vector>) -> &'static str {
        if self.varies(value, vector) { "lane" } else { "0" }
    }

    /// Whether one vector instruction can do the access.
    pub fn is_whole(&self, access: &Access, vector: Option<Vector>) -> bool {
        vector.is_some_and(|vector| vector.is_aligned(self.kernel, access))
            && !access.index.values().any(|value| self.varies(value, vector))
    }

    /// Whether one reciprocal of `value` would serve many points.
    fn is_shared_divisor(&self, value: Value, lanes: Option<Vector>) -> bool {
        let inst = &self.kernel.body[value.0];
        let is_shared = matches!(inst.op, Op::Constant(_)) || lanes.is_some() && !self.varies(value, lanes);
        is_shared && inst.ty == Type::Data(DType::F32)
    }

    pub fn define(&mut self, value: Value, given: Option<&String>, lanes: Option<Vector>) {
        let expression = given.cloned().unwrap_or_else(|| self.expression(value, lanes));
        emit!(self, "const {} {} = {expression};", self.type_of(value), name(value));
    }

    fn expression(&self, value: Value, lanes: Option<Vector>) -> String {
        match self.kernel.body[value.0].op {
            Op::Constant(scalar) => constant(scalar),
            Op::Load { ref source, guard: None } => self.loaded(source, lanes),
            Op::Load { ref source, guard: Some(guard) } => {
                format!("{} ? {} : {}(0)", name(guard), self.loaded(source, lanes), self.type_of(value))
            }
            Op::IndexValue(ref position) => index(position, lanes),
            Op::Quotient(ref dividend, Size::Param(param)) => {
                format!("{}.quotient({})", self.divisor(param), index(dividend, lanes))
            }
            Op::Quotient(ref dividend, divisor) => {
                format!("quotient<Index>({}, {})", index(dividend, lanes), size(divisor))
            }
            Op::InBounds(ref position, end) => {
                format!("within<Index>({}, {})", index(position, lanes), size(end))
            }
            Op::CheckedIndex { position, size: end, guard, site } => {
                let guard = guard.map_or("true".into(), name);
                let report = format!("failed, bad_indices, first_site + {site}");
                format!("lookup<Index>({}, {}, {guard}, {report})", name(position), size(end))
            }
            Op::Unary(op, a) => format!("{}({})", unary_function(op), name(a)),
            Op::Binary(BinaryOp::Div, a, b) if self.is_shared_divisor(b, lanes) => {
                format!("op::div_shared({}, {})", name(a), name(b))
            }
            Op::Binary(op, a, b) => binary(op, &name(a), &name(b)),
            Op::Select(condition, a, b) => format!("{} ? {} : {}", name(condition), name(a), name(b)),
            Op::Cast(dtype, a) => format!("op::cast<{dtype}>({})", name(a)),
            Op::Reduce(..) | Op::Accumulator => {
                unreachable!("the kind of kernel defines reductions and the accumulator")
            }
        }
    }
}

pub(crate) fn name(value: Value) -> String {
    format!("v{}", value.0)
}

/// Floats are written by their bits, with the number beside them for the reader.
pub(crate) fn constant(Scalar { dtype, bits }: Scalar) -> String {
    let unused = 64 - 8 * dtype.size();
    let signed = (bits << unused) as i64 >> unused;
    match dtype {
        DType::Bool => (bits != 0).to_string(),
        DType::F32 => format!("__uint_as_float({bits:#010x}) /* {:?} */", f32::from_bits(bits as u32)),
        DType::F64 => format!("__longlong_as_double({bits:#018x}) /* {:?} */", f64::from_bits(bits)),
        _ if signed != i64::MIN && (dtype.is_signed() || signed >= 0) => signed.to_string(),
        _ => format!("{dtype}({bits:#x})"),
    }
}

fn unary_function(op: UnaryOp) -> String {
    use UnaryOp::*;
    let name = format!("{op:?}").to_lowercase();
    match op {
        Not => "op::bit_not".into(),
        Neg | Abs | Sign | Round | Sigmoid => format!("op::{name}"),
        // These are CUDA's own functions, under their own names.
        Floor | Ceil | Sqrt | Exp | Expm1 | Log | Log1p | Erf => name,
        Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh => name,
    }
}

pub(crate) fn binary(op: BinaryOp, a: &str, b: &str) -> String {
    let spelling = binary_spelling(op);
    if op.compares() { format!("{a} {spelling} {b}") } else { format!("{spelling}({a}, {b})") }
}

/// An operator for a comparison, and a function for any other op.
pub(crate) fn binary_spelling(op: BinaryOp) -> &'static str {
    match op {
        BinaryOp::Add => "op::add",
        BinaryOp::Sub => "op::sub",
        BinaryOp::Mul => "op::mul",
        BinaryOp::Div => "op::div",
        BinaryOp::Rem => "op::rem",
        BinaryOp::Pow => "op::pow",
        BinaryOp::Max => "op::max",
        BinaryOp::Min => "op::min",
        BinaryOp::And => "op::bit_and",
        BinaryOp::Or => "op::bit_or",
        BinaryOp::Xor => "op::bit_xor",
        BinaryOp::ShiftLeft => "op::shift_left",
        BinaryOp::ShiftRight => "op::shift_right",
        BinaryOp::Equal => "==",
        BinaryOp::NotEqual => "!=",
        BinaryOp::Less => "<",
        BinaryOp::LessEqual => "<=",
    }
}
