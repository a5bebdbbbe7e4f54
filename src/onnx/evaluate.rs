//! Works out, while a model loads, the small tensors that decide its shapes.
//!
//! `Shape`, `Gather`, `Concat` and the rest are imported as ordinary nodes. When an operator needs
//! the value of one, the primitives behind it are evaluated here, on arrays of [`Item`].

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use fusegraph_codegen::ir::BinaryOp;
use ndarray::{ArrayD, Axis, IxDyn};
use rustc_hash::FxHashMap;

use super::algebra::{Algebra, Item};
use crate::graph::{Map, Node, NodeData, NodeId, Op, View, arithmetic};
use crate::tensor::{Dim, Number};

/// The maximum number of elements that one evaluation may hold in all. More is data, not shape arithmetic.
const MAX_ELEMENTS: usize = 1 << 16;
/// The same, where the value only saves work and the model can do without it.
const MAX_OPTIONAL_ELEMENTS: usize = 1 << 10;
/// The maximum number of elements of one tensor that depend on named sizes. Each costs far more than a number.
const MAX_EXPRESSIONS: usize = 1 << 8;
/// Values of up to this many elements are kept, so that a long chain of them is worked out once.
const KEPT_ELEMENTS: usize = 32;

/// A named size or an input that can be pinned to its value in the caller's examples.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Pin {
    Size(Arc<str>),
    Value(Arc<str>),
}

/// The unresolved dependencies of a tensor's value. If `pins` is empty, pinning cannot resolve it.
#[derive(Default)]
pub struct Unresolved {
    pub pins: Vec<Pin>,
}

impl Unresolved {
    pub fn sizes(size: Dim) -> Self {
        Self { pins: size.names().into_iter().map(Pin::Size).collect() }
    }
}

impl fmt::Display for Unresolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pins.first() {
            Some(Pin::Size(name)) => {
                write!(f, "a shape or a choice that needs the size {name:?} to be pinned")
            }
            Some(Pin::Value(name)) => {
                write!(f, "a shape or a choice that needs an example of the input {name:?}")
            }
            None => f.write_str("a shape or a choice that is computed from data"),
        }
    }
}

type Values = FxHashMap<NodeId, ArrayD<Item>>;

/// Evaluates nodes of one graph.
#[derive(Default)]
pub struct Evaluator {
    kept: RefCell<Values>,
}

impl Evaluator {
    /// The elements of `node` in row-major order.
    pub fn evaluate(&self, node: Node<'_>) -> Result<Vec<Item>, Unresolved> {
        self.evaluate_within(node, MAX_ELEMENTS)
    }

    /// As [`Self::evaluate`], if that takes little work.
    pub fn try_evaluate(&self, node: Node<'_>) -> Option<Vec<Item>> {
        self.evaluate_within(node, MAX_OPTIONAL_ELEMENTS).ok()
    }

    fn evaluate_within(&self, node: Node<'_>, limit: usize) -> Result<Vec<Item>, Unresolved> {
        // What failed to be built has no value.
        node.graph().check().map_err(|_| Unresolved::default())?;
        let (algebra, kept, mut large) =
            (Algebra(node.graph()), &mut *self.kept.borrow_mut(), Values::default());
        for (id, (data, shape)) in ancestry(node, kept, limit)? {
            let operands: Vec<_> =
                data.operands.iter().map(|id| kept.get(id).unwrap_or_else(|| &large[id])).collect();
            let value =
                primitive(algebra, &data, IxDyn(&shape), &operands).ok_or_else(Unresolved::default)?;
            let mut expressions = value.iter().filter(|item| !matches!(item, Item::Number(_)));
            if let Some(excess) = expressions.nth(MAX_EXPRESSIONS) {
                return Err(Unresolved::sizes(excess.blocking_size()));
            }
            if value.len() <= KEPT_ELEMENTS { &mut *kept } else { &mut large }.insert(id, value);
        }
        Ok(kept.get(&node.id).unwrap_or_else(|| &large[&node.id]).iter().copied().collect())
    }
}

/// `root` and all that it is computed from but what is `kept`, with their shapes, if they have at most
/// `limit` elements and read no input.
fn ancestry(
    root: Node<'_>,
    kept: &Values,
    limit: usize,
) -> Result<BTreeMap<NodeId, (NodeData, Vec<usize>)>, Unresolved> {
    let store = root.graph().store();
    let (mut found, mut unresolved, mut elements) = (BTreeMap::new(), Unresolved::default(), 0_usize);
    let (mut seen, mut pending) = (BTreeSet::from([root.id]), vec![root.id]);
    while let Some(id) = pending.pop() {
        if kept.contains_key(&id) {
            continue;
        }
        let data = &store.dag[id];
        if let Op::Input(number) = data.op {
            unresolved.pins.push(Pin::Value(store.dag.inputs[number].name.clone()));
            continue;
        }
        let start = if let Op::View(View::Slice { start, .. } | View::Pad { before: start, .. }) = data.op {
            start
        } else {
            Dim::ZERO
        };
        let names = data.shape.iter().chain([&start]).flat_map(|size| size.names());
        unresolved.pins.extend(names.map(Pin::Size));
        let shape = data.shape.known().unwrap_or_default();
        elements = elements.saturating_add(shape.iter().map(|&size| size.max(1)).product());
        if elements > limit {
            return Err(Unresolved::default());
        }
        pending.extend(data.operands.iter().filter(|&&operand| seen.insert(operand)));
        found.insert(id, (data.clone(), shape));
    }
    // An input's value brings its shape along, so sizes are pinned only if that is not enough.
    if unresolved.pins.iter().any(|pin| matches!(pin, Pin::Value(_))) {
        unresolved.pins.retain(|pin| matches!(pin, Pin::Value(_)));
    }
    if unresolved.pins.is_empty() { Ok(found) } else { Err(unresolved) }
}

/// The value of one node, if its op is one that shape arithmetic uses.
fn primitive(
    algebra: Algebra<'_>,
    node: &NodeData,
    shape: IxDyn,
    operands: &[&ArrayD<Item>],
) -> Option<ArrayD<Item>> {
    let (dtype, item) = (node.dtype, |scalar| Some(Item::Number(arithmetic::number(scalar))));
    let each = |element: &dyn Fn(IxDyn) -> Option<Item>| {
        let elements = ndarray::indices(shape.clone()).into_iter().map(element).collect::<Option<_>>()?;
        ArrayD::from_shape_vec(shape.clone(), elements).ok()
    };
    // The first operand's element at `index`, but at `place` along one axis.
    let moved = |mut index: IxDyn, axis: usize, place: i64| {
        index[axis] = place.try_into().ok()?;
        operands[0].get(index).copied()
    };
    match &node.op {
        Op::Constant(constant) => {
            let items = constant.0.to_host().ok()?.numbers().ok()?.map(Item::Number).collect();
            ArrayD::from_shape_vec(shape, items).ok()
        }
        Op::Literal(scalar) => each(&|_| item(*scalar)),
        Op::Size(size) => each(&|_| Some(Item::from(*size))),
        Op::Iota => each(&|index| Some(Item::Number(Number::Integer(index[0] as i128)))),
        Op::Map(map) => each(&|index| {
            let operand = |number: usize| operands[number][&index];
            Some(match *map {
                Map::Unary(op) => algebra.unary(op, operand(0), dtype),
                Map::Binary(op) => algebra.binary(op, operand(0), operand(1), dtype),
                Map::Select => algebra.select(operand(0), operand(1), operand(2), dtype),
                Map::Cast => algebra.cast(operand(0), dtype),
            })
        }),
        Op::View(View::Reshape) => Some(operands[0].to_shape(shape).ok()?.into_owned()),
        Op::View(View::Permute(order)) => Some(operands[0].clone().permuted_axes(&order[..])),
        Op::View(View::Expand) => Some(operands[0].broadcast(shape)?.to_owned()),
        &Op::View(View::Slice { axis, start, step }) => {
            each(&|index| moved(index.clone(), axis, start.known()? + index[axis] as i64 * step))
        }
        &Op::View(View::Pad { axis, before, value }) => each(&|index| {
            moved(index.clone(), axis, (Dim::from(index[axis]) - before).known()?).or_else(|| item(value))
        }),
        &Op::Concat(axis) => ndarray::concatenate(
            Axis(axis),
            &operands.iter().map(|operand| operand.view()).collect::<Vec<_>>(),
        )
        .ok(),
        &Op::Gather(axis) => each(&|index| match operands[1][&index].size().and_then(Dim::known) {
            Some(place @ ..0) => moved(index, axis, place + operands[0].len_of(Axis(axis)) as i64),
            Some(place) => moved(index, axis, place),
            None => Some(Item::Unknown(operands[1][&index].blocking_size())),
        }),
        Op::Reduce(op, axes) => each(&|index| {
            let mut group = operands[0].view();
            for axis in (0..group.ndim()).filter(|axis| !axes.contains(axis)) {
                group.collapse_axis(Axis(axis), index[axis]);
            }
            let mut items = group.iter().copied();
            let first = items.next().or_else(|| item(op.identity(dtype.widened())))?;
            Some(items.fold(first, |a, b| algebra.binary(op.combiner(), a, b, dtype)))
        }),
        &Op::CumSum(axis) => {
            let mut sums = operands[0].clone();
            sums.accumulate_axis_inplace(Axis(axis), |&before, sum| {
                *sum = algebra.binary(BinaryOp::Add, before, *sum, dtype);
            });
            Some(sums)
        }
        _ => None,
    }
}
