//! `Node`: a handle to a value in a graph, and the things that can stand in for one.

use std::fmt;

use ndarray::{ArrayBase, Data, Dimension};

use super::dag::{NodeData, NodeId};
use super::op::{AxisList, Op};
use super::{Graph, rules};
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Dim, Element, Number, Shape, Tensor};

/// A value in a [`Graph`]. Its methods and operators add ops, and broadcast as NumPy does.
///
/// Axes may be negative, counting from the last. Operands must have equal types: convert with
/// [`cast`](Self::cast). Plain numbers and sizes take the type of the node that they meet, and so does a value
/// that is made of plain numbers alone, such as `condition.select(0.1, 0.2)`. Arithmetic on integers takes no float:
/// write `pixels.cast(DType::F32) / 255.0`.
///
/// ```
/// # use fusegraph::{DType, Graph, ndarray::array};
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, (2, 2));
/// graph.output("y", (x - x.min_keepdims(-1)) * 2.0);
/// let outputs = graph.run([("x", &array![[1.0_f32, 2.0], [7.0, 4.0]])])?;
/// assert_eq!(outputs.get("y")?.to_vec::<f32>()?, [0.0, 2.0, 6.0, 0.0]);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Node<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) id: NodeId,
}

impl<'g> Node<'g> {
    /// The graph that this node is in.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.read(|node| node.dtype)
    }

    /// The shape. After a mistake in the graph it may have no axes, so prefer [`dim`](Self::dim) to indexing
    /// it. [`Graph::check`] gives the mistake.
    pub fn shape(self) -> Shape {
        self.read(|node| node.shape.clone())
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.read(|node| node.shape.len())
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(self, axis: isize) -> Dim {
        self.graph.attempt("dim", || Ok(self.shape()[self.axis(axis)?])).unwrap_or(Dim::ONE)
    }

    /// Gives the node a name by which [`Graph::node`] and [`Options::outputs`](crate::Options::outputs) find it.
    pub fn named(self, name: &str) -> Self {
        self.graph.name(name, self.id);
        self
    }

    /// Looks at the node. `look` must not touch the graph, which is locked meanwhile.
    pub(crate) fn read<T>(self, look: impl FnOnce(&NodeData) -> T) -> T {
        look(&self.graph.store().dag[self.id])
    }

    /// The primitive that makes this node.
    pub(crate) fn primitive(self) -> Op {
        self.read(|node| node.op.clone())
    }

    pub(crate) fn operand(self, number: usize) -> Self {
        self.graph.at(self.read(|node| node.operands[number]))
    }

    /// Refuses this node as `op`'s first operand if it has the wrong type.
    pub(super) fn require_type_for(self, op: &Op) -> Result<()> {
        match rules::wanted_instead(op, self.dtype()) {
            Some(wanted) => bail!(Graph, "it takes {wanted}, not {self:?}"),
            None => Ok(()),
        }
    }

    /// `axis` counted from the front.
    pub(crate) fn axis(self, axis: isize) -> Result<usize> {
        let rank = self.rank() as isize;
        ensure!((-rank..rank).contains(&axis), Graph, "{self:?} has no axis {axis}");
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// Distinct axes counted from the front, in the order given.
    pub(crate) fn axes(self, axes: impl Axes) -> Result<AxisList> {
        let mut list = AxisList::new();
        for axis in axes.list(self.rank()) {
            let axis = self.axis(axis)?;
            ensure!(!list.contains(&axis), Graph, "axis {axis} is given twice");
            list.push(axis);
        }
        Ok(list)
    }
}

impl fmt::Debug for Node<'_> {
    /// Shows the type and the shape.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype(), self.shape())
    }
}

/// One axis, several as an array, slice or vector, or `..` for all.
pub trait Axes: super::Sealed {
    #[doc(hidden)]
    fn list(self, rank: usize) -> Vec<isize>;
}

impl Axes for std::ops::RangeFull {
    fn list(self, rank: usize) -> Vec<isize> {
        (0..rank as isize).collect()
    }
}

impl Axes for isize {
    fn list(self, _: usize) -> Vec<isize> {
        vec![self]
    }
}

impl<const N: usize> Axes for [isize; N] {
    fn list(self, _: usize) -> Vec<isize> {
        self.into()
    }
}

impl Axes for &[isize] {
    fn list(self, _: usize) -> Vec<isize> {
        self.into()
    }
}

impl Axes for Vec<isize> {
    fn list(self, _: usize) -> Vec<isize> {
        self
    }
}

/// What an op takes as an operand: a node, a number, a [`Dim`], a [`Tensor`] or an ndarray array.
#[diagnostic::on_unimplemented(
    note = "an operand is a node, a number, a `Dim`, a `Tensor` or an ndarray array"
)]
pub trait Operand<'g>: super::Sealed {
    #[doc(hidden)]
    fn source(self) -> Source<'g>;
}

#[derive(Clone, Debug)]
pub enum Source<'g> {
    Node(Node<'g>),
    /// With the type that it has when nothing else decides.
    Number(Number, DType),
    Size(Dim),
    Tensor(Tensor),
}

impl Graph {
    /// `value` as a node. Numbers and sizes become a `dtype`, if one is given.
    pub(crate) fn operand<'g>(&'g self, value: impl Operand<'g>, dtype: Option<DType>) -> Result<Node<'g>> {
        match value.source() {
            Source::Node(node) => self.own(node),
            Source::Number(number, own) => {
                let node = self.literal(number, dtype.unwrap_or(own))?;
                self.store().bare_numbers.insert(node.id, number);
                Ok(node)
            }
            Source::Tensor(tensor) => self.tensor(&tensor),
            Source::Size(size) => match size.known() {
                Some(size) => self.operand(size, dtype),
                None => {
                    ensure!(size.is_defined(), Graph, "a size overflowed or was divided by zero");
                    let node = self.push(Op::Size(size), &[], DType::I64, Shape::default())?;
                    Ok(node.cast(dtype.unwrap_or(DType::I64)))
                }
            },
        }
    }
}

impl<'g> Operand<'g> for Source<'g> {
    fn source(self) -> Self {
        self
    }
}

impl<'g> Operand<'g> for Node<'g> {
    fn source(self) -> Source<'g> {
        Source::Node(self)
    }
}

impl<'g, T: Element> Operand<'g> for T {
    fn source(self) -> Source<'g> {
        // These are the types that Rust gives to bare literals.
        let dtype = match T::DTYPE {
            DType::F64 => DType::F32,
            DType::I32 => DType::I64,
            other => other,
        };
        Source::Number(self.to_number(), dtype)
    }
}

impl<'g> Operand<'g> for Dim {
    fn source(self) -> Source<'g> {
        Source::Size(self)
    }
}

impl<'g> Operand<'g> for Tensor {
    fn source(self) -> Source<'g> {
        Source::Tensor(self)
    }
}

impl<'g> Operand<'g> for &Tensor {
    fn source(self) -> Source<'g> {
        Source::Tensor(self.clone())
    }
}

impl<'g, T: Element, S: Data<Elem = T>, D: Dimension> Operand<'g> for ArrayBase<S, D> {
    fn source(self) -> Source<'g> {
        Source::Tensor(self.into())
    }
}

impl<'g, T: Element, S: Data<Elem = T>, D: Dimension> Operand<'g> for &ArrayBase<S, D> {
    fn source(self) -> Source<'g> {
        Source::Tensor(self.into())
    }
}
