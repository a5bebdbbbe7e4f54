//! `scan`: a loop along sequences, which stays a loop in the compiled program.

use super::builder::with_origins;
use super::dag::Origins;
use super::op::{Op, ScanId};
use super::{Graph, Node, Sealed};
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Dim, Shape};

/// Some nodes: `()`, one node, or tuples, arrays and vectors of these.
pub trait Nodes<'g>: Sealed {
    #[doc(hidden)]
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Node<'g>));
}

impl<'g> Nodes<'g> for Node<'g> {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Node<'g>)) {
        visitor(self);
    }
}

impl<'g> Nodes<'g> for () {
    fn visit(&mut self, _: &mut dyn FnMut(&mut Node<'g>)) {}
}

impl<'g, T: Nodes<'g>> Nodes<'g> for Vec<T> {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Node<'g>)) {
        self.iter_mut().for_each(|item| item.visit(visitor));
    }
}

impl<'g, T: Nodes<'g>, const N: usize> Nodes<'g> for [T; N] {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Node<'g>)) {
        self.iter_mut().for_each(|item| item.visit(visitor));
    }
}

macro_rules! nodes_for_tuples {
    ($(($($field:tt: $kind:ident),*))*) => {$(
        impl<$($kind),*> Sealed for ($($kind,)*) {}

        impl<'g, $($kind: Nodes<'g>),*> Nodes<'g> for ($($kind,)*) {
            fn visit(&mut self, visitor: &mut dyn FnMut(&mut Node<'g>)) {
                $(self.$field.visit(visitor);)*
            }
        }
    )*};
}

nodes_for_tuples!((0: A, 1: B)(0: A, 1: B, 2: C)(0: A, 1: B, 2: C, 3: D));

pub(super) fn listed<'g>(nodes: &mut impl Nodes<'g>) -> Vec<Node<'g>> {
    let mut list = Vec::new();
    nodes.visit(&mut |node| list.push(*node));
    list
}

/// The options of [`Graph::scan`]: by default it runs from the first element to the last.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Scan {
    reverse: bool,
}

impl Scan {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs from the last element to the first. What a step emits still lands at its element's place.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { reverse }
    }
}

impl Graph {
    /// Runs `body` for each element along axis 0 of `sequences`, carrying values from step to step.
    ///
    /// The body is called once, to build a step. It gets the carries and the elements, may use any
    /// earlier node, and returns the next carries and the values to emit. The result is the final
    /// carries, and the emitted values stacked along a new axis 0.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph, Scan, ndarray::array};
    /// let graph = Graph::new();
    /// let xs = graph.input("xs", DType::F32, [graph.dim("steps")]);
    /// let (_, smoothed) = graph.scan(graph.constant(0.0), xs, Scan::new(), |mean, x| {
    ///     let mean = (mean + x) / 2.0;
    ///     (mean, mean)
    /// });
    /// graph.output("smoothed", smoothed);
    /// let out = graph.run([("xs", &array![4.0_f32, 6.0])])?;
    /// assert_eq!(out.get("smoothed")?.to_vec::<f32>()?, [2.0, 4.0]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn scan<'g, C: Nodes<'g>, X: Nodes<'g>, Y: Nodes<'g>>(
        &'g self,
        mut initial: C,
        mut sequences: X,
        options: Scan,
        body: impl FnOnce(C, X) -> (C, Y),
    ) -> (C, Y) {
        let scan = self.open_scan();
        let in_order = |node: Node<'g>| if options.reverse { node.flip(0) } else { node };
        let entered = self.attempt("scan", || {
            let Some(first) = listed(&mut sequences).first().copied() else {
                bail!(Graph, "it needs a sequence; `Graph::iota` makes one that counts the steps")
            };
            let steps = first.shape()[first.axis(0)?];
            self.replace(&mut sequences, |_, node| {
                let message = || format!("{first:?} and {node:?} differ in length");
                let node = in_order(node.conform(node.axis(0)?, steps, message)?);
                self.apply(Op::Element(scan), &[node])
            })?;
            self.replace(&mut initial, |slot, node| self.apply(Op::Carry { scan, slot }, &[node]))?;
            Ok(steps)
        });
        let carries = listed(&mut initial);
        let (mut next, mut emitted) = with_origins(Origins::new(), || body(initial, sequences));
        self.attempt("scan", || {
            let steps = entered.unwrap_or(Dim::ZERO);
            // The carries are emitted too, for gradients. What nothing reads is never stored.
            let operands = [
                carries.clone(),
                conformed(listed(&mut next), &carries)?,
                listed(&mut emitted),
                carries.clone(),
            ]
            .concat();
            let op = Op::Scan { scan, steps, carries: carries.len() };
            let whole = self.push(op, &operands, DType::Bool, Shape::default())?;
            // Past a limit `whole` is a stand-in, from which nothing could be inferred.
            self.replace(&mut next, |slot, node| {
                self.push(Op::Result(slot), &[whole], node.dtype(), carries[slot].shape())
            })?;
            self.replace(&mut emitted, |number, node| {
                let shape = [&[steps], &node.shape()[..]].concat().into();
                self.push(Op::Result(carries.len() + number), &[whole], node.dtype(), shape).map(in_order)
            })
        });
        self.store().open_scans[scan] = false;
        (next, emitted)
    }

    pub(super) fn open_scan(&self) -> ScanId {
        let open_scans = &mut self.store().open_scans;
        open_scans.push(true);
        open_scans.len() - 1
    }

    /// Replaces each node by a function of its number and itself.
    pub(super) fn replace<'g>(
        &'g self,
        nodes: &mut impl Nodes<'g>,
        build: impl Fn(usize, Node<'g>) -> Result<Node<'g>>,
    ) -> Result<()> {
        let built =
            listed(nodes).into_iter().enumerate().map(|(number, node)| build(number, self.own(node)?));
        let mut built = built.collect::<Result<Vec<_>>>()?.into_iter();
        nodes.visit(&mut |node| *node = built.next().unwrap_or(*node));
        Ok(())
    }
}

/// The next values of the carries, which must keep their types and shapes.
fn conformed<'g>(next: Vec<Node<'g>>, carries: &[Node<'g>]) -> Result<Vec<Node<'g>>> {
    let (given, returned) = (carries.len(), next.len());
    ensure!(given == returned, Graph, "the body is given {given} carries but returns {returned}");
    let conform = |(node, carry): (Node<'g>, &Node<'g>)| {
        let message = || format!("a carry of {carry:?} comes back as {node:?}");
        ensure!((node.dtype(), node.rank()) == (carry.dtype(), carry.rank()), Graph, "{}", message());
        carry
            .shape()
            .iter()
            .enumerate()
            .try_fold(node, |node, (axis, &size)| node.conform(axis, size, message))
    };
    next.into_iter().zip(carries).map(conform).collect()
}
