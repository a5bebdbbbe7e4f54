//! The externs, on the host. They check their operands, which a damaged file may have got wrong.

use std::cmp::Ordering;

use ndarray::{ArrayView1, Axis, Dimension, Ix3};

use crate::error::{Result, bail, ensure, error};
use crate::graph::Extern;
use crate::tensor::{DType, Number, Tensor};

/// No size that is computed from data may reach this.
const SIZE_LIMIT: i64 = 1 << 40;

pub(super) fn run(op: &Extern, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    match (op, operands) {
        (Extern::Size, [value]) => {
            let size = value.item::<i64>()?;
            ensure!(
                (0..SIZE_LIMIT).contains(&size),
                Input,
                "a size of {size} is computed, but sizes must be from 0 and below 2^40"
            );
            Ok(vec![Tensor::from_vec(Vec::<u8>::new(), [size as usize, 0])?])
        }
        (Extern::NonZero, [mask]) => Ok(vec![nonzero(mask)?]),
        (&Extern::Unique { sorted }, [rows]) if rows.shape().len() == 2 => unique(rows, sorted),
        (Extern::NonMaxSuppression, [corners, scores, limit, overlap, floor]) => {
            Ok(vec![suppress(corners, scores, limit.item()?, overlap.item()?, floor.item()?)?])
        }
        _ => bail!(Format, "{op:?} cannot take {operands:?}"),
    }
}

fn nonzero(mask: &Tensor) -> Result<Tensor> {
    let (shape, mask) = (mask.shape(), mask.as_slice::<bool>()?);
    let found = || (0..).zip(mask).filter_map(|(place, &is_set)| is_set.then_some(place));
    Tensor::build(DType::I64, &[found().count(), shape.len()], |bytes| {
        for (index, mut place) in bytes.chunks_exact_mut(8 * shape.len().max(1)).zip(found()) {
            for (coordinate, &size) in index.chunks_exact_mut(8).zip(shape).rev() {
                coordinate.copy_from_slice(&i64::to_ne_bytes(place % size as i64));
                place /= size as i64;
            }
        }
        Ok(())
    })
}

/// NaN is larger than any number, and equal to itself.
fn unique(rows: &Tensor, sorted: bool) -> Result<Vec<Tensor>> {
    let (count, width, numbers) = (rows.shape()[0], rows.shape()[1], Vec::from_iter(rows.numbers()?));
    let by_value = |(a, b): (&Number, &Number)| a.sort_order(*b);
    let row = |number: usize| numbers[number * width..][..width].iter();
    let compare = |&a: &usize, &b: &usize| {
        row(a).zip(row(b)).map(by_value).find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
    };
    // This also counts the memory of the results, which an empty tensor may have any number of rows for.
    let mut inverse = Tensor::zeros(DType::I64, &[count])?.to_vec::<i64>()?;
    let mut order = Vec::from_iter(0..count);
    order.sort_by(compare);
    let mut groups = Vec::from_iter(order.chunk_by(|a, b| compare(a, b).is_eq()));
    if !sorted {
        groups.sort_by_key(|group| group[0]);
    }
    (0..).zip(&groups).for_each(|(number, group)| group.iter().for_each(|&row| inverse[row] = number));
    let (firsts, counts) = groups.iter().map(|group| (group[0] as i64, group.len() as i64)).unzip();
    let vector = |values: Vec<i64>| Ok(Tensor::from(ndarray::Array1::from(values)));
    [firsts, inverse, counts].into_iter().map(vector).collect()
}

/// Greedy non-maximum suppression, for each class of each image. Of equal scores the earlier box comes first.
fn suppress(corners: &Tensor, scores: &Tensor, limit: i64, overlap: f32, floor: f32) -> Result<Tensor> {
    let unfit = || error!(Format, "the boxes {corners:?} do not fit the scores {scores:?}");
    let [corners, scores] =
        [corners, scores].map(|it| it.view::<f32>().ok()?.into_dimensionality::<Ix3>().ok());
    let (corners, scores) = corners.zip(scores).ok_or_else(unfit)?;
    let (images, _, count) = scores.dim();
    (corners.raw_dim().slice() == [images, count, 4]).then_some(()).ok_or_else(unfit)?;
    let mut selected = Vec::new();
    for ((image, corners), scores) in
        (0..).zip(corners.outer_iter()).zip(scores.outer_iter()).filter(|_| count > 0)
    {
        let boxes: Vec<_> = corners.axis_iter(Axis(0)).map(Rectangle::of).collect();
        for (class, scores) in (0..).zip(scores.outer_iter()) {
            let mut candidates = Vec::from_iter((0..count).filter(|&number| scores[number] > floor));
            candidates.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap_or(Ordering::Equal));
            let mut kept = Vec::<Rectangle>::new();
            for number in candidates {
                if kept.len() as i64 >= limit {
                    break;
                }
                if !kept.iter().any(|other| other.overlaps(&boxes[number], overlap)) {
                    kept.push(boxes[number]);
                    selected.extend([image, class, number as i64]);
                }
            }
        }
    }
    let shape = [selected.len() / 3, 3];
    Tensor::from_vec(selected, shape)
}

#[derive(Clone, Copy)]
struct Rectangle {
    low: [f32; 2],
    high: [f32; 2],
    area: f32,
}

impl Rectangle {
    /// From any two opposite corners.
    fn of(corners: ArrayView1<'_, f32>) -> Self {
        let low = [0, 1].map(|axis| corners[axis].min(corners[axis + 2]));
        let high = [0, 1].map(|axis| corners[axis].max(corners[axis + 2]));
        Self { low, high, area: (high[0] - low[0]) * (high[1] - low[1]) }
    }

    /// Whether the intersection over the union is above `threshold`.
    fn overlaps(&self, other: &Self, threshold: f32) -> bool {
        let side = |axis: usize| self.high[axis].min(other.high[axis]) - self.low[axis].max(other.low[axis]);
        let common = side(0).max(0.0) * side(1).max(0.0);
        common > 0.0 && common / (self.area + other.area - common) > threshold
    }
}
