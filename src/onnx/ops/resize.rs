//! `Resize` and `Upsample`, one axis at a time.

use super::{Operator, one};
use crate::error::{Result, bail, ensure};
use crate::graph::{Filter, Node};
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim, Number, Tensor};

pub const OPERATORS: &[Operator] = &[
    one(
        "Resize",
        "antialias axes:ints coordinate_transformation_mode:string=half_pixel|half_pixel_symmetric|pytorch_half_pixel|\
         align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize cubic_coeff_a:float exclude_outside \
         extrapolation_value:float keep_aspect_ratio_policy:string=stretch|not_larger|not_smaller mode:string=nearest|linear|cubic \
         nearest_mode:string=round_prefer_floor|round_prefer_ceil|floor|ceil",
        resize,
    ),
    one("Upsample", "mode:string=nearest|linear|bilinear scales:floats", resize),
];

/// Named sizes are scaled by multiples of one over this, which `f32` multiplies with exactly.
const FINEST_SCALE: i64 = 256;

/// How one axis changes.
struct Change<'g> {
    axis: isize,
    old: Dim,
    new: Dim,
    /// `None` stands for exactly `new / old`.
    scale: Option<f64>,
    /// In place of `scale`, an `F64` that only a run can tell.
    computed_scale: Option<Node<'g>>,
    /// The part of the axis that is kept, as shares of it.
    region: [f64; 2],
}

/// Whether this is `Upsample`, or the `Resize` of opset 10 that took over its inputs and its rules.
fn is_early(call: &Call<'_, '_, '_>) -> bool {
    call.opset < 11 || call.node.operator == "Upsample"
}

fn resize<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, mode) = (call.input(0)?, call.choice("mode", "nearest"));
    let transformation = call
        .choice("coordinate_transformation_mode", if is_early(call) { "asymmetric" } else { "half_pixel" });
    let crops = transformation == "tf_crop_and_resize";
    let mut resized = match x.dtype() {
        _ if mode == "nearest" => x,
        dtype if dtype.is_float() => x.widened()?,
        dtype => x.cast(if dtype.size() <= 2 { DType::F32 } else { DType::F64 }),
    };
    let mut outside = Vec::new();
    // What shrinks comes first, and the last axis, which is gathered element by element, is taken where there is least.
    let mut changes = changes(call, crops)?;
    changes.sort_by_key(|it| {
        let later_axes = x.axes_after(it.axis).unwrap_or(0) as isize;
        if it.new.at_most(it.old) { -later_axes - 1 } else { later_axes }
    });
    for change in changes {
        let Change { axis, old, new, scale, region, .. } = change;
        if new == old && scale.is_none_or(|scale| scale == 1.0) && region == [0.0, 1.0] {
            continue;
        }
        let points = change.points(call, transformation);
        resized = if mode == "nearest" {
            nearest(call, resized, &change, transformation, points)?
        } else {
            let sharpness =
                if call.flag("antialias") && new != Dim::ZERO { change.ratio(call)?.min(1.0) } else { 1.0 };
            let cubic = (mode == "cubic").then(|| call.float("cubic_coeff_a", -0.75));
            resized.interpolate(
                axis,
                points,
                Filter { cubic, sharpness, shrinking: None, inside_only: call.flag("exclude_outside") },
            )?
        };
        if crops {
            outside.push((points.less(0) | points.greater(old - 1)).trailed(x.axes_after(axis)?));
        }
    }
    let rounded =
        if resized.dtype() != x.dtype() && !x.dtype().is_float() { resized.round() } else { resized };
    let fill = call
        .graph()
        .literal(Number::Float(call.float("extrapolation_value", 0.0)).cast(x.dtype()), x.dtype())?;
    Ok(outside
        .into_iter()
        .fold(rounded.cast(x.dtype()), |resized, is_outside| is_outside.select(fill, resized)))
}

fn changes<'g>(call: &Call<'_, '_, 'g>, crops: bool) -> Result<Vec<Change<'g>>> {
    let x = call.input(0)?;
    let axes: Vec<isize> = match call.integers("axes") {
        Some(axes) => axes.iter().map(|&axis| axis as isize).collect(),
        None => (0..x.rank() as isize).collect(),
    };
    let count = x.axes(&axes[..])?.len();
    let given = |number: usize| call.optional(number).filter(|input| input.shape().elements() != Dim::ZERO);
    let regions = match given(1).filter(|_| crops) {
        Some(regions) => call.floats(regions)?,
        None => [vec![0.0; count], vec![1.0; count]].concat(),
    };
    let scales = match call.node.attribute("scales") {
        Some(scales) => {
            Some(call.graph().tensor(&Tensor::from_vec(scales.floats.clone(), [scales.floats.len()])?)?)
        }
        None => given(if is_early(call) { 1 } else { 2 }),
    };
    let targets: Vec<(Dim, Option<f64>, Option<Node<'g>>)> = match (given(3), scales) {
        (Some(_), Some(_)) => bail!(Format, "it has both scales and sizes"),
        (Some(sizes), None) => call.sizes(sizes)?.into_iter().map(|size| (size, None, None)).collect(),
        (None, Some(scales)) => {
            let known = call.try_floats(scales)?;
            ensure!(known.len() == count, Graph, "the scales {scales:?} do not fit {count} axes");
            let target = |(number, scale): (usize, Option<f64>)| {
                let node = scales.reshape([count]).slice(0, number..=number).reshape(());
                Ok((
                    scaled(call, x.dim(axes[number]), scale, node)?,
                    scale,
                    scale.is_none().then(|| node.cast(DType::F64)),
                ))
            };
            known.into_iter().enumerate().map(target).collect::<Result<_>>()?
        }
        (None, None) => bail!(Format, "it has neither scales nor sizes"),
    };
    ensure!(
        targets.len() == count && regions.len() == 2 * count,
        Graph,
        "the sizes or the roi do not fit {count} axes"
    );
    let change = |(number, (new, scale, computed_scale)): (usize, _)| {
        let (axis, region) = (axes[number], [regions[number], regions[count + number]]);
        Change { axis, old: x.dim(axis), new, scale, computed_scale, region }
    };
    let mut changes: Vec<Change<'g>> = targets.into_iter().enumerate().map(change).collect();

    let policy = call.choice("keep_aspect_ratio_policy", "stretch");
    if policy != "stretch" && given(3).is_some() {
        let ratios = changes.iter().map(|change| change.ratio(call)).collect::<Result<Vec<_>>>()?;
        let common = ratios.into_iter().reduce(if policy == "not_larger" { f64::min } else { f64::max });
        for change in &mut changes {
            change.scale = common;
            change.new = ((change.ratio(call)? * call.known(change.old)? as f64).round() as i64).into();
        }
    }
    Ok(changes)
}

/// `floor(size * scale)`, as `f32` computes it.
fn scaled<'g>(call: &Call<'_, '_, 'g>, size: Dim, scale: Option<f64>, node: Node<'g>) -> Result<Dim> {
    ensure!(
        scale.is_none_or(|scale| scale > 0.0 && scale.is_finite()),
        Graph,
        "a scale is {}",
        scale.unwrap_or(0.0)
    );
    match scale.map(|scale| scale * FINEST_SCALE as f64).filter(|steps| steps.fract() == 0.0) {
        Some(steps) => Ok(size * steps as i64 / FINEST_SCALE),
        None => call.size(node.cast(DType::F32) * size),
    }
}

impl<'g> Change<'g> {
    fn ratio(&self, call: &Call<'_, '_, 'g>) -> Result<f64> {
        if let Some(scale) = self.computed_scale {
            return Ok(call.floats(scale)?[0]);
        }
        self.scale.map_or_else(|| Ok(call.known(self.new)? as f64 / call.known(self.old)? as f64), Ok)
    }

    /// Where each element of the result lies along the input's axis, as `F64`.
    fn points(&self, call: &Call<'_, '_, 'g>, transformation: &str) -> Node<'g> {
        let graph = call.graph();
        let [places, old, new] = [graph.iota(self.new), graph.constant(self.old), graph.constant(self.new)]
            .map(|x| x.cast(DType::F64));
        // Multiplying first keeps a point exact that lies on an element, or halfway between two.
        let unscaled = |places: Node<'g>| match self
            .scale
            .map(|scale| graph.full(DType::F64, (), scale))
            .or(self.computed_scale)
        {
            // As in other runtimes, 6 over a scale of 1.2 is then 5, and not just short of it.
            Some(scale) if call.choice("mode", "nearest") == "nearest" => {
                (places / scale).cast(DType::F32).cast(DType::F64)
            }
            Some(scale) => places / scale,
            None => places * old / new,
        };
        let between_centers = unscaled(places + 0.5) - 0.5;
        let between_corners = places * (old - 1) / (new - 1).maximum(1);
        let [start, end] = self.region;
        match transformation {
            "half_pixel" => between_centers,
            "half_pixel_symmetric" => between_centers + (old - unscaled(new)) / 2,
            "pytorch_half_pixel" => new.equal(1).select(0, between_centers),
            "align_corners" => between_corners,
            "asymmetric" => unscaled(places),
            "tf_half_pixel_for_nn" => unscaled(places + 0.5),
            _ => new.equal(1).select((old - 1) / 2, between_corners) * (end - start) + (old - 1) * start,
        }
    }
}

fn nearest<'g>(
    call: &Call<'_, '_, 'g>,
    x: Node<'g>,
    change: &Change<'g>,
    transformation: &str,
    points: Node<'g>,
) -> Result<Node<'g>> {
    let rounding = match is_early(call) {
        true if change.scale.is_some_and(|scale| scale < 1.0) => "ceil",
        true => "floor",
        false => call.choice("nearest_mode", "round_prefer_floor"),
    };
    // A whole factor under the usual conventions repeats each element, which is only a view.
    let repeats = match transformation {
        "asymmetric" | "tf_half_pixel_for_nn" => rounding == "floor",
        _ => transformation.contains("half_pixel") && rounding.starts_with("round"),
    };
    let factor = change.new.exact_quotient(change.old).and_then(Dim::known).filter(|&factor| factor > 0);
    if let Some(factor) =
        factor.filter(|&factor| repeats && change.scale.is_none_or(|scale| scale == factor as f64))
    {
        return x.repeat_each(change.axis, factor.into());
    }
    let places = match rounding {
        "round_prefer_floor" => (points - 0.5).ceil(),
        "round_prefer_ceil" => (points + 0.5).floor(),
        "floor" => match change.computed_scale.filter(|_| is_early(call)) {
            Some(scale) => scale.less(1).select(points.ceil(), points.floor()),
            None => points.floor(),
        },
        _ => points.ceil(),
    };
    Ok(x.take(change.axis, places.cast(DType::I64).clamp(0, change.old - 1)))
}
