//! Control flow, and sizes that depend on data: the builders of [host ops](super::host).

use std::sync::Arc;

use super::builder::with_origins;
use super::dag::{Dag, Origins};
use super::host::{Extern, Host, HostKind};
use super::op::Op;
use super::region::Region;
use super::scan::listed;
use super::{Graph, Node, Nodes};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Dim, Shape};

/// A branch that has been built.
pub(crate) struct Branch<'g> {
    body: Arc<Dag>,
    captured: Vec<Node<'g>>,
    /// The type and the sizes of each result. A size that has no value outside the branch is `None`.
    results: Vec<(DType, Vec<Option<Dim>>)>,
}

/// What one step of a loop gives.
pub(crate) struct Step<'g> {
    pub goes_on: Node<'g>,
    pub next: Vec<Node<'g>>,
    pub emitted: Vec<Node<'g>>,
}

impl<'g> Region<'g> {
    pub fn into_branch(self, results: &[Node<'g>]) -> Result<Branch<'g>> {
        let layouts = results.iter().map(|&node| (node.dtype(), self.outer_sizes(node))).collect();
        self.close(&[], results).map(|(body, captured)| Branch { body, captured, results: layouts })
    }

    pub fn outer_sizes(&self, node: Node<'g>) -> Vec<Option<Dim>> {
        node.shape().iter().map(|&size| Some(size).filter(|&size| !self.is_local(size))).collect()
    }
}

impl Graph {
    /// The result of `if_true` where `condition`, one `Bool`, holds, and else that of `if_false`. Only the branch
    /// that is taken runs, so only that one can fail.
    ///
    /// Each closure is called once, to build its branch, and may use any earlier node. Their results must agree in
    /// type and rank, but not in size. The host waits for the condition, so prefer [`Node::select`] where both are cheap.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph, ndarray::array};
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, [graph.dim("n")]);
    /// graph.output("y", graph.cond(x.sum(0).greater(0), || x.slice(0, ..2), || -x));
    /// assert_eq!(graph.run([("x", &array![1.0_f32, 2.0, 3.0])])?.get("y")?.to_vec::<f32>()?, [1.0, 2.0]);
    /// assert_eq!(graph.run([("x", &array![-4.0_f32])])?.get("y")?.to_vec::<f32>()?, [4.0]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn cond<'g, T: Nodes<'g>>(
        &'g self,
        condition: Node<'g>,
        if_true: impl FnOnce() -> T,
        if_false: impl FnOnce() -> T,
    ) -> T {
        let (region, mut result) = (self.open_region(), with_origins(Origins::new(), if_true));
        let first = region.and_then(|region| region.into_branch(&listed(&mut result)));
        let (region, mut other) = (self.open_region(), with_origins(Origins::new(), if_false));
        let second = region.and_then(|region| region.into_branch(&listed(&mut other)));
        self.attempt("cond", || {
            let results = self.choose(condition, [first?, second?])?;
            self.replace(&mut result, |number, _| Ok(results[number]))
        });
        result
    }

    /// Applies `body` to `initial` for as long as `condition`, which gives one `Bool`, holds.
    ///
    /// The values keep their types and ranks, but may change size. The closures are called a few times, to build a
    /// step. The host waits for the condition at each step, so prefer [`scan`](Self::scan) where the steps can be
    /// counted. [`Options::max_loop_steps`](crate::Options::max_loop_steps) bounds them. It has no gradient.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// let graph = Graph::new();
    /// let start = graph.input("start", DType::I64, ()).reshape([1]);
    /// let halves = graph.while_loop(start, |all| all.min(0).greater(1), |all| graph.concat(0, [all, all.slice(0, -1..) / 2]));
    /// graph.output("halves", halves);
    /// assert_eq!(graph.run([("start", 12)])?.get("halves")?.to_vec::<i64>()?, [12, 6, 3, 1]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn while_loop<'g, C: Nodes<'g> + Clone>(
        &'g self,
        mut initial: C,
        condition: impl Fn(C) -> Node<'g>,
        body: impl Fn(C) -> C,
    ) -> C {
        let (starts, mut carries) = (condition(initial.clone()), initial.clone());
        self.attempt("while_loop", || {
            let results = self.repeat(starts, &listed(&mut initial), |_, given| {
                self.replace(&mut carries, |number, _| Ok(given[number]))?;
                with_origins(Origins::new(), || {
                    let mut next = body(carries.clone());
                    Ok(Step {
                        goes_on: condition(next.clone()),
                        next: listed(&mut next),
                        emitted: Vec::new(),
                    })
                })
            })?;
            self.replace(&mut initial, |number, _| Ok(results[number]))
        });
        initial
    }

    pub(crate) fn choose<'g>(
        &'g self,
        condition: Node<'g>,
        [a, b]: [Branch<'g>; 2],
    ) -> Result<Vec<Node<'g>>> {
        ensure!(a.results.len() == b.results.len(), Graph, "the branches give different numbers of values");
        let results = a.results.iter().zip(&b.results).map(|((dtype, sizes), (other_type, other_sizes))| {
            let agree = (dtype, sizes.len()) == (other_type, other_sizes.len());
            ensure!(
                agree,
                Graph,
                "the branches give {dtype} of rank {} and {other_type} of rank {}",
                sizes.len(),
                other_sizes.len()
            );
            Ok((*dtype, sizes.iter().zip(other_sizes).map(|(a, b)| a.filter(|_| a == b)).collect()))
        });
        let (results, operands) =
            (results.collect::<Result<_>>()?, [vec![condition.truth()?], a.captured, b.captured]);
        self.host(HostKind::If([a.body, b.body]), &operands.concat(), results, "branch")
    }

    /// A loop, whose results are the final carries and then what `step` emits, stacked. The step is built again
    /// until each axis of a carry either keeps its size or has a derived one.
    pub(crate) fn repeat<'g>(
        &'g self,
        starts: Node<'g>,
        initial: &[Node<'g>],
        mut step: impl FnMut(&Region<'g>, &[Node<'g>]) -> Result<Step<'g>>,
    ) -> Result<Vec<Node<'g>>> {
        let fixed =
            |node: &Node<'g>| (node.dtype(), node.shape().iter().copied().map(Some).collect::<Vec<_>>());
        let (starts, mut layouts) = (starts.truth()?, initial.iter().map(fixed).collect::<Vec<_>>());
        loop {
            let region = self.open_region()?;
            let parameters = layouts.iter().map(|(dtype, sizes)| {
                region.parameter(
                    *dtype,
                    sizes.iter().map(|size| size.unwrap_or_else(|| self.derive("carry"))).collect(),
                )
            });
            let parameters = parameters.collect::<Result<Vec<_>>>()?;
            let Step { goes_on, next, emitted } = step(&region, &parameters)?;
            self.check()?;
            ensure!(
                next.len() == initial.len(),
                Graph,
                "the body is given {} carries but returns {}",
                initial.len(),
                next.len()
            );
            let mut is_stable = true;
            for (((dtype, sizes), node), carry) in layouts.iter_mut().zip(&next).zip(initial) {
                ensure!(
                    (node.dtype(), node.rank()) == (*dtype, sizes.len()),
                    Graph,
                    "a carry of {carry:?} comes back as {node:?}"
                );
                for (size, &new) in sizes.iter_mut().zip(node.shape().iter()) {
                    is_stable &= size.take_if(|size| *size != new).is_none();
                }
            }
            if is_stable {
                layouts.extend(
                    emitted
                        .iter()
                        .map(|&node| (node.dtype(), [vec![None], region.outer_sizes(node)].concat())),
                );
                let (body, captured) =
                    region.close(&parameters, &[vec![goes_on.truth()?], next, emitted].concat())?;
                let operands = [&[starts], initial, &captured].concat();
                return self.host(
                    HostKind::While { body, carries: initial.len() },
                    &operands,
                    layouts,
                    "loop",
                );
            }
        }
    }

    /// Adds a host op. Each size of its results that is `None` is derived, and named after `what`.
    pub(crate) fn host<'g>(
        &'g self,
        kind: HostKind,
        operands: &[Node<'g>],
        results: Vec<(DType, Vec<Option<Dim>>)>,
        what: &str,
    ) -> Result<Vec<Node<'g>>> {
        let shape = |sizes: Vec<Option<Dim>>, binds: &mut Vec<_>| -> Shape {
            let mut derived = || Some(self.derive(what)).inspect(|size| binds.extend(size.names()));
            sizes.into_iter().filter_map(|size| size.or_else(&mut derived)).collect()
        };
        let mut binds = Vec::new();
        let results = results.into_iter().map(|(dtype, sizes)| (dtype, shape(sizes, &mut binds))).collect();
        // Sizes that rest on a body's guards may be used without its results. A guard on a size that it binds
        // keeps the op in the program.
        let witness =
            kind.bodies().iter().any(|body| !body.guards.is_empty()).then(|| self.derive("guarded"));
        binds.extend(witness.iter().flat_map(|size| size.names()));
        let results = self.push_host(Host::new(kind, results, binds), operands)?;
        witness
            .map_or(Ok(()), |size| self.require(size, Dim::ZERO, || "it has not run".into()))
            .map(|()| results)
    }

    fn push_host<'g>(&'g self, host: Host, operands: &[Node<'g>]) -> Result<Vec<Node<'g>>> {
        let is_outside_scans = operands.iter().all(|node| node.read(|node| node.scopes.is_empty()));
        ensure!(is_outside_scans, Unsupported, "a size or a choice cannot depend on the step of a scan");
        let whole = self.push(Op::Host(host.clone()), operands, DType::Bool, Shape::default())?;
        let results = host.results.iter().enumerate();
        results
            .map(|(number, (dtype, shape))| self.push(Op::Result(number), &[whole], *dtype, shape.clone()))
            .collect()
    }
}

impl<'g> Node<'g> {
    /// The value of this one integer as a size, for shapes, slices and [`Graph::iota`]. A run fails if it is
    /// negative, or 2^40 or more. The host waits for the value, so what comes before and after is not fused.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// let graph = Graph::new();
    /// graph.output("y", graph.iota(graph.input("count", DType::I64, ()).to_dim()));
    /// assert_eq!(graph.run([("count", 3)])?.get("y")?.to_vec::<i64>()?, [0, 1, 2]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn to_dim(self) -> Dim {
        let size = self.graph.attempt("to_dim", || {
            ensure!(self.dtype().is_integer(), Graph, "a size must be an integer, not {self:?}");
            let results = vec![(DType::U8, vec![None, Some(Dim::ZERO)])];
            let value = self.reshape(()).cast(DType::I64);
            Ok(self.graph.host(HostKind::Extern(Extern::Size), &[value], results, "size")?[0].shape()[0])
        });
        size.unwrap_or(Dim::ONE)
    }

    /// The index of each element that is not zero, in row-major order, as `I64[count, rank]`.
    #[track_caller]
    pub fn nonzero(self) -> Self {
        self.graph.op("nonzero", || {
            let results = vec![(DType::I64, vec![None, Some(self.rank().into())])];
            Ok(self.graph.host(
                HostKind::Extern(Extern::NonZero),
                &[self.cast(DType::Bool)],
                results,
                "nonzero",
            )?[0])
        })
    }

    /// NumPy's `self[mask]`. The `Bool` mask has the shape of the first axes, and those become one axis, with the
    /// elements where it is true.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph, ndarray::array};
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, [4]);
    /// graph.output("y", x.masked(x.greater(0)));
    /// assert_eq!(graph.run([("x", &array![1.0_f32, -2.0, 0.0, 4.0])])?.get("y")?.to_vec::<f32>()?, [1.0, 4.0]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn masked(self, mask: Self) -> Self {
        self.graph.op("masked", || {
            let (shape, covered) = (self.shape(), self.graph.own(mask)?.shape());
            let message = || format!("{mask:?} is not a mask of the first axes of {self:?}");
            ensure!(mask.dtype() == DType::Bool && covered.len() <= shape.len(), Graph, "{}", message());
            shape
                .iter()
                .zip(covered.iter())
                .try_for_each(|(&a, &b)| self.graph.require_equal(a, b, message).map(drop))?;
            let rows = self.reshape([&[covered.elements()], &shape[covered.len()..]].concat());
            Ok(rows.take(0, mask.reshape([covered.elements()]).nonzero().squeeze(1)))
        })
    }

    /// For the rows of this matrix: where each distinct one first is, which of those each row is, and their counts.
    pub(crate) fn unique_rows(self, sorted: bool) -> Result<[Self; 3]> {
        let count = self.graph.derive("unique");
        let results = [count, self.dim(0), count].map(|size| (DType::I64, Shape::from([size])));
        let host = Host::new(HostKind::Extern(Extern::Unique { sorted }), results.into(), count.names());
        self.graph.push_host(host, &[self])?.try_into().map_err(|_| error!(Internal, "it has three results"))
    }

    /// This node as the condition of a branch or a loop.
    fn truth(self) -> Result<Self> {
        ensure!(self.dtype() == DType::Bool, Graph, "a condition must be one bool, not {self:?}");
        Ok(self.reshape(()))
    }
}
