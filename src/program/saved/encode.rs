//! From a graph of primitives to the schema. Nothing written depends on an address or a hash.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use sha2::{Digest, Sha256};

use super::schema::{self, Expr, Formula};
use crate::error::{Result, bail};
use crate::graph::{Constant, Dag, Extern, HostKind, Map, NodeData, Op, Origin, Place, View};
use crate::tensor::{DType, DataIdentity, Dim, Tensor};

/// Smaller states of zeros are stored all the same, so that a file does not need a feature for a counter.
const MIN_UNSTORED_BYTES: usize = 4 << 10;

/// A tensor's type, its shape and the hash of its bytes.
type Contents = (DType, Vec<usize>, [u8; 32]);

/// The tensors of a file, each once.
#[derive(Default)]
pub(super) struct Tensors {
    pub list: Vec<Tensor>,
    /// With each tensor, which keeps its identity from being used again.
    places: FxHashMap<(DataIdentity, Vec<usize>), (usize, Tensor)>,
    /// If it is `Some`, tensors with equal contents are one too. Versions of a graph each fold their own constants.
    pub by_contents: Option<FxHashMap<Contents, usize>>,
}

impl Tensors {
    pub fn add(&mut self, tensor: &Tensor) -> usize {
        let entry = self.places.entry((tensor.data_identity(), tensor.shape().into())).or_insert_with(|| {
            let next = self.list.len();
            // One that cannot be read fails when it is written.
            let equal = self.by_contents.as_mut().filter(|_| !tensor.is_in_file()).and_then(|known| {
                let digest = Sha256::digest(tensor.to_host().ok()?.bytes().ok()?).into();
                Some(*known.entry((tensor.dtype(), tensor.shape().into(), digest)).or_insert(next))
            });
            self.list.extend(equal.is_none_or(|place| place == next).then(|| tensor.clone()));
            (equal.unwrap_or(next), tensor.clone())
        });
        entry.0
    }
}

pub(super) fn graph(dag: &Dag, tensors: &mut Tensors) -> Result<schema::Graph> {
    let mut bodies = Vec::new();
    let outermost = one_graph(dag, tensors, &mut bodies)?;
    Ok(schema::Graph { bodies, ..outermost })
}

fn one_graph(dag: &Dag, tensors: &mut Tensors, bodies: &mut Vec<schema::Graph>) -> Result<schema::Graph> {
    let mut origins: Vec<&Arc<Origin>> = dag.ids().flat_map(|id| &dag[id].origins).collect();
    origins.extend(dag.guards.iter().map(|guard| &guard.origin));
    origins.sort_by_key(|origin| origin.rank);
    let mut origin_places = FxHashMap::default();
    origins.retain(|origin| {
        let next = origin_places.len();
        *origin_places.entry(Arc::as_ptr(origin)).or_insert(next) == next
    });
    let scans =
        dag.ids().filter_map(|id| if let Op::Scan { scan, .. } = dag[id].op { Some(scan) } else { None });
    let scans = Vec::from_iter(BTreeSet::from_iter(scans));
    let mut encoder =
        Encoder { tensors, bodies, formulas: Vec::new(), sizes: FxHashMap::default(), origin_places, scans };

    let input = |port: &crate::Port| schema::Input {
        name: port.name.to_string(),
        dtype: port.dtype,
        shape: encoder.shape(&port.shape),
        pinned: port.pinned.as_ref().map(|Constant(value)| encoder.tensors.add(value)),
        default: port.default.as_ref().map(|Constant(value)| encoder.tensors.add(value)),
        state: None,
    };
    let mut inputs: Vec<_> = dag.inputs.iter().map(input).collect();
    for state in &dag.states {
        let next = state.output.map(|output| dag.outputs[output].1.index());
        let is_left_out = state.initial.is_zeros() && state.initial.byte_len() >= MIN_UNSTORED_BYTES;
        let initial = (!is_left_out).then(|| encoder.tensors.add(&state.initial));
        inputs[state.input].state = Some(schema::State { initial, next });
    }
    let guards = dag.guards.iter().map(|guard| schema::Constraint {
        smaller: encoder.size(guard.smaller),
        larger: encoder.size(guard.larger),
        complaint: guard.message.to_string(),
        origin: encoder.origin(&guard.origin),
    });
    let outputs = dag.outputs[..dag.output_ports().len()].iter();
    Ok(schema::Graph {
        inputs,
        constraints: guards.collect(),
        nodes: dag.ids().map(|id| encoder.node(&dag[id])).collect::<Result<_>>()?,
        outputs: outputs
            .map(|(name, id)| schema::Output { name: name.to_string(), node: id.index() })
            .collect(),
        origins: origins.into_iter().map(|it| origin(it)).collect(),
        formulas: encoder.formulas,
        bodies: Vec::new(),
    })
}

fn origin(origin: &Origin) -> schema::Origin {
    let place = match &origin.place {
        Place::Code(location) => schema::Place::Code(location.to_string()),
        Place::Saved(location) => schema::Place::Code(location.clone()),
        Place::Model(name) => schema::Place::Model(name.clone()),
    };
    schema::Origin { op: origin.op.to_string(), place, precision: origin.precision.map(Into::into) }
}

struct Encoder<'a> {
    tensors: &'a mut Tensors,
    bodies: &'a mut Vec<schema::Graph>,
    formulas: Vec<Formula>,
    sizes: FxHashMap<Dim, Expr>,
    origin_places: FxHashMap<*const Origin, usize>,
    /// Those that are left, in order. The file numbers them from 0.
    scans: Vec<usize>,
}

impl Encoder<'_> {
    fn size(&mut self, size: Dim) -> Expr {
        if let Some(&known) = self.sizes.get(&size) {
            return known;
        }
        let formula = match Formula::of(size, |operand| self.size(operand)) {
            Ok(formula) => formula,
            Err(value) => return Expr::Known(value),
        };
        self.formulas.push(formula);
        *self.sizes.entry(size).or_insert(Expr::Computed { formula: self.formulas.len() - 1 })
    }

    fn shape(&mut self, shape: &[Dim]) -> Vec<Expr> {
        shape.iter().map(|&size| self.size(size)).collect()
    }

    fn origin(&self, origin: &Arc<Origin>) -> usize {
        self.origin_places[&Arc::as_ptr(origin)]
    }

    fn scan(&self, scan: usize) -> usize {
        self.scans.partition_point(|&other| other < scan)
    }

    fn node(&mut self, node: &NodeData) -> Result<schema::Node> {
        Ok(schema::Node {
            op: self.op(&node.op)?,
            operands: node.operands.iter().map(|operand| operand.index()).collect(),
            dtype: node.dtype,
            shape: self.shape(&node.shape),
            origins: node.origins.iter().map(|origin| self.origin(origin)).collect(),
        })
    }

    fn host(&mut self, kind: &HostKind) -> Result<schema::HostKind> {
        use schema::HostKind as Saved;
        let mut body = |dag: &Dag| -> Result<usize> {
            let saved = one_graph(dag, self.tensors, self.bodies)?;
            self.bodies.push(saved);
            Ok(self.bodies.len() - 1)
        };
        Ok(match kind {
            HostKind::Extern(Extern::Size) => Saved::Size,
            HostKind::Extern(Extern::NonZero) => Saved::Nonzero,
            &HostKind::Extern(Extern::Unique { sorted }) => Saved::Unique { sorted },
            HostKind::Extern(Extern::NonMaxSuppression) => Saved::NonMaxSuppression,
            HostKind::Extern(Extern::Custom(op)) => bail!(Unsupported, "saving the custom op {:?}", op.name),
            HostKind::Extern(Extern::Collective(..)) => {
                bail!(Unsupported, "saving a collective, which is for one rank of one job")
            }
            HostKind::If([a, b]) => Saved::If([body(a)?, body(b)?]),
            HostKind::While { body: step, carries } => Saved::While { body: body(step)?, carries: *carries },
            HostKind::Call(segment) => Saved::Call(body(segment)?),
        })
    }

    fn op(&mut self, op: &Op) -> Result<schema::Op> {
        use schema::Op as Saved;
        Ok(match *op {
            Op::Input(input) => Saved::Input(input),
            Op::Constant(Constant(ref tensor)) => Saved::Constant(self.tensors.add(tensor)),
            Op::Literal(scalar) => Saved::Literal(scalar.bits),
            Op::Size(size) => Saved::Size(self.size(size)),
            Op::Iota => Saved::Iota,
            Op::Map(Map::Unary(op)) => Saved::Unary(op),
            Op::Map(Map::Binary(op)) => Saved::Binary(schema::Binary(op)),
            Op::Map(Map::Select) => Saved::Select,
            Op::Map(Map::Cast) => Saved::Cast,
            Op::View(View::Reshape) => Saved::Reshape,
            Op::View(View::Permute(ref order)) => Saved::Permute(order.to_vec()),
            Op::View(View::Expand) => Saved::Expand,
            Op::View(View::Stretch(axis)) => Saved::Stretch { axis },
            Op::View(View::Slice { axis, start, step }) => {
                Saved::Slice { axis, start: self.size(start), step }
            }
            Op::View(View::Pad { axis, before, value }) => {
                Saved::Pad { axis, before: self.size(before), value: value.bits }
            }
            Op::View(View::Window { axis, stride, dilation }) => Saved::Window { axis, stride, dilation },
            Op::View(View::Col2Im { axis, stride, dilation }) => Saved::Unwindow { axis, stride, dilation },
            Op::Concat(axis) => Saved::Concat { axis },
            Op::Reduce(by, ref axes) => Saved::Reduce { by, axes: axes.to_vec() },
            Op::ArgReduce { axis, largest, last } => Saved::ArgReduce { axis, largest, last },
            Op::Gather(axis) => Saved::Gather { axis },
            Op::Scatter(axis, by) => Saved::Scatter { axis, by: by.map(schema::Binary) },
            Op::CumSum(axis) => Saved::Cumsum { axis },
            Op::TopK { axis, largest } => Saved::TopK { axis, largest },
            Op::MatMul => Saved::Matmul,
            Op::Conv(ref conv) => {
                let axis = |&crate::graph::Sliding { stride, dilation, padding }| schema::Sliding {
                    stride,
                    dilation,
                    padding: self.size(padding),
                };
                Saved::Conv { axes: conv.axes.iter().map(axis).collect(), groups: conv.groups }
            }
            Op::Carry { scan, slot } => Saved::Carry { scan: self.scan(scan), slot },
            Op::Element(scan) => Saved::Element { scan: self.scan(scan) },
            Op::Scan { scan, steps, carries } => {
                Saved::Scan { scan: self.scan(scan), steps: self.size(steps), carries }
            }
            Op::Result(number) => Saved::Result(number),
            Op::Host(ref host) => {
                let results = host
                    .results
                    .iter()
                    .map(|(dtype, shape)| schema::Layout { dtype: *dtype, shape: self.shape(shape) });
                let (results, binds) =
                    (results.collect(), host.binds.iter().map(ToString::to_string).collect());
                Saved::Host { kind: self.host(&host.kind)?, results, binds }
            }
            Op::Attention(_) | Op::RawScores(_) | Op::Decode(_) | Op::Parameter => {
                bail!(Internal, "an op of the optimiser's was to be saved")
            }
        })
    }
}
