//! Works out, while a model loads, the small tensors that decide its shapes.
//!
//! `Shape`, `Gather`, `Concat` and the rest are imported as ordinary nodes. When an operator needs
//! the value of one, the primitives behind it are evaluated here, on arrays of [`Item`]. An element that only a run
//! can tell stays unknown, and the others are still worked out. If it is needed as a size, it becomes a derived one.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fusegraph_codegen::ir::BinaryOp;
use ndarray::{ArrayD, Axis, IxDyn};
use rustc_hash::FxHashMap;

use super::algebra::{Algebra, Element, Item};
use crate::error::{Result, error};
use crate::graph::{Graph, Map, Node, NodeData, NodeId, Op, View, arithmetic};
use crate::tensor::{DType, Dim, Number};

/// The maximum number of elements that one evaluation may hold in all. More is data, not shape arithmetic.
const MAX_ELEMENTS: usize = 1 << 16;
/// The same, where the value only saves work and the model can do without it.
const MAX_OPTIONAL_ELEMENTS: usize = 1 << 10;
/// The maximum number of elements of one tensor that depend on named sizes. Each costs far more than a number.
const MAX_EXPRESSIONS: usize = 1 << 8;
/// Values of up to this many elements are kept, so that a long chain of them is worked out once.
const KEPT_ELEMENTS: usize = 32;

/// A named size or an input that can be pinned to its value in the caller's examples.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pin {
    Size(Arc<str>),
    Value(Arc<str>),
}

type Values = FxHashMap<NodeId, ArrayD<Item>>;

/// The elements that have been read as sizes, and those sizes.
pub type Derived = FxHashMap<Element, Dim>;

/// Evaluates nodes of one graph.
#[derive(Default)]
pub struct Evaluator {
    kept: RefCell<Values>,
    derived: RefCell<Derived>,
}

impl Evaluator {
    /// The elements of `node` in row-major order.
    pub fn evaluate(&self, node: Node<'_>) -> Result<Vec<Item>> {
        node.graph().check()?;
        self.evaluate_within(node, MAX_ELEMENTS).ok_or_else(|| {
            error!(
                Unsupported,
                "a list of sizes or axes whose length is not fixed, or is over {MAX_ELEMENTS}"
            )
        })
    }

    /// As [`Self::evaluate`], as far as that takes little work.
    pub fn try_evaluate(&self, node: Node<'_>) -> Option<Vec<Item>> {
        // What failed to be built has no value.
        node.graph().check().ok().and_then(|()| self.evaluate_within(node, MAX_OPTIONAL_ELEMENTS))
    }

    fn evaluate_within(&self, node: Node<'_>, limit: usize) -> Option<Vec<Item>> {
        let (algebra, kept, mut large) =
            (Algebra(node.graph()), &mut *self.kept.borrow_mut(), Values::default());
        for (id, (data, shape)) in ancestry(node, kept, limit) {
            let operands = data
                .operands
                .iter()
                .map(|id| kept.get(id).or_else(|| large.get(id)))
                .collect::<Option<Vec<_>>>();
            let value = operands.and_then(|operands| primitive(algebra, &data, IxDyn(&shape), &operands));
            let is_cheap = |value: &ArrayD<Item>| {
                value.iter().filter(|it| matches!(it, Item::Fraction(..))).count() <= MAX_EXPRESSIONS
            };
            let mut value =
                value.filter(is_cheap).unwrap_or_else(|| ArrayD::from_elem(shape, Item::Unknown(None)));
            let mut is_final = value.len() <= KEPT_ELEMENTS;
            for (place, item) in value.iter_mut().enumerate() {
                if let Item::Unknown(element) = item {
                    let size = self.derived.borrow().get(element.get_or_insert((id, place))).copied();
                    // A larger limit might have told.
                    is_final &= limit == MAX_ELEMENTS;
                    *item = size.map_or(*item, Item::from);
                }
            }
            if is_final { &mut *kept } else { &mut large }.insert(id, value);
        }
        Some(kept.get(&node.id).or_else(|| large.get(&node.id))?.iter().copied().collect())
    }

    /// An element of an `I64` node as a derived size. Unless it `may_be_negative`, a run fails if it is.
    pub fn derive(&self, graph: &Graph, element: Element, may_be_negative: bool) -> Dim {
        let mut derived = self.derived.borrow_mut();
        *derived.entry(element).or_insert_with(|| {
            self.kept.borrow_mut().retain(|_, value| !value.iter().any(|it| matches!(it, Item::Unknown(_))));
            let value = scalar(graph, element);
            if may_be_negative {
                value.maximum(0).to_dim() - (-value).maximum(0).to_dim()
            } else {
                value.to_dim()
            }
        })
    }

    pub fn derived(&self) -> Derived {
        self.derived.borrow().clone()
    }

    /// Goes back to an earlier [state](Self::derived), as when a branch ends and takes its sizes and guards along.
    pub fn reset(&self, derived: &Derived) {
        self.kept.borrow_mut().clear();
        self.derived.borrow_mut().clone_from(derived);
    }

    /// What would have to be pinned for `size` to be a number.
    pub fn pins_of_size(&self, graph: &Graph, size: Dim) -> Vec<Pin> {
        let (names, derived) = (size.names(), self.derived.borrow());
        let sources = derived.iter().filter(|(_, size)| size.names().iter().any(|name| names.contains(name)));
        let through_data = sources.flat_map(|(&(id, _), _)| pins(graph.at(id))).collect::<BTreeSet<_>>();
        let own = names.iter().filter(|name| !graph.is_derived_since(Dim::named(name), 0));
        own.cloned().map(Pin::Size).chain(through_data).collect()
    }
}

/// An element as an `I64` scalar.
pub fn scalar(graph: &Graph, (id, place): Element) -> Node<'_> {
    graph.at(id).reshape([-1]).slice(0, place..=place).reshape(()).cast(DType::I64)
}

/// `root` and the nodes that it is computed from, with their shapes. It stops at those that are `kept`, at those
/// whose shapes are not fixed, and when they have `limit` elements in all.
fn ancestry(root: Node<'_>, kept: &Values, limit: usize) -> BTreeMap<NodeId, (NodeData, Vec<usize>)> {
    let store = root.graph().store();
    let (mut found, mut room, mut pending) = (BTreeMap::new(), limit, vec![root.id]);
    while let Some(id) = pending.pop() {
        let data = &store.dag[id];
        let shape = data
            .shape
            .known()
            .filter(|_| !kept.contains_key(&id) && !found.contains_key(&id) && !data.op.has_results());
        let elements =
            |shape: &Vec<usize>| shape.iter().fold(1_usize, |count, &size| count.saturating_mul(size.max(1)));
        if let Some(shape) = shape.filter(|shape| elements(shape) <= room) {
            room -= elements(&shape);
            pending.extend(data.operands.iter().filter(|_| {
                !matches!(data.op, Op::MatMul | Op::Conv(_) | Op::Carry { .. } | Op::Element(_))
            }));
            found.insert(id, (data.clone(), shape));
        }
    }
    found
}

/// What would have to be pinned for all of `root` to be numbers. It is empty if it is computed from much data.
pub fn pins(root: Node<'_>) -> Vec<Pin> {
    let store = root.graph().store();
    let (mut values, mut sizes, mut elements) = (Vec::new(), Vec::new(), 0_usize);
    let (mut seen, mut pending) = (BTreeSet::from([root.id]), vec![root.id]);
    while let Some(id) = pending.pop() {
        let data = &store.dag[id];
        if let Op::Input(number) = data.op {
            values.push(Pin::Value(store.dag.inputs[number].name.clone()));
            continue;
        }
        sizes.extend(data.names().into_iter().map(Pin::Size));
        elements = elements
            .saturating_add(data.shape.known().unwrap_or_default().iter().map(|&size| size.max(1)).product());
        if elements > MAX_ELEMENTS
            || data.op.has_results()
            || matches!(data.op, Op::MatMul | Op::Conv(_) | Op::Parameter)
        {
            return Vec::new();
        }
        pending.extend(data.operands.iter().filter(|&&operand| seen.insert(operand)));
    }
    // An input's value brings its shape along, so sizes are pinned only if that is not enough.
    if values.is_empty() { sizes } else { values }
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
            None => Some(Item::Unknown(None)),
        }),
        &Op::Scatter(axis, None) => {
            let mut values = operands[0].clone();
            for (mut index, position) in operands[1].indexed_iter() {
                let (update, place) = (operands[2][&index], position.size()?.known()?);
                index[axis] = (place + i64::from(place < 0) * shape[axis] as i64).try_into().ok()?;
                *values.get_mut(index)? = update;
            }
            Some(values)
        }
        &Op::TopK { axis, largest } => {
            let mut ranks = ArrayD::from_elem(shape.clone(), Item::Unknown(None));
            for (mut best, line) in ranks.lanes_mut(Axis(axis)).into_iter().zip(operands[0].lanes(Axis(axis)))
            {
                let values = line.iter().map(|item| item.size()?.known()).collect::<Option<Vec<_>>>()?;
                let mut order = Vec::from_iter(0..values.len());
                order.sort_by_key(|&place| if largest { !values[place] } else { values[place] });
                best.iter_mut().zip(order).for_each(|(rank, place)| *rank = Dim::from(place).into());
            }
            Some(ranks)
        }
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
