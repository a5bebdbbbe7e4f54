//! A model's inputs: read from files and converted to its types, or made from a seed.

use std::collections::BTreeMap;

use fusegraph::{DType, Graph, Program, Tensor, Tensors};

use crate::arguments::{Extent, InputFile};
use crate::{Result, log};

pub fn read(files: &[InputFile]) -> Result<Tensors> {
    let mut inputs = BTreeMap::new();
    for file in files {
        let tensors = match file {
            InputFile::One(name, path) => Tensors::from_iter([(name, Tensor::load(path)?)]),
            InputFile::Many(path) => Tensors::load(path)?,
        };
        for (name, tensor) in tensors.iter() {
            if inputs.insert(name.to_owned(), tensor.clone()).is_some() {
                return Err(format!("the input {name:?} is given twice").into());
            }
        }
    }
    Ok(inputs.into_iter().collect())
}

/// The inputs in the types that the graph declares. Unknown names stay, for the run to refuse.
pub fn convert(inputs: &Tensors, graph: &Graph) -> Result<Tensors> {
    let ports = graph.inputs();
    let types: BTreeMap<_, _> = ports.iter().map(|port| (port.name(), port.dtype())).collect();
    let converted = inputs.iter().map(|(name, tensor)| match types.get(name) {
        Some(&dtype) if dtype != tensor.dtype() => Ok((name, cast(name, tensor, dtype)?)),
        _ => Ok((name, tensor.clone())),
    });
    converted.collect()
}

/// `tensor` as a `dtype`, if that loses nothing but what rounding to a float does.
fn cast(name: &str, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let (cast, given) = (tensor.cast(dtype)?, tensor.dtype());
    let (before, after) = (tensor.cast(DType::F64)?, cast.cast(DType::F64)?);
    let is_lost = |(before, after): &(&f64, &f64)| {
        if dtype.is_float() { before.is_finite() && !after.is_finite() } else { before != after }
    };
    if let Some((lost, _)) = before.as_slice()?.iter().zip(after.as_slice()?).find(is_lost) {
        return Err(format!("the input {name:?} must be {dtype}, but is {given} and holds {lost:?}").into());
    }
    log(format_args!("note: converted the input {name:?} from {given} to {dtype}"));
    Ok(cast)
}

/// The values that these inputs give to the program's named sizes.
pub fn sizes(inputs: &Tensors, program: &Program) -> Vec<(String, usize)> {
    let given = program.inputs().iter().filter_map(|port| Some((port, inputs.get(port.name()).ok()?)));
    let axes = given.flat_map(|(port, tensor)| port.shape().iter().zip(tensor.shape()));
    let is_named = |name: &String| program.explain().sizes.iter().any(|known| known.0 == *name);
    axes.map(|(dim, &size)| (dim.to_string(), size)).filter(|(name, _)| is_named(name)).collect()
}

/// Made-up inputs. A named size that `dims` does not fix is as near to 1 as it allows.
pub fn seeded(graph: &Graph, dims: &[(String, Extent)]) -> Result<Tensors> {
    Ok(graph.sample_inputs(|name| {
        let size = match dims.iter().rfind(|dim| dim.0 == name) {
            Some((_, Extent::Fixed(size))) => return *size,
            Some((_, Extent::Within(range))) => (*range.start()).max(1).min(*range.end()),
            None => 1,
        };
        log(format_args!("note: taking the size {name:?} to be {size}; --dim NAME=SIZE sets it"));
        size
    })?)
}
