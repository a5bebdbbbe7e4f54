//! Ops that only move elements.

use crate::error::Result;
use crate::graph::View;
use crate::graph::arithmetic::number;
use crate::tensor::{DType, Number, Sealed, Sizes, Tensor, with_element};

pub(super) type Numbers<'a> = Box<dyn Iterator<Item = Number> + 'a>;

/// The elements of `source` broadcast to `shape`, and maybe more after them.
pub(super) fn numbers<'a>(source: &'a Tensor, shape: &'a [usize]) -> Result<Numbers<'a>> {
    if source.shape() == shape {
        return source.numbers();
    }
    let offsets = broadcast(source.shape(), shape);
    with_element!(source.dtype(), T => {
        let elements = source.as_slice::<T>()?;
        Ok(Box::new(offsets.map(|offset| elements[offset].to_number())))
    })
}

/// For each element of `to`, its offset in `from`, which is broadcast to `to`. The sequence repeats for ever.
pub(super) fn broadcast<'a>(from: &'a [usize], to: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
    let mut at = vec![0; to.len()];
    std::iter::repeat_with(move || {
        let place = |offset, (&index, &size): (&i64, &usize)| offset * size + (index as usize).min(size - 1);
        let offset = at.iter().zip(from).fold(0, place);
        advance(&mut at, to);
        offset
    })
}

pub(super) fn expand(source: &Tensor, shape: &[usize]) -> Result<Tensor> {
    match source.shape() == shape {
        true => Ok(source.clone()),
        false => Tensor::from_numbers(source.dtype(), shape, numbers(source, shape)?),
    }
}

pub(super) fn view(view: &View, source: &Tensor, shape: &[usize], sizes: &Sizes) -> Result<Tensor> {
    let (zero, last) = (Number::Integer(0), shape.len().saturating_sub(1));
    match *view {
        View::Reshape => source.reshape(shape),
        View::Permute(ref order) => rearrange(source, shape, zero, |at, from| {
            order.iter().zip(at).for_each(|(&axis, &index)| from[axis] = index);
        }),
        View::Expand | View::Stretch(_) => expand(source, shape),
        View::Slice { axis, start, step } => {
            let start = sizes.eval(start)?;
            rearrange(source, shape, zero, |at, from| from[axis] = start + at[axis] * step)
        }
        View::Pad { axis, before, value } => {
            let before = sizes.eval(before)?;
            rearrange(source, shape, number(value), |at, from| from[axis] = at[axis] - before)
        }
        View::Window { axis, stride, dilation } => {
            rearrange(source, shape, zero, |at, from| from[axis] = at[axis] * stride + at[last] * dilation)
        }
        View::Col2Im { axis, stride, dilation } => rearrange(source, shape, zero, |at, from| {
            let start = at[axis] - at[last] * dilation;
            from[axis] = if start % stride == 0 { start / stride } else { -1 };
        }),
    }
}

/// Takes each element from `source`, or `fill` where that has none. `locate` is given the element's
/// index, and a copy to turn into the index in `source`.
fn rearrange(
    source: &Tensor,
    shape: &[usize],
    fill: Number,
    locate: impl Fn(&[i64], &mut [i64]),
) -> Result<Tensor> {
    let (mut at, mut from) = (vec![0; shape.len()], vec![0; shape.len()]);
    let offsets = std::iter::repeat_with(|| {
        from.copy_from_slice(&at);
        locate(&at, &mut from);
        advance(&mut at, shape);
        offset(from.iter().copied(), source.shape())
    });
    with_element!(source.dtype(), T => {
        let (elements, fill) = (source.as_slice::<T>()?, T::from_number(fill));
        Tensor::from_elements(shape, offsets.map(|offset| offset.map_or(fill, |offset| elements[offset])))
    })
}

/// Steps to the next index in row-major order.
pub(super) fn advance(index: &mut [i64], shape: &[usize]) {
    for (index, &size) in index.iter_mut().zip(shape).rev() {
        *index += 1;
        if *index < size as i64 {
            return;
        }
        *index = 0;
    }
}

/// Where an index is in row-major order, if it is within `shape`.
pub(super) fn offset(index: impl Iterator<Item = i64>, shape: &[usize]) -> Option<usize> {
    index.zip(shape).try_fold(0, |offset, (index, &size)| {
        (0..size as i64).contains(&index).then(|| offset * size + index as usize)
    })
}

/// Joins `pieces` along an axis. For axis 0, they may also lack it.
pub(super) fn concat(pieces: &[Tensor], axis: usize, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let rows: usize = shape[..axis].iter().product();
    Tensor::build(dtype, shape, |mut rest| {
        for row in 0..rows {
            for piece in pieces {
                let length = piece.byte_len() / rows;
                let (target, later) = rest.split_at_mut(length);
                target.copy_from_slice(&piece.bytes()?[row * length..][..length]);
                rest = later;
            }
        }
        Ok(())
    })
}

/// One element along axis 0 of a sequence, which may have yet to be broadcast.
pub(super) fn element(sequence: &Tensor, step: usize, shape: &[usize]) -> Result<Tensor> {
    let (steps, small) = (sequence.shape()[0], &sequence.shape()[1..]);
    let length = sequence.byte_len() / steps;
    let bytes = &sequence.bytes()?[step.min(steps - 1) * length..][..length];
    expand(&Tensor::from_bytes(sequence.dtype(), small, bytes)?, shape)
}
