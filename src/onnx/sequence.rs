//! The values of a model that are not tensors: sequences, and optional values.
//!
//! A sequence whose length is known is a list of nodes. Any other is *ragged*: two tensors, which loops and branches
//! carry like any others. So the graph needs no type for sequences.

use super::call::Call;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Graph, Node, Region};
use crate::tensor::{DType, Dim, Shape};

/// An optional value that is present is that value.
#[derive(Clone)]
pub enum Value<'g> {
    Tensor(Node<'g>),
    List(Vec<Node<'g>>),
    Ragged(Ragged<'g>),
    Absent,
}

/// For each axis of a sequence's tensors, the size that all of them have, if there is one.
type Common = Vec<Option<Dim>>;
/// The type and the sizes of a sequence's tensors, if it has any.
pub type Elements = Option<(DType, Common)>;

#[derive(Clone)]
pub struct Ragged<'g> {
    /// The tensors, flattened, one after another.
    data: Node<'g>,
    /// `I64[length, rank]`.
    shapes: Node<'g>,
    common: Common,
}

/// A value without its nodes.
#[derive(Clone, PartialEq)]
pub enum Form {
    Tensor,
    List(usize),
    Ragged(Common),
    Absent,
}

fn meet(a: &Common, b: &Common) -> Result<Common> {
    ensure!(
        a.len() == b.len(),
        Unsupported,
        "a sequence of tensors of different ranks, whose length is not fixed"
    );
    Ok(a.iter().zip(b).map(|(a, b)| a.filter(|_| a == b)).collect())
}

/// The nodes of some values, and their forms as they are outside `region`.
pub fn flatten<'g>(values: &[Value<'g>], region: &Region<'g>) -> (Vec<Node<'g>>, Vec<Form>) {
    let (nodes, forms): (Vec<_>, _) = values
        .iter()
        .map(|value| match value {
            Value::Tensor(node) => (vec![*node], Form::Tensor),
            Value::List(nodes) => (nodes.clone(), Form::List(nodes.len())),
            Value::Ragged(it) => (vec![it.data, it.shapes], Form::Ragged(it.outer_sizes(region))),
            Value::Absent => (Vec::new(), Form::Absent),
        })
        .unzip();
    (nodes.concat(), forms)
}

pub fn unflatten<'g>(forms: &[Form], nodes: Vec<Node<'g>>) -> Vec<Value<'g>> {
    let mut nodes = nodes.into_iter();
    forms.iter().map(|form| form.take(&mut nodes)).collect()
}

impl Form {
    /// The forms that hold both of these, if their nodes correspond.
    pub fn meet_all(a: &[Self], b: &[Self]) -> Option<Vec<Self>> {
        let pairs = a.iter().zip(b).map(|pair| match pair {
            (Self::Ragged(a), Self::Ragged(b)) => meet(a, b).ok().map(Self::Ragged),
            (a, b) => (a == b).then(|| a.clone()),
        });
        pairs.collect::<Option<_>>().filter(|_| a.len() == b.len())
    }

    /// A value of this form, from the next of `nodes`.
    pub fn take<'g>(&self, nodes: &mut impl Iterator<Item = Node<'g>>) -> Value<'g> {
        let mut next = || nodes.next().expect("the nodes are of these forms");
        match self {
            Self::Tensor => Value::Tensor(next()),
            Self::List(length) => Value::List((0..*length).map(|_| next()).collect()),
            Self::Ragged(common) => {
                Value::Ragged(Ragged { data: next(), shapes: next(), common: common.clone() })
            }
            Self::Absent => Value::Absent,
        }
    }
}

impl<'g> Value<'g> {
    pub fn tensor(&self) -> Result<Node<'g>> {
        if let Self::Tensor(node) = self { Ok(*node) } else { bail!(Format, "a value is not a tensor") }
    }

    pub fn length(&self) -> Result<Dim> {
        match self {
            Self::List(nodes) => Ok(nodes.len().into()),
            Self::Ragged(ragged) => Ok(ragged.shapes.dim(0)),
            _ => bail!(Format, "a value is not a sequence"),
        }
    }

    /// The type and the sizes outside `region` of a sequence's tensors. `None` if it has none, or is no sequence.
    pub fn elements(&self, region: &Region<'g>) -> Result<Elements> {
        let has_some =
            matches!(self, Self::Ragged(_)) || matches!(self, Self::List(nodes) if !nodes.is_empty());
        let ragged = has_some.then(|| self.ragged()).transpose()?;
        Ok(ragged.map(|it| (it.data.dtype(), it.outer_sizes(region))))
    }

    /// This value as a sequence that can also hold tensors like `elements`.
    pub fn widened(&self, graph: &'g Graph, elements: Elements) -> Result<Self> {
        let Some((dtype, common)) = elements.filter(|_| self.length().is_ok()) else {
            return Ok(self.clone());
        };
        Ok(Self::Ragged(match self {
            Self::List(nodes) if nodes.is_empty() => Ragged {
                data: graph.full(dtype, [0], 0),
                shapes: graph.full(DType::I64, [0, common.len()], 0),
                common,
            },
            _ => self.ragged().and_then(|own| Ok(Ragged { common: meet(&own.common, &common)?, ..own }))?,
        }))
    }

    fn ragged(&self) -> Result<Ragged<'g>> {
        match self {
            Self::List(nodes) => Ragged::join(&nodes.iter().copied().map(Ragged::of).collect::<Vec<_>>()),
            Self::Ragged(ragged) => Ok(ragged.clone()),
            _ => bail!(Format, "a value is not a sequence"),
        }
    }

    /// The nodes of a list, and a position among `extra` more than those, if it is a constant.
    fn listed(
        &self,
        call: &Call<'_, '_, 'g>,
        position: Node<'g>,
        extra: i64,
    ) -> Result<Option<(Vec<Node<'g>>, usize)>> {
        let (Self::List(nodes), Some(position)) = (self, call.try_size(position).and_then(Dim::known)) else {
            return Ok(None);
        };
        let length = nodes.len() as i64;
        ensure!(
            (-length..length + extra).contains(&position),
            Graph,
            "a sequence of {length} has no position {position}"
        );
        Ok(Some((nodes.clone(), (position + i64::from(position < 0) * length) as usize)))
    }

    pub fn at(&self, call: &Call<'_, '_, 'g>, position: Node<'g>) -> Result<Node<'g>> {
        if let Some((nodes, place)) = self.listed(call, position, 0)? {
            return Ok(nodes[place]);
        }
        let (ragged, position) = (self.ragged()?, position.reshape(()));
        let (row, counts) = (ragged.shapes.take(0, position), ragged.shapes.product(1));
        let size =
            |(axis, size): (usize, &Option<Dim>)| size.unwrap_or_else(|| row.slice(0, axis..=axis).to_dim());
        let shape: Shape = ragged.common.iter().enumerate().map(size).collect();
        let start = (counts.cumsum(0) - counts).take(0, position);
        Ok(ragged.data.take(0, call.graph().iota(shape.elements()) + start).reshape(shape))
    }

    /// With no `position`, the tensor goes at the end.
    pub fn insert(
        &self,
        call: &Call<'_, '_, 'g>,
        tensor: Node<'g>,
        position: Option<Node<'g>>,
    ) -> Result<Self> {
        if let Some((mut nodes, place)) =
            self.listed(call, position.unwrap_or(call.graph().constant(self.length()?)), 1)?
        {
            nodes.insert(place, tensor);
            return Ok(Self::List(nodes));
        }
        if self.length()? == Dim::ZERO && matches!(self, Self::List(_)) {
            return Ok(Self::List(vec![tensor]));
        }
        let (ragged, new) = (self.ragged()?, Ragged::of(tensor));
        let Some(position) = position else { return Ragged::join(&[ragged, new]).map(Self::Ragged) };
        let place = ragged.place(position);
        Ragged::join(&[ragged.part(Dim::ZERO, place), new, ragged.part(place, self.length()?)])
            .map(Self::Ragged)
    }

    pub fn erase(&self, call: &Call<'_, '_, 'g>, position: Node<'g>) -> Result<Self> {
        if let Some((mut nodes, place)) = self.listed(call, position, 0)? {
            _ = nodes.remove(place);
            return Ok(Self::List(nodes));
        }
        let ragged = self.ragged()?;
        let place = ragged.place(position);
        Ragged::join(&[ragged.part(Dim::ZERO, place), ragged.part(place + 1, self.length()?)])
            .map(Self::Ragged)
    }

    /// The pieces of `x` along an axis, which have the `I64` vector of `lengths`. All have the length `common`, if given.
    pub fn split(
        x: Node<'g>,
        axis: usize,
        lengths: Node<'g>,
        common: Option<Dim>,
        keeps_axis: bool,
    ) -> Result<Self> {
        let (graph, shape) = (x.graph(), x.shape());
        if common.is_none() {
            graph.require_equal(lengths.sum(0).to_dim(), shape[axis], || {
                format!("the parts do not add up to axis {axis} of {shape}")
            })?;
        }
        let kept = || (0..shape.len()).filter(|&other| keeps_axis || other != axis);
        let column = |other| {
            if other == axis { lengths } else { graph.constant(shape[other]).expand(lengths.shape()) }
        };
        let shapes = graph.concat(
            1,
            kept().map(|other| column(other).unsqueeze(1)).chain([graph.full(
                DType::I64,
                (lengths.dim(0), 0),
                0,
            )]),
        );
        let flat = x.reshape([shape.elements()]);
        let data = places(&shape, axis, lengths)
            .map_or(flat, |places| graph.full(x.dtype(), flat.shape(), 0).scatter(0, places, flat));
        Ok(Self::Ragged(Ragged {
            data,
            shapes,
            common: kept().map(|other| if other == axis { common } else { Some(shape[other]) }).collect(),
        }))
    }

    pub fn concat(&self, graph: &'g Graph, axis: isize, is_new: bool) -> Result<Node<'g>> {
        if let Self::List(nodes) = self {
            return Ok(if is_new {
                graph.stack(axis, nodes.clone())
            } else {
                graph.concat(axis, nodes.clone())
            });
        }
        let Ragged { data, shapes, common } = self.ragged()?;
        let rank = (common.len() + usize::from(is_new)) as isize;
        ensure!((-rank..rank).contains(&axis), Graph, "the result has no axis {axis}");
        let (axis, column) =
            (axis.rem_euclid(rank) as usize, |axis: usize| shapes.slice(1, axis..=axis).squeeze(1));
        let size = |(other, size): (usize, &Option<Dim>)| match *size {
            size if other == axis && !is_new => {
                Ok(size.map_or_else(|| column(axis).sum(0).to_dim(), |it| it * shapes.dim(0)))
            }
            Some(size) => Ok(size),
            None => {
                let [min, max] = [column(other).min(0), column(other).max(0)].map(Node::to_dim);
                graph.require_equal(min, max, || format!("the tensors differ along axis {other}"))
            }
        };
        let shape = common.iter().enumerate().map(size).collect::<Result<Shape>>()?;
        match is_new {
            true => data.reshape([&[shapes.dim(0)], &shape[..]].concat()).move_axis(0, axis),
            false => Ok(places(&shape, axis, column(axis))
                .map_or(data, |places| data.take(0, places))
                .reshape(shape)),
        }
    }
}

/// For each element of a tensor of `shape`, where it is in the ragged data of its pieces along `axis`, which have
/// `lengths`. `None` if each is at its own place.
fn places<'g>(shape: &Shape, axis: usize, lengths: Node<'g>) -> Option<Node<'g>> {
    let (graph, [outer, inner]) =
        (lengths.graph(), [&shape[..axis], &shape[axis + 1..]].map(|sizes| Shape::from(sizes).elements()));
    (outer != Dim::ONE).then_some(())?;
    let (along, ends) = (graph.iota(shape[axis]), lengths.cumsum(0));
    let piece = ends.less_equal(along.unsqueeze(1)).cast(DType::I64).sum(1);
    let (start, length) = ((ends - lengths).take(0, piece), lengths.take(0, piece));
    let rows = start * outer + graph.iota(outer).unsqueeze(1) * length + along - start;
    Some((rows.unsqueeze(2) * inner + graph.iota(inner)).reshape([shape.elements()]))
}

impl<'g> Ragged<'g> {
    fn of(tensor: Node<'g>) -> Self {
        let (graph, shape) = (tensor.graph(), tensor.shape());
        let sizes = shape.iter().map(|&size| graph.constant(size).reshape((1, 1)));
        let shapes = graph.concat(1, sizes.chain([graph.full(DType::I64, (1, 0), 0)]));
        Self {
            data: tensor.reshape([shape.elements()]),
            shapes,
            common: shape.iter().copied().map(Some).collect(),
        }
    }

    fn join(parts: &[Self]) -> Result<Self> {
        let first = parts.first().ok_or_else(|| error!(Graph, "the sequence is empty"))?;
        let common =
            parts.iter().try_fold(first.common.clone(), |common, part| meet(&common, &part.common))?;
        let joined = |field: fn(&Self) -> Node<'g>| first.data.graph().concat(0, parts.iter().map(field));
        Ok(Self { data: joined(|part| part.data), shapes: joined(|part| part.shapes), common })
    }

    fn outer_sizes(&self, region: &Region<'g>) -> Common {
        self.common.iter().map(|size| size.filter(|&size| !region.is_local(size))).collect()
    }

    /// A position, which counts from the end if it is negative, as a size.
    fn place(&self, position: Node<'g>) -> Dim {
        let position = position.reshape(()).cast(DType::I64);
        position.less(0).select(position + self.shapes.dim(0), position).to_dim()
    }

    fn part(&self, start: Dim, end: Dim) -> Self {
        let offset = |place: Dim| self.shapes.slice(0, ..place).product(1).sum(0).to_dim();
        Self {
            data: self.data.slice(0, offset(start)..offset(end)),
            shapes: self.shapes.slice(0, start..end),
            common: self.common.clone(),
        }
    }
}
