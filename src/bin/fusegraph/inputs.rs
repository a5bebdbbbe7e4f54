//! A model's inputs: read from files and converted to its types, or made from a seed.

use std::collections::BTreeMap;

use fusegraph::{DType, Explanation, Graph, Tensor, Tensors};

use crate::arguments::{Extent, InputFile};
use crate::numbers::{self, Number};
use crate::{Result, log};

/// The tensors in the files that the command line names.
#[derive(Default)]
pub struct Given {
    pub named: BTreeMap<String, Tensor>,
    /// One that is for the model's only input.
    pub unnamed: Option<Tensor>,
}

impl Given {
    pub fn read(files: &[InputFile]) -> Result<Self> {
        let mut given = Self::default();
        for file in files {
            match file {
                InputFile::One(name, path) => given.add(name, Tensor::load(path)?)?,
                InputFile::Many(path) => Tensors::load(path)?
                    .iter()
                    .try_for_each(|(name, tensor)| given.add(name, tensor.clone()))?,
                InputFile::Unnamed(path) if given.unnamed.is_none() => {
                    given.unnamed = Some(Tensor::load(path)?)
                }
                InputFile::Unnamed(_) => {
                    return Err("several inputs are given with no name: give each as NAME=FILE.npy".into());
                }
            }
        }
        Ok(given)
    }

    fn add(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        match self.named.insert(name.to_owned(), tensor) {
            Some(_) => Err(format!("the input {name:?} is given twice").into()),
            None => Ok(()),
        }
    }

    /// Leaves out the inputs that a cut has taken from the model.
    pub fn drop_unused(&mut self, graph: &Graph) {
        let ports = graph.inputs();
        self.named.retain(|name, _| ports.iter().any(|port| port.name() == name));
    }

    /// The inputs by name, in the types that the graph declares. Unknown names stay, for the run to refuse.
    pub fn convert(mut self, graph: &Graph) -> Result<Tensors> {
        let ports = graph.inputs();
        if let Some(tensor) = self.unnamed.take() {
            let names: Vec<_> = ports.iter().map(|port| port.name()).collect();
            let [name] = names[..] else {
                let message = format!("an input is given with no name, but the model's inputs are {names:?}");
                return Err(format!("{message}: give it as NAME=FILE.npy").into());
            };
            self.add(name, tensor)?;
        }
        let types: BTreeMap<_, _> = ports.iter().map(|port| (port.name(), port.dtype())).collect();
        let converted = self.named.iter().map(|(name, tensor)| match types.get(name.as_str()) {
            Some(&dtype) if dtype != tensor.dtype() => Ok((name, cast(name, tensor, dtype)?)),
            _ => Ok((name, tensor.clone())),
        });
        converted.collect()
    }
}

/// `tensor` as a `dtype`, if that loses nothing but what rounding to a float does.
fn cast(name: &str, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let (cast, given) = (tensor.cast(dtype)?, tensor.dtype());
    let is_lost = |(before, after): &(Number, Number)| {
        if dtype.is_float() {
            before.float().is_finite() && !after.float().is_finite()
        } else {
            before.integer() != after.integer()
        }
    };
    if let Some((lost, _)) = numbers::of(tensor)?.zip(numbers::of(&cast)?).find(is_lost) {
        return Err(format!("the input {name:?} must be {dtype}, but is {given} and holds {lost}").into());
    }
    log(format_args!("note: converted the input {name:?} from {given} to {dtype}"));
    Ok(cast)
}

/// The values that these inputs give to the graph's named sizes.
pub fn sizes(inputs: &Tensors, graph: &Graph, explanation: &Explanation) -> Vec<(String, usize)> {
    let ports = graph.inputs();
    let given = ports.iter().filter_map(|port| Some((port, inputs.get(port.name()).ok()?)));
    let axes = given.flat_map(|(port, tensor)| port.shape().iter().zip(tensor.shape()));
    let is_named = |name: &String| explanation.sizes.iter().any(|known| known.0 == *name);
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
