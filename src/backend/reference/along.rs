//! Ops that work along axes: reductions, running sums, ranking, gather and scatter.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp};

use super::collected;
use super::views::{advance, offset};
use crate::backend::index_out_of_range;
use crate::error::Result;
use crate::graph::arithmetic::{binary, number};
use crate::tensor::{DType, Number, Sealed, Tensor, with_element};

pub(super) fn reduce(op: ReduceOp, axes: &[usize], source: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let mut totals =
        collected(shape.iter().product(), std::iter::repeat(number(op.identity(source.dtype()))))?;
    let mut at = vec![0; shape.len()];
    for value in source.numbers()? {
        let kept = at.iter().enumerate().map(|(axis, &index)| if axes.contains(&axis) { 0 } else { index });
        if let Some(total) = offset(kept, shape).map(|offset| &mut totals[offset]) {
            *total = binary(op.combiner(), *total, value);
        }
        advance(&mut at, source.shape());
    }
    Tensor::from_numbers(source.dtype(), shape, totals)
}

pub(super) fn arg_reduce(
    axis: usize,
    largest: bool,
    last: bool,
    source: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    let beats = |new: Number, old: Number| {
        let (smaller, larger) = if largest { (old, new) } else { (new, old) };
        !old.to_f64().is_nan()
            && (new.to_f64().is_nan() || bool::from_number(binary(BinaryOp::Less, smaller, larger)))
    };
    by_lines(axis, DType::I64, shape, |line| {
        let best = (0..)
            .zip(line.of(source)?)
            .reduce(|old, new| if beats(new.1, old.1) || last && !beats(old.1, new.1) { new } else { old });
        Ok(best.map(|(position, _)| Number::Integer(position)).into_iter().collect())
    })
}

pub(super) fn cumsum(axis: usize, source: &Tensor) -> Result<Tensor> {
    by_lines(axis, source.dtype(), source.shape(), |line| {
        let mut sums = line.of(source)?;
        (1..sums.len()).for_each(|at| sums[at] = binary(BinaryOp::Add, sums[at - 1], sums[at]));
        Ok(sums)
    })
}

pub(super) fn top_k(axis: usize, largest: bool, source: &Tensor, shape: &[usize]) -> Result<Tensor> {
    by_lines(axis, DType::I64, shape, |line| {
        let mut ranked: Vec<_> = (0..).zip(line.of(source)?).collect();
        ranked.sort_by(|&(_, a), &(_, b)| if largest { b.sort_order(a) } else { a.sort_order(b) });
        Ok(ranked[..shape[axis]].iter().map(|&(position, _)| Number::Integer(position)).collect())
    })
}

pub(super) fn gather(axis: usize, data: &Tensor, positions: &Tensor) -> Result<Tensor> {
    by_lines(axis, data.dtype(), positions.shape(), |line| {
        let pick = |position| line.at(data, resolve(position, data.shape()[axis])?);
        line.of(positions)?.into_iter().map(pick).collect()
    })
}

pub(super) fn scatter(
    axis: usize,
    combiner: Option<BinaryOp>,
    data: &Tensor,
    positions: &Tensor,
    updates: &Tensor,
) -> Result<Tensor> {
    by_lines(axis, data.dtype(), data.shape(), |line| {
        let mut values = line.of(data)?;
        for (position, update) in line.of(positions)?.into_iter().zip(line.of(updates)?) {
            let target = &mut values[resolve(position, data.shape()[axis])?];
            *target = combiner.map_or(update, |op| binary(op, *target, update));
        }
        Ok(values)
    })
}

/// A position from the user's data as an index below `size`.
fn resolve(position: Number, size: usize) -> Result<usize> {
    let (position, size) = (i64::from_number(position), size as i64);
    let index = (-size..size).contains(&position).then(|| position.rem_euclid(size) as usize);
    index.ok_or_else(|| index_out_of_range(None::<&str>, position, size))
}

/// The elements that differ only in their index along one axis.
struct Line {
    axis: usize,
    /// The index over all the earlier axes.
    outer: usize,
    /// The index over all the later axes, which is below `stride`.
    inner: usize,
    stride: usize,
}

impl Line {
    fn offset(&self, shape: &[usize], index: usize) -> usize {
        (self.outer * shape[self.axis] + index) * self.stride + self.inner
    }

    fn at(&self, tensor: &Tensor, index: usize) -> Result<Number> {
        let offset = self.offset(tensor.shape(), index);
        with_element!(tensor.dtype(), T => Ok(tensor.as_slice::<T>()?[offset].to_number()))
    }

    fn of(&self, tensor: &Tensor) -> Result<Vec<Number>> {
        let offsets = (0..).map(|index| self.offset(tensor.shape(), index));
        with_element!(tensor.dtype(), T => {
            let elements = tensor.as_slice::<T>()?;
            collected(tensor.shape()[self.axis], offsets.map(|offset| elements[offset].to_number()))
        })
    }
}

/// A tensor, not empty, whose every line along `axis` is given by `compute`.
fn by_lines(
    axis: usize,
    dtype: DType,
    shape: &[usize],
    compute: impl Fn(&Line) -> Result<Vec<Number>>,
) -> Result<Tensor> {
    let (outers, stride): (usize, usize) =
        (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
    Tensor::build(dtype, shape, |bytes| {
        for number in 0..outers * stride {
            let line = Line { axis, outer: number / stride, inner: number % stride, stride };
            for (index, value) in compute(&line)?.into_iter().enumerate() {
                let target = &mut bytes[line.offset(shape, index) * dtype.size()..][..dtype.size()];
                with_element!(dtype, T => target.copy_from_slice(bytemuck::bytes_of(&T::from_number(value))));
            }
        }
        Ok(())
    })
}
