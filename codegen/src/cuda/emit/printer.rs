//! Writes indented C++: a kernel's signature, its axes and its index expressions.
//!
//! Buffers are `in0` or `out1` by their numbers, parameters `p0`, axes `i0` and values `v0`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

use crate::cuda::config::Geometry;
use crate::cuda::vector::{Vector, width};
use crate::ir::{Atom, AxisSet, Index, Kernel, KernelKind, Role, Size};

/// Longer lines of a comment are wrapped.
const COMMENT_WIDTH: usize = 100;

pub(crate) struct Printer<'k> {
    pub kernel: &'k Kernel,
    pub variation: Vec<AxisSet>,
    text: String,
    depth: usize,
    /// The parameters that the text so far divides by.
    divisors: RefCell<BTreeSet<usize>>,
}

/// Writes one line, given as a format string.
macro_rules! emit {
    ($printer:expr, $($format:tt)+) => {{
        let line = format!($($format)+);
        $printer.line(&line)
    }};
}
pub(crate) use emit;

impl<'k> Printer<'k> {
    pub fn new(kernel: &'k Kernel) -> Self {
        Self {
            kernel,
            variation: kernel.variation(),
            text: String::new(),
            depth: 0,
            divisors: RefCell::default(),
        }
    }

    pub fn finish(self) -> String {
        self.text
    }

    pub fn line(&mut self, line: &str) {
        self.text.extend(std::iter::repeat_n("    ", self.depth).chain([line, "\n"]));
    }

    /// Writes `head {`, what `inside` writes, and `tail`, which closes the brace.
    pub fn enclose(&mut self, head: impl Display, tail: &str, inside: impl FnOnce(&mut Self)) {
        self.line(format!("{head} {{").trim_start());
        self.depth += 1;
        inside(self);
        self.depth -= 1;
        self.line(tail);
    }

    pub fn block(&mut self, head: impl Display, inside: impl FnOnce(&mut Self)) {
        self.enclose(head, "}", inside);
    }

    /// Keeps what `inside` defines from the code that follows.
    pub fn scope(&mut self, inside: impl FnOnce(&mut Self)) {
        self.enclose("", "}", inside);
    }

    /// Defines `name` as a function of `parameters`.
    pub fn lambda(&mut self, name: &str, parameters: &str, inside: impl FnOnce(&mut Self)) {
        self.enclose(format_args!("const auto {name} = [=]({parameters})"), "};", inside);
    }

    /// Lists the ops. Their names come from users' models, so only characters that can neither end
    /// a comment nor continue it on the next line are kept.
    pub fn comment(&mut self, ops: &[impl AsRef<str>]) {
        let harmless = |c: char| if c.is_ascii_alphanumeric() || " _.:-+/()[]".contains(c) { c } else { '_' };
        let mut line = String::from("// Fuses:");
        for (number, op) in ops.iter().enumerate() {
            let name: String = op.as_ref().chars().take(COMMENT_WIDTH).map(harmless).collect();
            if number > 0 && line.len() + name.len() > COMMENT_WIDTH {
                self.line(&std::mem::replace(&mut line, "//".into()));
            }
            line.extend([" ", &name, if number + 1 < ops.len() { "," } else { "." }]);
        }
        self.line(&line);
    }

    /// With PDL, the previous kernel may still write this one's inputs after it starts, so no pointer is
    /// `__restrict__`. Even on outputs alone, that lets the compiler hoist loads above the wait.
    pub fn function(
        &mut self,
        name: &str,
        geometry: &Geometry,
        index64: bool,
        pdl: bool,
        inside: impl FnOnce(&mut Self),
    ) {
        let index = if index64 { "i64" } else { "i32" };
        let buffers = self.kernel.buffers.iter().enumerate().map(|(number, buffer)| {
            let constness = if buffer.written { "" } else { "const " };
            // In a scatter, threads read and write what others wrote.
            let is_shared = buffer.written && matches!(self.kernel.kind, KernelKind::Scatter(_));
            let promise = if pdl || is_shared { "" } else { " __restrict__" };
            format!("{constness}{}*{promise} {}", buffer.dtype, self.buffer(number))
        });
        let mut arguments: Vec<String> = buffers.collect();
        arguments.extend((0..self.kernel.params.len()).map(|param| format!("{index} p{param}")));
        arguments.extend(
            (self.kernel.lookups() > 0).then(|| "u32* failed, i64* bad_indices, i32 first_site".into()),
        );
        arguments.extend(self.kernel.in_place_loads().next().map(|_| "const u32* failed".into()));
        arguments.extend((geometry.passes > 1).then(|| "u64* partials, i32 pass".into()));
        let maps = 0..geometry.maps.len();
        arguments
            .extend(maps.clone().map(|map| format!("const __grid_constant__ TensorMap tensor_map{map}")));
        // A minimum of one block per SM stops the compiler from spilling to raise occupancy.
        let (threads, blocks_per_sm) = (geometry.threads, if index64 { 1 } else { geometry.blocks_per_sm });
        emit!(self, "extern \"C\" __global__ void __launch_bounds__({threads}, {blocks_per_sm}) {name}(");
        emit!(self, "    {}", arguments.join(",\n    "));
        self.block(")", |printer| {
            emit!(printer, "using Index = {index};");
            maps.for_each(|map| emit!(printer, "const TensorMap* const map{map} = &tensor_map{map};"));
            let head = std::mem::take(&mut printer.text);
            inside(printer);
            let rest = std::mem::replace(&mut printer.text, head);
            for param in printer.divisors.take() {
                emit!(printer, "const Divisor<Index> by_p{param}(p{param});");
            }
            printer.text += &rest;
        });
    }

    /// A parameter with its reciprocal, which the kernel works out first so that no loop divides.
    pub fn divisor(&self, param: usize) -> String {
        self.divisors.borrow_mut().insert(param);
        format!("by_p{param}")
    }

    pub fn buffer(&self, buffer: usize) -> String {
        format!("{}{buffer}", if self.kernel.buffers[buffer].written { "out" } else { "in" })
    }

    /// The number of points along the axes that have one of `roles`.
    pub fn points(&self, roles: &[Role]) -> String {
        self.points_along(&self.kernel.axes_among(roles))
    }

    pub fn points_along(&self, axes: &[usize]) -> String {
        let extents = axes.iter().map(|&axis| self.kernel.axes[axis].extent);
        let fixed = extents.clone().filter_map(Size::fixed).fold(1, i64::saturating_mul);
        let mut factors: Vec<String> = extents.filter(|extent| extent.fixed().is_none()).map(size).collect();
        if fixed != 1 || factors.is_empty() {
            factors.push(fixed.to_string());
        }
        factors.join(" * ")
    }

    /// The number of vectors that cover those points.
    pub fn vectors(&self, roles: &[Role], vector: Option<Vector>) -> String {
        match width(vector) {
            1 => self.points(roles),
            width => format!("{} / {width}", self.points(roles)),
        }
    }

    /// Loops in order over the axes that have `role`.
    pub fn for_each_point(&mut self, role: Role, inside: impl FnOnce(&mut Self)) {
        let points = self.points(&[role]);
        self.block(format_args!("for (Index step = 0; step < {points}; ++step)"), |printer| {
            printer.line("Index position = step;");
            printer.unravel("position", &[role], None);
            inside(printer);
        });
    }

    /// Defines the axes that have one of `roles` from the variable `position`, which it uses up.
    /// That counts points, or vectors along the last of the axes.
    pub fn unravel(&mut self, position: &str, roles: &[Role], vector: Option<Vector>) {
        self.unravel_axes(position, &self.kernel.axes_among(roles), vector);
    }

    /// As [`Self::unravel`], for any axes, slowest first.
    pub fn unravel_axes(&mut self, position: &str, axes: &[usize], vector: Option<Vector>) {
        for (place, &axis) in axes.iter().enumerate().rev() {
            let width = width(vector.filter(|vector| vector.axis == axis));
            let scale = if width > 1 { format!(" * {width}") } else { String::new() };
            let along = match self.kernel.axes[axis].extent {
                _ if place == 0 => format!("{position}{scale}"),
                // Nothing runs along an empty axis, but the compiler objects to dividing by 0.
                Size::Fixed(extent) => format!("divmod({position}, {}){scale}", (extent / width).max(1)),
                Size::Param(param) => {
                    if width > 1 {
                        emit!(self, "{position} *= {width};");
                    }
                    format!("divmod({position}, {})", self.divisor(param))
                }
            };
            emit!(self, "const Index i{axis} = {along};");
        }
    }
}

pub(crate) fn size(size: Size) -> String {
    match size {
        Size::Fixed(value) => value.to_string(),
        Size::Param(param) => format!("p{param}"),
    }
}

/// The expression `ceil(extent / divisor)`, and at least one.
pub(crate) fn ceil_div(extent: Size, divisor: i64) -> String {
    match extent {
        Size::Fixed(extent) => ((extent - 1).max(0) / divisor + 1).to_string(),
        _ if divisor == 1 => size(extent),
        Size::Param(param) => format!("((p{param} - 1) / {divisor} + 1)"),
    }
}

/// An index expression; with `lanes`, at the point `lane` of that vector.
pub(crate) fn index(index: &Index, lanes: Option<Vector>) -> String {
    let term = |&(atom, stride): &(Atom, Size)| {
        let atom = match atom {
            Atom::Axis(axis) if lanes.is_some_and(|vector| vector.axis == axis) => {
                format!("(i{axis} + lane)")
            }
            Atom::Axis(axis) => format!("i{axis}"),
            Atom::Value(value) => format!("v{}", value.0),
        };
        if stride == Size::Fixed(1) { atom } else { format!("{atom} * {}", size(stride)) }
    };
    let mut terms: Vec<String> = index.terms.iter().map(term).collect();
    if index.offset != Size::Fixed(0) || terms.is_empty() {
        terms.push(size(index.offset));
    }
    terms.join(" + ").replace("+ -", "- ")
}
