//! `Loop`, `Scan` and `SequenceMap`. A loop becomes a scan where its steps can be counted beforehand.

use fusegraph_codegen::ir::BinaryOp;

use super::call::Call;
use super::control::{Values, subgraph};
use super::ops::Built;
use super::proto;
use super::sequence::{Form, Value, flatten, unflatten};
use super::walk::Walk;
use crate::error::{ErrorKind, Result, bail, ensure, error};
use crate::graph::{Map, Node, Op, Scan, Step, View};
use crate::tensor::{DType, Dim, Number, Shape};

/// A loop with a larger trip count has that only for want of a bound.
const MAX_SCAN_STEPS: i64 = (1 << 31) - 2;
/// A counter may be compared as an `f32`, which is exact up to this.
const MAX_COUNTER: i64 = 1 << 24;
/// Each body is built a few times, so the work grows exponentially with the nesting.
const MAX_NESTING: usize = 6;
/// The maximum number of first steps that may change the rank of a carry.
const MAX_PEELED: i64 = 2;

/// Builds one step from its number, its condition and the carries. It gives the next condition, the next carries
/// and then what is emitted.
type Body<'b, 'c, 'm, 'g> =
    &'b dyn Fn(&mut Walk<'c, 'm, 'g>, [Node<'g>; 2], Vec<Value<'g>>) -> Result<Vec<Value<'g>>>;

/// A loop of at most `trips` steps, while a condition holds.
#[derive(Clone, Copy)]
struct Loop<'b, 'c, 'm, 'g> {
    call: &'b Call<'b, 'm, 'g>,
    trips: Option<Node<'g>>,
    /// The condition of the first step.
    starts: Node<'g>,
    body: Body<'b, 'c, 'm, 'g>,
    /// How many steps have been peeled off before it.
    peeled: i64,
}

/// How a loop that can be a scan ends.
enum Ending<'g> {
    /// By its trip count alone.
    Trips,
    /// When the carry with this number, which goes up by 1, reaches the limit. TensorFlow's loops end so.
    Counter(usize, Node<'g>),
}

fn required<'g>(values: impl IntoIterator<Item = Option<Value<'g>>>) -> Result<Vec<Value<'g>>> {
    values.into_iter().collect::<Option<_>>().ok_or_else(|| error!(Format, "an input is missing"))
}

/// Whether a body gives back one of its inputs as it is.
fn passes_on(body: &proto::Graph, input: &str, output: &str) -> bool {
    let source = |name: &&str| {
        let is_copy = |node: &&proto::Node| node.operator == "Identity" && proto::is_standard(&node.domain);
        let copy = body.nodes.iter().filter(is_copy).find(|node| node.outputs.iter().any(|it| it == name));
        Some(copy?.inputs.first()?.as_str())
    };
    std::iter::successors(Some(output), source).take(8).any(|name| name == input)
}

/// The node that a scalar comes from by reshapes, and by casts that keep a counter exact.
fn uncast(mut node: Node<'_>) -> Node<'_> {
    use DType::{F32, F64, I32, I64};
    while match node.primitive() {
        Op::Map(Map::Cast) => {
            matches!((node.operand(0).dtype(), node.dtype()), (I32 | I64, I32 | I64 | F32 | F64))
        }
        op => op == Op::View(View::Reshape),
    } {
        node = node.operand(0);
    }
    node
}

/// The operands of a node, [uncast], if it is an `op`.
fn operands_of(node: Node<'_>, op: BinaryOp) -> Option<[Node<'_>; 2]> {
    let node = uncast(node);
    (node.primitive() == Op::Map(Map::Binary(op))).then(|| [0, 1].map(|it| uncast(node.operand(it))))
}

impl<'c, 'm, 'g> Walk<'c, 'm, 'g> {
    pub fn repeat(&mut self, call: &Call<'_, 'm, 'g>, values: Values<'g>) -> Result<Built<'g>> {
        let (body, given) = (subgraph(call.node, "body")?, required(values.into_iter().skip(2))?);
        let trips = call.optional(0).map(|trips| trips.reshape(()).cast(DType::I64));
        let starts = call.optional(1).map(|starts| starts.reshape(()));
        ensure!(!body.outputs.is_empty(), Format, "its body gives no condition");
        // Converters pass even the weights as carries. Those that no step changes are read from outside.
        let ports = body.true_inputs().into_iter().skip(2).zip(body.outputs.iter().skip(1));
        let is_fixed: Vec<_> =
            ports.map(|(input, output)| passes_on(body, &input.name, &output.name)).collect();
        ensure!(is_fixed.len() == given.len(), Format, "its body does not have {} carries", given.len());
        let changing = |values: Vec<Value<'g>>| {
            let marked = values.into_iter().zip(is_fixed.iter().chain(std::iter::repeat(&false)));
            marked.filter_map(|(value, is_fixed)| (!is_fixed).then_some(value)).collect::<Vec<_>>()
        };
        let with_fixed = |mut values: Vec<Value<'g>>| {
            for (number, value) in given.iter().enumerate().filter(|&(number, _)| is_fixed[number]) {
                values.insert(number, value.clone());
            }
            values
        };
        let step: Body<'_, 'c, 'm, 'g> = &|walk, counters, carries| {
            let counters = counters.into_iter().zip(&body.inputs).map(|(node, input)| match input.axes() {
                Some([_]) => Value::Tensor(node.reshape([1])),
                _ => Value::Tensor(node),
            });
            let mut outputs = walk.subgraph(body, counters.chain(with_fixed(carries)).collect())?;
            let next = changing(outputs.split_off(1));
            Ok([outputs, next].concat())
        };
        self.iterate(call, trips, starts, changing(given.clone()), step).map(with_fixed).map(Built::Values)
    }

    pub fn scan(&mut self, call: &Call<'_, 'm, 'g>, values: Values<'g>) -> Result<Built<'g>> {
        ensure!(call.opset >= 9, Unsupported, "Scan of opset 8");
        let (graph, body, mut initial) = (call.graph(), subgraph(call.node, "body")?, required(values)?);
        let count = usize::try_from(call.required("num_scan_inputs")?.integer).ok();
        let carries = count.filter(|&count| count > 0).and_then(|count| initial.len().checked_sub(count));
        let carries = carries.ok_or_else(|| error!(Format, "num_scan_inputs does not fit its inputs"))?;
        let setting = |name: &str, number: usize| {
            call.integers(name).and_then(|all| all.get(number).copied()).unwrap_or(0)
        };
        let sequences = initial.split_off(carries).into_iter().enumerate().map(|(number, sequence)| {
            let sequence = sequence.tensor()?;
            let ordered =
                sequence.move_axis(sequence.axis(setting("scan_input_axes", number) as isize)?, 0)?;
            Ok(if setting("scan_input_directions", number) == 0 { ordered } else { ordered.flip(0) })
        });
        let sequences = sequences.collect::<Result<Vec<_>>>()?;
        let steps = sequences[0].dim(0);
        for sequence in &sequences {
            graph.require_equal(sequence.dim(0), steps, || {
                format!("{sequence:?} does not have {steps} steps")
            })?;
        }
        let step: Body<'_, 'c, 'm, 'g> = &|walk, [number, goes_on], carries| {
            let elements = sequences.iter().map(|sequence| Value::Tensor(sequence.take(0, number)));
            Ok([
                vec![Value::Tensor(goes_on)],
                walk.subgraph(body, carries.into_iter().chain(elements).collect())?,
            ]
            .concat())
        };
        let mut results = self.iterate(call, Some(graph.constant(steps)), None, initial, step)?;
        for (number, result) in results[carries..].iter_mut().enumerate() {
            let stacked = result.tensor()?;
            let ordered =
                if setting("scan_output_directions", number) == 0 { stacked } else { stacked.flip(0) };
            *result = Value::Tensor(
                ordered.move_axis(0, ordered.axis(setting("scan_output_axes", number) as isize)?)?,
            );
        }
        Ok(Built::Values(results))
    }

    pub fn map_sequence(&mut self, call: &Call<'_, 'm, 'g>, values: Values<'g>) -> Result<Built<'g>> {
        let (graph, body, given) = (call.graph(), subgraph(call.node, "body")?, required(values)?);
        let length = given.first().ok_or_else(|| error!(Format, "input 0 is missing"))?.length()?;
        let step: Body<'_, 'c, 'm, 'g> = &|walk, [number, goes_on], results| {
            let element =
                |value: &Value<'g>| value.tensor().or_else(|_| value.at(call, number)).map(Value::Tensor);
            let elements = walk.subgraph(body, given.iter().map(element).collect::<Result<_>>()?)?;
            let longer = results
                .iter()
                .zip(elements)
                .map(|(result, element)| result.insert(call, element.tensor()?, None));
            std::iter::once(Ok(Value::Tensor(goes_on))).chain(longer).collect()
        };
        let empty = vec![Value::List(Vec::new()); body.outputs.len()];
        self.iterate(call, Some(graph.constant(length)), None, empty, step).map(Built::Values)
    }

    /// Gives the final carries, and then what is emitted.
    fn iterate(
        &mut self,
        call: &Call<'_, 'm, 'g>,
        trips: Option<Node<'g>>,
        starts: Option<Node<'g>>,
        initial: Vec<Value<'g>>,
        body: Body<'_, 'c, 'm, 'g>,
    ) -> Result<Vec<Value<'g>>> {
        let nesting = self.context.steps.borrow().len();
        ensure!(nesting < MAX_NESTING, Unsupported, "loops are nested more than {MAX_NESTING} deep");
        let starts = starts.unwrap_or_else(|| call.graph().constant(true));
        Loop { call, trips, starts, body, peeled: 0 }.build(self, initial)
    }
}

impl<'c, 'm, 'g> Loop<'_, 'c, 'm, 'g> {
    fn build(&self, walk: &mut Walk<'c, 'm, 'g>, initial: Vec<Value<'g>>) -> Result<Vec<Value<'g>>> {
        if let Ok(tensors) = initial.iter().map(Value::tensor).collect::<Result<Vec<_>>>()
            && let Some(steps) = self.count(walk, &tensors)?
        {
            return self.as_scan(walk, tensors, steps);
        }
        let starts = self.allows(self.call.graph().constant(0_i64), self.starts);
        let never_starts = self.call.try_size(starts) == Some(Dim::ZERO);
        let mut changes_rank = false;
        match self.as_while(walk, initial.clone(), starts, &mut changes_rank) {
            Err(error) if error.kind() == ErrorKind::Graph && never_starts => Ok(initial),
            Err(_) if changes_rank && self.peeled < MAX_PEELED => self.peel(walk, initial, starts),
            built => built,
        }
    }

    /// Whether the step with this number is taken, given its condition.
    fn allows(&self, number: Node<'g>, holds: Node<'g>) -> Node<'g> {
        self.trips.map_or(holds, |trips| holds & number.less(trips))
    }

    /// Builds the first step outside the loop, as it changes the rank of a carry. So a sum may start as a scalar 0.
    fn peel(
        &self,
        walk: &mut Walk<'c, 'm, 'g>,
        initial: Vec<Value<'g>>,
        starts: Node<'g>,
    ) -> Result<Vec<Value<'g>>> {
        let (graph, count) = (self.call.graph(), initial.len());
        let message = || "it takes no step, so a result would have another rank".into();
        graph.require_equal(self.call.size(starts)?, Dim::ONE, message)?;
        let (goes_on, next, emitted) =
            self.step(walk, [graph.constant(0_i64), graph.constant(true)], initial)?;
        let rest = Self {
            trips: self.trips.map(|trips| trips - 1),
            starts: goes_on,
            peeled: self.peeled + 1,
            ..*self
        };
        let mut results = rest.build(walk, next)?;
        for (result, first) in results[count..].iter_mut().zip(emitted) {
            *result = Value::Tensor(graph.concat(0, [first.unsqueeze(0), result.tensor()?]));
        }
        Ok(results)
    }

    /// The next condition, the next carries, and what is emitted.
    fn step(
        &self,
        walk: &mut Walk<'c, 'm, 'g>,
        [number, holds]: [Node<'g>; 2],
        carries: Vec<Value<'g>>,
    ) -> Result<(Node<'g>, Vec<Value<'g>>, Vec<Node<'g>>)> {
        let (count, number) = (carries.len(), if self.peeled == 0 { number } else { number + self.peeled });
        walk.context.steps.borrow_mut().push(number.id);
        let next = (self.body)(walk, [number, holds], carries);
        walk.context.steps.borrow_mut().pop();
        let mut next = next?;
        ensure!(next.len() > count, Format, "its body has too few outputs");
        let (goes_on, emitted) = (next.remove(0).tensor()?.reshape(()), next.split_off(count));
        Ok((goes_on, next, emitted.iter().map(Value::tensor).collect::<Result<_>>()?))
    }

    /// The number of steps, if the loop can be a scan.
    fn count(&self, walk: &mut Walk<'c, 'm, 'g>, initial: &[Node<'g>]) -> Result<Option<Dim>> {
        let (call, graph) = (self.call, self.call.graph());
        let ending = match walk.apart(|walk| self.ending(walk, initial)) {
            Err(error) if error.kind() == ErrorKind::Graph => None,
            ending => ending?,
        };
        let is_bound =
            |trips: &Node<'g>| call.constant(*trips).is_none_or(|it| it.to_f64() <= MAX_SCAN_STEPS as f64);
        let steps = match (ending, self.trips.filter(is_bound)) {
            (Some(Ending::Trips), Some(trips)) => self.starts.select(trips, 0),
            (Some(Ending::Counter(carry, limit)), trips) if !graph.is_general() && graph.is_usable(limit) => {
                let [first, limit] = [initial[carry], limit].map(|it| it.reshape(()).cast(DType::I64));
                let size = |node: Node<'g>| node.clamp(-MAX_COUNTER, MAX_COUNTER).abs();
                let reach = call.size(size(first).maximum(size(limit)))?;
                if Dim::from(MAX_COUNTER).at_most(reach) {
                    return Ok(None);
                }
                graph.require(reach, (MAX_COUNTER - 1).into(), || "its counter is too large".into())?;
                // The first step is taken whatever the counter is, unless its condition is the same test.
                let is_tested =
                    call.try_size(self.starts).is_some_and(|it| Some(it) == call.try_size(first.less(limit)));
                let steps =
                    if is_tested { limit - first } else { self.starts.select((limit - first).maximum(1), 0) };
                trips.into_iter().fold(steps, Node::minimum)
            }
            _ => return Ok(None),
        };
        // A scan checks its body's guards, and does its invariant work, even if it takes no step.
        let steps = call.size(steps.maximum(0))?;
        if steps == Dim::ZERO || graph.is_general() && !Dim::ONE.at_most(steps) {
            return Ok(None);
        }
        graph.require(Dim::ONE, steps, || "it takes no step".into()).map(|()| Some(steps))
    }

    /// Builds a step on trial. `None` if a carry changes its shape, or the step needs the host.
    fn ending(&self, walk: &mut Walk<'c, 'm, 'g>, initial: &[Node<'g>]) -> Result<Option<Ending<'g>>> {
        let (call, graph) = (self.call, self.call.graph());
        let region = graph.open_region()?;
        let carries = initial.iter().map(|it| region.parameter(it.dtype(), it.shape()));
        let (carries, number) =
            (carries.collect::<Result<Vec<_>>>()?, region.parameter(DType::I64, Shape::default())?);
        let values = carries.iter().copied().map(Value::Tensor).collect();
        let (goes_on, next, _) = self.step(walk, [number, graph.constant(true)], values)?;
        let kept = next
            .iter()
            .zip(&carries)
            .map(|(next, carry)| next.tensor().ok().filter(|it| it.shape() == carry.shape()));
        let Some(next) = kept.collect::<Option<Vec<_>>>().filter(|_| !region.has_host_ops()) else {
            return Ok(None);
        };
        if call.constant(goes_on).is_some_and(|it| it != Number::Integer(0)) {
            return Ok(Some(Ending::Trips));
        }
        let counter = || {
            let [counter, limit] = operands_of(goes_on, BinaryOp::Less)?;
            let carry =
                next.iter().position(|&next| next.dtype().is_integer() && uncast(next).id == counter.id)?;
            let [old, increment] = operands_of(counter, BinaryOp::Add)?;
            let counts = old.id == carries[carry].id && call.constant(increment) == Some(Number::Integer(1));
            let is_whole = [counter, limit].iter().all(|it| matches!(it.dtype(), DType::I32 | DType::I64));
            (counts && is_whole).then_some(Ending::Counter(carry, limit))
        };
        Ok(counter())
    }

    fn as_scan(
        &self,
        walk: &mut Walk<'c, 'm, 'g>,
        initial: Vec<Node<'g>>,
        steps: Dim,
    ) -> Result<Vec<Value<'g>>> {
        let (graph, mut failure) = (self.call.graph(), Ok(()));
        let (last, emitted) = walk.apart(|walk| {
            Ok(graph.scan(initial, graph.iota(steps), Scan::new(), |carries, number| {
                let values = carries.iter().copied().map(Value::Tensor).collect();
                let built = self.step(walk, [number, graph.constant(true)], values);
                let built = built.and_then(|(_, next, emitted)| {
                    Ok((next.iter().map(Value::tensor).collect::<Result<_>>()?, emitted))
                });
                built.map_err(|error| failure = Err(error)).unwrap_or((carries, Vec::new()))
            }))
        })?;
        failure.map(|()| last.into_iter().chain(emitted).map(Value::Tensor).collect())
    }

    /// A sequence is taken to keep its length and its elements' sizes, until a step shows otherwise.
    fn as_while(
        &self,
        walk: &mut Walk<'c, 'm, 'g>,
        mut initial: Vec<Value<'g>>,
        starts: Node<'g>,
        changes_rank: &mut bool,
    ) -> Result<Vec<Value<'g>>> {
        let graph = self.call.graph();
        loop {
            let (nodes, forms) = flatten(&initial, &graph.open_region()?);
            let (given, mut wider) = ([vec![graph.constant(0_i64), self.starts], nodes].concat(), None);
            let results = graph.repeat(starts, &given, |region, given| {
                walk.apart(|walk| {
                    let carries = unflatten(&forms, given[2..].to_vec());
                    let (goes_on, mut next, emitted) =
                        self.step(walk, [given[0], given[1]], carries.clone())?;
                    for (next, carry) in
                        next.iter_mut().zip(&carries).filter(|it| matches!(it.1, Value::Ragged(_)))
                    {
                        *next = next.widened(graph, carry.elements(region)?)?;
                    }
                    let (nodes, next_forms) = flatten(&next, region);
                    if Form::meet_all(&forms, &next_forms).is_none_or(|common| common != forms) {
                        let elements = next
                            .iter()
                            .zip(&carries)
                            .map(|(next, carry)| Ok(next.elements(region)?.or(carry.elements(region)?)));
                        wider = Some(elements.collect::<Result<Vec<_>>>()?);
                        bail!(Graph, "a carry is a sequence at one step and not at the next");
                    }
                    *changes_rank =
                        given[2..].iter().zip(&nodes).any(|(carry, next)| carry.rank() != next.rank());
                    let number = given[0] + 1;
                    Ok(Step {
                        goes_on: self.allows(number, goes_on),
                        next: [vec![number, goes_on], nodes].concat(),
                        emitted,
                    })
                })
            });
            let Some(wider) = wider else {
                let mut results = results?.into_iter().skip(2);
                let carries: Vec<_> = forms.iter().map(|form| form.take(&mut results)).collect();
                return Ok(carries.into_iter().chain(results.map(Value::Tensor)).collect());
            };
            let widened = initial.iter().zip(wider).map(|(value, elements)| value.widened(graph, elements));
            initial = widened.collect::<Result<_>>()?;
            if flatten(&initial, &graph.open_region()?).1 == forms {
                return results.map(|_| Vec::new());
            }
        }
    }
}
