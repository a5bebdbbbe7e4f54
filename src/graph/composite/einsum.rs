//! Einstein summation.

use rustc_hash::FxHashMap;

use crate::error::{Result, ensure, error};
use crate::graph::{Graph, MAX_RANK, Node};
use crate::tensor::Dim;

/// Names an axis in an equation: a letter, or below 0 one of an ellipsis, counted from its end.
type Label = isize;

/// A tensor with a label for each axis.
struct Term<'g> {
    node: Node<'g>,
    labels: Vec<Label>,
}

impl Graph {
    /// NumPy's `einsum`, as a chain of matmuls from left to right.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// # let graph = Graph::new();
    /// let [a, b] = ["a", "b"].map(|name| graph.input(name, DType::F32, (8, 20, 64)));
    /// assert_eq!(graph.einsum("hqd,hkd->qk", [a, b]).shape(), [20, 20].into());
    /// ```
    #[track_caller]
    pub fn einsum<'g>(&'g self, equation: &str, operands: impl IntoIterator<Item = Node<'g>>) -> Node<'g> {
        let operands = Vec::from_iter(operands);
        self.op("einsum", || einsum(&equation.replace(' ', ""), &operands))
    }
}

fn product(sizes: &[Dim]) -> Dim {
    sizes.iter().copied().product()
}

fn einsum<'g>(equation: &str, inputs: &[Node<'g>]) -> Result<Node<'g>> {
    let misfit = || error!(Graph, "the equation {equation:?} does not fit {inputs:?}");
    let (left, right) =
        equation.split_once("->").map_or((equation, None), |(left, right)| (left, Some(right)));
    ensure!(left.split(',').count() == inputs.len(), Graph, "{}", misfit());
    let mut terms = Vec::new();
    for (text, &node) in left.split(',').zip(inputs) {
        let labels = labels(text, (node.rank() + 3).saturating_sub(text.len()));
        terms.push(Term {
            node,
            labels: labels.filter(|labels| labels.len() == node.rank()).ok_or_else(misfit)?,
        });
    }

    let mut all: Vec<Label> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let output = match right {
        Some(text) => {
            labels(text, all.first().map_or(0, |&first| first.min(0).unsigned_abs())).ok_or_else(misfit)?
        }
        None => all
            .chunk_by(Label::eq)
            .filter(|uses| uses.len() == 1 || uses[0] < 0)
            .map(|uses| uses[0])
            .collect(),
    };
    ensure!(
        output.len() <= MAX_RANK && output.iter().all(|label| all.contains(label)),
        Graph,
        "{}",
        misfit()
    );

    let last_use: FxHashMap<Label, usize> = terms
        .iter()
        .enumerate()
        .flat_map(|(number, term)| term.labels.iter().map(move |&label| (label, number)))
        .collect();
    let mut result: Option<Term<'g>> = None;
    for (number, term) in terms.into_iter().enumerate() {
        let is_needed = |label: &Label| output.contains(label) || last_use[label] > number;
        let term = term.diagonal()?;
        result = Some(match result {
            None => term.sum_unless(is_needed),
            Some(earlier) => earlier.contract(term, is_needed)?,
        });
    }
    Ok(result.ok_or_else(misfit)?.arranged(&output))
}

/// The labels of one term of an equation, whose ellipsis, if it has one, stands for `hidden` axes.
fn labels(text: &str, hidden: usize) -> Option<Vec<Label>> {
    let letters = |text: &str| -> Option<Vec<Label>> {
        text.bytes().map(|letter| letter.is_ascii_alphabetic().then_some(letter.into())).collect()
    };
    match text.split_once("...") {
        Some((before, after)) => {
            Some([letters(before)?, (-(hidden as isize)..0).collect(), letters(after)?].concat())
        }
        None => letters(text),
    }
}

impl<'g> Term<'g> {
    fn axes(&self, labels: &[Label]) -> Vec<isize> {
        labels
            .iter()
            .filter_map(|label| self.labels.iter().position(|own| own == label))
            .map(|axis| axis as isize)
            .collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        self.axes(labels).into_iter().map(|axis| self.node.dim(axis)).collect()
    }

    fn arranged(&self, labels: &[Label]) -> Node<'g> {
        self.node.permute(self.axes(labels))
    }

    /// Keeps only the elements whose indices are equal along axes with one label.
    fn diagonal(mut self) -> Result<Self> {
        for repeat in (0..self.labels.len()).rev() {
            let Some(first) = self.labels[..repeat].iter().position(|&label| label == self.labels[repeat])
            else {
                continue;
            };
            let (node, shape) = (self.node, self.node.shape());
            node.graph()
                .require_equal(shape[first], shape[repeat], || format!("{node:?} has no such diagonal"))?;
            self.node = node.gather(repeat as isize, node.positions(first)).squeeze(repeat as isize);
            self.labels.remove(repeat);
            node.graph().check()?;
        }
        Ok(self)
    }

    fn sum_unless(self, is_kept: impl Fn(&Label) -> bool) -> Self {
        let (labels, summed): (Vec<Label>, Vec<Label>) = self.labels.iter().partition(|label| is_kept(label));
        Self { node: self.node.sum(self.axes(&summed)), labels }
    }

    /// The contraction with `other`, summed over the labels that nothing needs later.
    fn contract(self, other: Self, is_needed: impl Fn(&Label) -> bool) -> Result<Self> {
        let graph = self.node.graph();
        let right = other.sum_unless(|label| is_needed(label) || self.labels.contains(label));
        let left = self.sum_unless(|label| is_needed(label) || right.labels.contains(label));
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let columns: Vec<Label> =
            right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let (batch, summed): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| is_needed(label));

        let depth = graph.broadcast_shape(&[&left.sizes(&summed), &right.sizes(&summed)])?;
        // `[batch.., own, depth]`.
        let matrices = |term: &Self, own: &[Label]| {
            let (outer, sizes) = (term.sizes(&batch), term.sizes(own));
            let whole =
                term.arranged(&[&batch, own, &summed].concat()).expand([&outer[..], &sizes, &depth].concat());
            whole.reshape([&outer[..], &[product(&sizes), product(&depth)]].concat())
        };
        let (a, b) = (matrices(&left, &rows), matrices(&right, &columns).transpose(-1, -2));
        let node = if summed.is_empty() { a * b } else { a.matmul(b) };
        graph.check()?;
        let shape = [&node.shape()[..batch.len()], &left.sizes(&rows), &right.sizes(&columns)].concat();
        Ok(Self { node: node.reshape(shape), labels: [batch, rows, columns].concat() })
    }
}
