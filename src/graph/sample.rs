//! Made-up inputs, for timing and checking a graph without real ones.

use super::{Constant, Graph, Port};
use crate::error::Result;
use crate::tensor::{Number, Sizes, Tensor, Tensors};

impl Graph {
    /// Inputs that are the same every time: floats from -1 to 1, and otherwise 0 and 1, which suit token
    /// numbers and masks alike. `size_of` gives the value of each named size. A
    /// [pinned](crate::Onnx::example) input has the value that it must have.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// let graph = Graph::new();
    /// graph.output("y", graph.input("x", DType::F32, (graph.dim("n"), graph.dim("n") * 2)).relu());
    /// assert_eq!(graph.sample_inputs(|_| 3)?.get("x")?.shape(), [3, 6]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn sample_inputs(&self, mut size_of: impl FnMut(&str) -> usize) -> Result<Tensors> {
        self.check()?;
        let (ports, mut sizes) = (self.inputs(), Sizes::default());
        for name in ports.iter().flat_map(|port| port.shape.iter()).flat_map(|size| size.names()) {
            if sizes.get(&name).is_none() {
                let size = size_of(&name).try_into().unwrap_or(i64::MAX);
                sizes.insert(name, size);
            }
        }
        samples(&ports, &sizes, &mut 0)
    }
}

/// A tensor for each of `ports`.
pub(crate) fn samples(ports: &[Port], sizes: &Sizes, seed: &mut u64) -> Result<Tensors> {
    let named = |port: &Port| {
        let context = format!("cannot make the input {:?}", port.name);
        Ok((port.name.to_string(), sample(port, sizes, seed).map_err(|error| error.within(context))?))
    };
    ports.iter().map(named).collect()
}

fn sample(port: &Port, sizes: &Sizes, seed: &mut u64) -> Result<Tensor> {
    if let Some(Constant(pinned)) = &port.pinned {
        return Ok(pinned.clone());
    }
    let numbers = std::iter::repeat_with(|| {
        // A linear congruential generator, whose high bits are the good ones.
        *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        if port.dtype.is_float() {
            Number::Float(*seed as i64 as f64 / i64::MAX as f64)
        } else {
            Number::Integer((*seed >> 63).into())
        }
    });
    Tensor::from_numbers(port.dtype, &sizes.shape(&port.shape)?, numbers)
}
