//! A launch plan as C: the parts of the launcher that differ from graph to graph.
//!
//! Tensors and sizes go by number. The user's names for them appear only as escaped string literals.

use fusegraph_codegen::cuda::Operation;
use rustc_hash::FxHashMap;

use super::{Contents, Exposed, prefixed};
use crate::backend::cuda::plan::{Argument, Function, TensorMap, Variant};
use crate::backend::formula::Expr;
use crate::backend::plan::{Base, Launch, Pointer};
use crate::fuse::Motion;
use crate::schedule::Step;
use crate::tensor::Dim;

const INDENT: &str = "    ";
/// A call's arguments go on to another line after this column.
const LINE_WIDTH: usize = 110;

pub(super) struct Launcher<'a>(pub &'a Contents<'a>);

impl Launcher<'_> {
    /// `model_launcher.h`.
    pub fn header(&self) -> String {
        let Contents { prefix, signature, inputs, outputs, .. } = self.0;
        let sizes = signature.env.0.values().enumerate().map(|(number, range)| match *range.end() {
            i64::MAX => format!("sizes[{number}] is {} or more", range.start()),
            max => format!("sizes[{number}] is from {} to {max}", range.start()),
        });
        let inputs_listed = inputs.iter().enumerate().map(|(number, input)| {
            let role = if input.state.is_some() { ", a state" } else { "" };
            format!("inputs[{number}] is {}{role}", self.layout(input))
        });
        let outputs_listed = outputs.iter().enumerate().map(|(number, output)| {
            let role = output.state.map(|input| format!(", the new value of inputs[{input}]"));
            let sharing = if output.is_in_place { ", which it may be" } else { "" };
            format!("outputs[{number}] is {}{}{sharing}", self.layout(output), role.unwrap_or_default())
        });
        let interface = sizes.chain(inputs_listed).chain(outputs_listed).map(|line| format!(" *     {line}"));
        let counts = [
            ("MODEL_SIZE_COUNT", signature.env.0.len()),
            ("MODEL_INPUT_COUNT", inputs.len()),
            ("MODEL_OUTPUT_COUNT", outputs.len()),
        ];
        let header = include_str!("c/launcher.h").replace("@COUNTS@", &enumerators(counts));
        prefixed(&header, prefix).replace("@INTERFACE@", &joined(interface, "\n"))
    }

    /// A tensor's type and shape, for a comment.
    fn layout(&self, Exposed { port, .. }: &Exposed<'_>) -> String {
        let numbered = |name: &str| Some(Dim::named(&format!("sizes[{}]", self.size_number(name)?)));
        format!("{}[{}]", port.dtype, joined(port.shape.iter().map(|size| size.substitute(&numbered)), ", "))
    }

    fn size_number(&self, name: &str) -> Option<usize> {
        self.0.signature.env.0.keys().position(|other| **other == *name)
    }

    fn ports(&self) -> impl Iterator<Item = &Exposed<'_>> {
        self.0.inputs.iter().chain(&self.0.outputs)
    }

    /// `model_plan.h`.
    pub fn plan(&self) -> String {
        let plan = &self.0.lowered.plan;
        let calls = || plan.variants.iter().flatten().flat_map(|it| &it.calls);
        let can_fail = calls().any(|call| call.can_fail());
        let counts = [
            ("FUNCTION_COUNT", plan.functions.len()),
            ("VALUE_COUNT", plan.run.formulas.len()),
            ("EXTENT_COUNT", self.ports().map(|tensor| tensor.shape.len()).sum()),
            ("MOST_ARGUMENTS", calls().map(|call| call.arguments.len()).max().unwrap_or(0)),
            ("MOST_MAPS", calls().map(|call| call.maps.len()).max().unwrap_or(0)),
            ("CAN_FAIL", can_fail.into()),
        ];
        let mut code = Code::default();
        self.tables(&mut code);
        code.line("");
        code.line("/* Works out every number that depends on the sizes. */");
        code.block("static void evaluate(Run *run, const int64_t *sizes)", |code| self.evaluate(code));
        code.line("");
        code.block("static void enqueue(Run *run)", |code| {
            code.line("const int64_t *v = run->values;");
            code.line("(void)v;");
            let names = self.0.kernels.iter().map(|kernel| (kernel.launch, kernel.name.as_str())).collect();
            plan.run.tasks.iter().for_each(|task| self.step(code, &task.step, &names));
        });
        // The user's names go in last, so that nothing in them is taken for a place to fill.
        prefixed(include_str!("c/plan.h"), self.0.prefix)
            .replace("@COUNTS@", &enumerators(counts))
            .replace("@PLAN@", code.text.trim_end())
    }

    fn tables(&self, code: &mut Code) {
        code.line(format_args!("static const size_t WEIGHT_BYTES = {};", self.0.weight_bytes));
        let names = self.0.signature.env.0.keys().map(|name| literal(name));
        code.table("char *const SIZE_NAMES", names, "NULL");

        let mut extents = 0;
        let ports = self.ports().map(|Exposed { port, shape, state, is_in_place }| {
            let (name, dtype, axes, first) = (literal(port.name()), port.dtype, shape.len(), extents);
            let updates = state.filter(|_| *is_in_place).map_or(-1, |input| input as isize);
            extents += axes;
            format!("{{{name}, \"{dtype}\", {}, {axes}, {first}, {updates}}}", dtype.size())
        });
        code.table("Port PORTS", ports, "{0}");

        let functions = self.0.lowered.plan.functions.iter().enumerate().map(|(number, function)| {
            let Function { name, threads, shared_bytes, blocks_per_sm, .. } = function;
            format!("[{number}] = {{\"{name}\", {threads}, {shared_bytes}, {}}}", blocks_per_sm.unwrap_or(0))
        });
        code.table("Function FUNCTIONS", functions, "{0}");
    }

    fn evaluate(&self, code: &mut Code) {
        let plan = &self.0.lowered.plan.run;
        code.line("int64_t *v = run->values;");
        code.line("(void)v, (void)sizes;");
        for (number, range) in self.0.signature.env.0.values().enumerate() {
            let max = Some(*range.end()).filter(|&max| max < i64::MAX);
            let max = max.map(|max| format!(" && sizes[{number}] <= {max}")).unwrap_or_default();
            code.line(format_args!("require(run, sizes[{number}] >= {}{max});", range.start()));
        }
        for (number, formula) in plan.formulas.iter().enumerate() {
            let value = match formula.parts() {
                Ok((operation, a, b)) => arithmetic(operation, &integer(a), &integer(b)),
                Err(name) => match self.size_number(name) {
                    Some(size) => format!("sizes[{size}]"),
                    // No input gives this size, so no run can be made.
                    None => "require(run, false)".to_owned(),
                },
            };
            code.line(format_args!("v[{number}] = {value};"));
        }
        for [smaller, larger] in self.0.guards.iter().filter(|[a, b]| a != b).map(|pair| pair.map(integer)) {
            code.line(format_args!("require(run, {smaller} <= {larger});"));
        }
        for (number, &extent) in self.ports().flat_map(|tensor| &tensor.shape).enumerate() {
            code.line(format_args!("run->extents[{number}] = {};", integer(extent)));
        }
        code.line(format_args!("run->buffer_bytes = {};", integer(plan.workspace_bytes)));
    }

    /// `names` has the name of each launch.
    fn step(&self, code: &mut Code, step: &Step, names: &FxHashMap<usize, &str>) {
        code.line("");
        match *step {
            Step::Launch(launch) => {
                code.line(format_args!("/* {} */", names[&launch]));
                self.launch(code, launch);
            }
            Step::Loop(scope, ref body) => {
                let (step, steps) = (format!("step{scope}"), integer(self.0.lowered.plan.run.loops[scope]));
                let head = format!("for (int64_t {step} = 0; {step} < steps(run, {steps}); {step}++)");
                code.block(&head, |code| body.iter().for_each(|step| self.step(code, step, names)));
            }
        }
    }

    fn launch(&self, code: &mut Code, number: usize) {
        let (launch, variants) =
            (&self.0.lowered.plan.run.launches[number], &self.0.lowered.plan.variants[number]);
        if let [only] = &variants[..] {
            return self.calls(code, launch, only);
        }
        for (number, variant) in variants.iter().enumerate() {
            let limits =
                variant.limits.iter().map(|limit| format!("{} <= {}", integer(limit.value), limit.max));
            let test = if variant.limits.is_empty() {
                String::new()
            } else {
                format!("if ({}) ", joined(limits, " && "))
            };
            code.line(format_args!("{}{test}{{", if number == 0 { "" } else { "} else " }));
            code.indented(|code| self.calls(code, launch, variant));
        }
        code.line("}");
    }

    fn calls(&self, code: &mut Code, launch: &Launch, variant: &Variant) {
        for call in &variant.calls {
            call.maps.iter().for_each(|map| self.map(code, launch, map));
            let mut line = format!("CALL({}, {}", call.function, integer(call.blocks));
            for argument in &call.arguments {
                let argument = match *argument {
                    Argument::Pointer(pointer) => self.pointer(&launch.pointers[pointer]),
                    Argument::Int32(value) | Argument::Int64(value) => integer(value),
                    Argument::FailureFlag => "failure_flag(run)".to_owned(),
                    Argument::Scratch => format!("scratch(run, {})", integer(variant.scratch_bytes)),
                };
                if code.depth * INDENT.len() + line.len() + argument.len() > LINE_WIDTH {
                    code.line(format_args!("{line},"));
                    line = format!("     {argument}");
                } else {
                    line = format!("{line}, {argument}");
                }
            }
            code.line(format_args!("{line});"));
        }
    }

    fn map(&self, code: &mut Code, launch: &Launch, map: &TensorMap) {
        let TensorMap { axes, box_dims: [length, rows], windows, .. } = map;
        let rank = axes.len();
        let axes = joined(axes.iter().map(|axis| format!("{{{}}}", joined(axis.map(integer), ", "))), ", ");
        let windows = windows.iter().map(|window| format!("{{{}}}", joined(window, ", ")));
        let windows = if windows.len() == 0 { "{0}".into() } else { joined(windows, ", ") };
        code.line(format_args!(
            "add_map(run, {}, {},",
            self.pointer(&launch.pointers[map.pointer]),
            integer(map.offset)
        ));
        code.line(format_args!(
            "        (TmaDescriptor){{{rank}, {{{axes}}}, {{{length}, {rows}, 1, 1, 1}}, {{{windows}}}}});"
        ));
    }

    fn pointer(&self, pointer: &Pointer) -> String {
        let start = match self.0.lowered.plan.run.buffers[pointer.buffer].base {
            Base::Input(input) => format!("input(run, {input})"),
            Base::Output(output) => format!("output(run, {output})"),
            Base::Weight(weight) => format!("weight(run, {})", self.0.weight_offsets[weight]),
            Base::Workspace(offset) => format!("buffer(run, {})", integer(offset)),
        };
        pointer.cursors.iter().fold(start, |address, cursor| {
            let (scope, stride) = (cursor.scope, integer(cursor.stride));
            match cursor.motion {
                Motion::Advance => format!("{address} + step{scope} * {stride}"),
                Motion::Current => format!("{address} + step{scope} % 2 * {stride}"),
                Motion::Next => format!("{address} + (step{scope} + 1) % 2 * {stride}"),
            }
        })
    }
}

fn arithmetic(operation: Operation, a: &str, b: &str) -> String {
    match operation {
        Operation::Sum => format!("add(run, {a}, {b})"),
        Operation::Product => format!("multiply(run, {a}, {b})"),
        Operation::Quotient => format!("divide(run, {a}, {b})"),
        Operation::Min => format!("smaller({a}, {b})"),
        Operation::Max => format!("larger({a}, {b})"),
    }
}

fn integer(value: Expr) -> String {
    match value {
        Expr::Known(i64::MIN) => "INT64_MIN".to_owned(),
        Expr::Known(value) => value.to_string(),
        Expr::Computed { formula } => format!("v[{formula}]"),
    }
}

/// A string literal in which no byte means anything to a C compiler: no quote, trigraph or comment.
fn literal(text: &str) -> String {
    let bytes = text.bytes().map(|byte| match byte {
        b' ' | b'_' | b'.' | b'-' | b':' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{}\"", joined(bytes, ""))
}

fn enumerators<const N: usize>(values: [(&str, usize); N]) -> String {
    joined(values.map(|(name, value)| format!("{INDENT}{name} = {value},")), "\n")
}

fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Indented lines of C.
#[derive(Default)]
struct Code {
    text: String,
    depth: usize,
}

impl Code {
    fn line(&mut self, line: impl std::fmt::Display) {
        let line = format!("{}{line}", INDENT.repeat(self.depth));
        self.text.extend([line.trim_end(), "\n"]);
    }

    fn indented(&mut self, body: impl FnOnce(&mut Self)) {
        self.depth += 1;
        body(self);
        self.depth -= 1;
    }

    fn block(&mut self, head: &str, body: impl FnOnce(&mut Self)) {
        self.line(format_args!("{head} {{"));
        self.indented(body);
        self.line("}");
    }

    /// A constant array. C has no empty ones, so one with no rows gets `filler`.
    fn table(&mut self, declarator: &str, rows: impl Iterator<Item = String>, filler: &str) {
        let mut rows = rows.peekable();
        let filler = rows.peek().is_none().then(|| filler.to_owned());
        self.line("");
        self.line(format_args!("static const {declarator}[] = {{"));
        self.indented(|code| rows.chain(filler).for_each(|row| code.line(format_args!("{row},"))));
        self.line("};");
    }
}
