//! `If`: inlined where its condition is known, a branch node where it is not, and assumed where no node can stand for it.

use super::call::Call;
use super::ops::Built;
use super::proto;
use super::sequence::{Elements, Form, Value, flatten, unflatten};
use super::walk::Walk;
use crate::error::{ErrorKind, Result, ensure, error};
use crate::graph::Branch;
use crate::tensor::{DType, Dim};

/// The maximum number of `If`s whose branch is assumed at once. The walk recurses over them.
const MAX_ASSUMED: usize = 64;

/// An `If` that no branch node can stand for, as its branches differ in rank or one of them cannot run.
pub struct Assumption {
    /// The `If`'s address.
    pub node: usize,
    /// 1 where it holds, and else 0.
    condition: Dim,
    pub side: bool,
}

/// One branch of an `If`, and what its outputs are.
struct Arm<'g> {
    branch: Branch<'g>,
    forms: Vec<Form>,
    types: Vec<(DType, usize)>,
    elements: Vec<Elements>,
}

impl Arm<'_> {
    fn matches(&self, other: &Self) -> bool {
        self.types == other.types && Form::meet_all(&self.forms, &other.forms).is_some()
    }
}

pub type Values<'g> = Vec<Option<Value<'g>>>;

pub fn subgraph<'m>(node: &'m proto::Node, name: &str) -> Result<&'m proto::Graph> {
    node.attribute(name)
        .and_then(|it| it.graph.as_deref())
        .ok_or_else(|| error!(Format, "its {name} is missing"))
}

fn branch(node: &proto::Node, side: bool) -> Result<&proto::Graph> {
    subgraph(node, if side { "then_branch" } else { "else_branch" })
}

impl<'c, 'm, 'g> Walk<'c, 'm, 'g> {
    /// Runs `build`, whose nodes go into a body or are given up, and forgets the sizes and names that it made.
    pub fn apart<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (derived, inlined) = (self.context.evaluator.derived(), self.inlined.len());
        let built = build(self);
        self.context.evaluator.reset(&derived);
        self.inlined.truncate(inlined);
        self.context.graph.take_error().and(built)
    }

    pub fn branch(&mut self, call: &Call<'_, 'm, 'g>, _: Values<'g>) -> Result<Built<'g>> {
        let (graph, condition) = (call.graph(), call.input(0)?.reshape(()).cast(DType::Bool));
        let size = call.try_size(condition);
        let assumed = self.assumed.iter().find(|it| Some(it.condition) == size).map(|it| it.side);
        if let Some(side) = size.and_then(Dim::known).map(|value| value != 0).or(assumed) {
            return self.subgraph(branch(call.node, side)?, Vec::new()).map(Built::Values);
        }
        // An example may settle it.
        call.elements(condition)?;
        let earlier = self.assumed.len();
        let mut arms = [true, false].map(|side| self.arm(call, side, earlier, &[]));
        if let [Ok(a), Ok(b)] = &arms
            && !a.matches(b)
        {
            let sequences = a.elements.iter().zip(&b.elements).map(|(a, b)| a.clone().or(b.clone()));
            let sequences: Vec<_> = sequences.collect();
            let widened = [true, false].map(|side| self.arm(call, side, earlier, &sequences));
            if widened.iter().all(Result::is_ok) {
                arms = widened;
            }
        }
        match arms {
            [Ok(a), Ok(b)] if a.matches(&b) => {
                let forms = Form::meet_all(&a.forms, &b.forms).unwrap_or_default();
                return Ok(Built::Values(unflatten(&forms, graph.choose(condition, [a.branch, b.branch])?)));
            }
            [Err(error), _] | [_, Err(error)] if error.kind() != ErrorKind::Graph => return Err(error),
            _ => {}
        }
        self.assumed.truncate(earlier);
        call.size(condition).map(Built::Undecided)
    }

    /// Builds one branch. On a second attempt, `sequences` has an entry for each output, and those are brought to
    /// a form that the other branch can have too.
    fn arm(
        &mut self,
        call: &Call<'_, 'm, 'g>,
        side: bool,
        assumed: usize,
        sequences: &[Elements],
    ) -> Result<Arm<'g>> {
        let arm = self.apart(|walk| {
            let (region, body) = (call.graph().open_region()?, branch(call.node, side)?);
            let mut values = walk.subgraph(body, Vec::new())?;
            for ((value, elements), declared) in values.iter_mut().zip(sequences).zip(&body.outputs) {
                *value = match value.widened(call.graph(), elements.clone()) {
                    // Paddle gives a vector of one element where it declares a scalar.
                    Ok(Value::Tensor(node))
                        if declared.axes().is_some_and(<[_]>::is_empty)
                            && node.shape().elements() == Dim::ONE =>
                    {
                        Value::Tensor(node.reshape(()))
                    }
                    widened => widened?,
                };
            }
            let elements = values.iter().map(|value| value.elements(&region).ok().flatten()).collect();
            let (nodes, forms) = flatten(&values, &region);
            let types = nodes.iter().map(|node| (node.dtype(), node.rank())).collect();
            Ok(Arm { branch: region.into_branch(&nodes)?, forms, types, elements })
        });
        // What was assumed in a branch does not hold outside it.
        self.assumed[assumed..].iter_mut().for_each(|it| it.condition = Dim::ZERO);
        arm
    }

    /// Takes one branch of an `If` under a guard, and builds the `rest` of its graph. If that does not fit the
    /// branch, it takes the other.
    pub fn assume(&mut self, node: &'m proto::Node, condition: Dim, rest: &[&'m proto::Node]) -> Result<()> {
        ensure!(
            self.assumed.len() < MAX_ASSUMED,
            Unsupported,
            "more than {MAX_ASSUMED} Ifs have branches of different ranks"
        );
        let (graph, address) = (self.context.graph, std::ptr::from_ref(node).addr());
        let forced = self.context.version.forced(address);
        let (guards, assumed, inlined) =
            (graph.store().dag.guards.len(), self.assumed.len(), self.inlined.len());
        let (derived, mut first_error) = (self.context.evaluator.derived(), None);
        for side in [true, false].into_iter().filter(|&side| forced.is_none_or(|forced| forced == side)) {
            self.assumed.push(Assumption { node: address, condition, side });
            let values = self.build(&node.operator, node.label(), |walk| {
                graph.require_equal(condition, i64::from(side).into(), || {
                    "it takes a branch that cannot run".into()
                })?;
                walk.subgraph(branch(node, side)?, Vec::new())
            });
            match values.map(|values| self.define(node, values)).and_then(|()| self.nodes(rest)) {
                Err(error) if error.kind() == ErrorKind::Graph => first_error.get_or_insert(error),
                outcome => return outcome,
            };
            graph.take_guards(guards);
            self.assumed.truncate(assumed);
            self.inlined.truncate(inlined);
            self.context.evaluator.reset(&derived);
        }
        first_error.map_or(Ok(()), Err)
    }
}
