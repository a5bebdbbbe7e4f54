//! Checking a compiled graph against the reference back end.

use std::fmt;

use super::run::States;
use super::{Inputs, KernelInfo, Options, Program, Source};
use crate::Precision;
use crate::backend::cuda;
use crate::device::{Device, DeviceKind};
use crate::error::{ErrorKind, Result};
use crate::graph::{Dag, Graph};
use crate::tensor::{DType, Number, Tensor};

/// How a run differs from the reference back end's, as found by [`Graph::verify`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Difference {
    /// The first output that differs.
    pub output: String,
    /// How it differs, for people.
    pub detail: String,
    /// The first kernel whose result differs, unless the difference goes away when all results are kept, or the
    /// program has control flow or sizes from data.
    pub kernel: Option<KernelInfo>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the output {:?} differs from the reference: {}", self.output, self.detail)?;
        self.kernel.iter().try_for_each(|kernel| write!(f, "\nthe first kernel that differs is {kernel}"))
    }
}

impl Device {
    /// An error if a family of this GPU's tensor-core kernels has failed in this process.
    ///
    /// Each kind of kernel is checked before a program first runs it. A family that does not compile, is refused,
    /// gives wrong numbers or does not finish is replaced by a slower one, with a warning through `tracing`, so
    /// results stay right.
    pub fn self_check(&self) -> Result<()> {
        if let DeviceKind::Cuda(gpu) = self.0 { cuda::self_check_verdict(gpu) } else { Ok(()) }
    }
}

impl Graph {
    /// Runs the graph on `device` and on the [reference](Device::reference), and compares.
    ///
    /// Integers must be equal. A float may be off by 0.1% of its own size plus the tensor's median
    /// size; with a narrower precision or type, by 2% (`F16`, `TF32`) or 10% (`BF16`, `INT8`). A failed
    /// [self-check](Device::self_check) is an error.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Options, ndarray::array};
    /// let graph = Graph::new();
    /// graph.output("y", graph.input("x", DType::F32, [3]).softmax(0));
    /// let difference = graph.verify(&Device::cpu(), Options::new(), [("x", &array![1.0_f32, 2.0, 3.0])])?;
    /// assert!(difference.is_none());
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn verify<'a>(
        &self,
        device: &Device,
        options: Options,
        inputs: impl Into<Inputs<'a>>,
    ) -> Result<Option<Difference>> {
        self.compile(device, options)?.verify(inputs)
    }
}

impl Program {
    /// As [`Graph::verify`], for a program that is compiled or [loaded](Self::load) already.
    pub fn verify<'a>(&self, inputs: impl Into<Inputs<'a>>) -> Result<Option<Difference>> {
        let (mut dag, inputs) = (self.0.source.dag()?, inputs.into());
        let options = Options { targets: Vec::new(), keep_graph: true, ..self.0.source.options.clone() };
        let compile = |dag: &Dag, device| Program::new(Source::new(dag.clone(), options.clone())?, device);
        let reference = Device::reference();
        let rounds_to_bytes = dag.ids().any(|id| dag[id].held_precision() == Some(Precision::INT8));
        let precision = if rounds_to_bytes { Precision::INT8 } else { options.precision };
        let first_difference = |program: &Self, dag: &Dag| -> Result<Option<(usize, String)>> {
            let (got, wanted) =
                (program.results(inputs.clone())?, compile(dag, &reference)?.results(inputs.clone())?);
            self.device().self_check()?;
            for (number, (got, wanted)) in got.iter().zip(&wanted).enumerate() {
                if let Some(detail) = mismatch(&got.to_host()?, wanted, precision)? {
                    return Ok(Some((number, detail)));
                }
            }
            Ok(None)
        };
        let Some((number, detail)) = first_difference(self, &dag)? else { return Ok(None) };
        let output = dag.outputs[number].0.to_string();
        if dag.is_segmented || self.0.signature.bind(inputs.clone(), &States::new(), self.device()).is_err() {
            return Ok(Some(Difference { output, detail, kernel: None }));
        }

        // Run again with what each kernel stores as the outputs, in the order of the kernels.
        let stored = super::compile::stored_values(&dag, self.device(), &options)?;
        dag.fallbacks.clear();
        dag.states.iter_mut().for_each(|state| state.output = None);
        dag.outputs = stored.iter().map(|(id, kernel)| (kernel.name.as_str().into(), *id)).collect();
        let kernel = match compile(&dag, self.device()) {
            // A saved program runs without NVRTC.
            Err(error) if error.kind() == ErrorKind::Unavailable => None,
            program => first_difference(&program?, &dag)?.map(|(number, _)| stored[number].1.clone()),
        };
        Ok(Some(Difference { output, detail, kernel }))
    }

    /// The outputs of a run from the initial state, and then the new value of each assigned state.
    fn results(&self, inputs: Inputs<'_>) -> Result<Vec<Tensor>> {
        let (mut states, signature) = (States::new(), &self.0.signature);
        let outputs = self.0.run(inputs, None, &mut states)?.tensors;
        let assigned =
            signature.states.iter().filter_map(|state| states.remove(&signature.ports[state.input].name));
        Ok(outputs.into_iter().chain(assigned).collect())
    }
}

/// What rounding explains: a float may be off by `relative` times its size, plus `absolute`.
pub(super) struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

impl Tolerance {
    pub fn of(wanted: &Tensor, precision: Precision) -> Result<Self> {
        let relative = match (precision, wanted.dtype()) {
            (Precision::BF16 | Precision::INT8, _) | (_, DType::BF16) => 0.1,
            (Precision::F16 | Precision::TF32, _) | (_, DType::F16) => 0.02,
            _ => 1e-3,
        };
        let magnitudes = wanted.numbers()?.map(|number| number.to_f64().abs());
        let mut magnitudes: Vec<f64> = magnitudes.filter(|size| size.is_normal()).collect();
        let middle = magnitudes.len() / 2;
        let typical = if magnitudes.is_empty() {
            0.0
        } else {
            *magnitudes.select_nth_unstable_by(middle, f64::total_cmp).1
        };
        Ok(Self { relative, absolute: relative * typical + 1e-7 })
    }
}

/// How `got` differs from `wanted`, if it does by more than rounding explains.
fn mismatch(got: &Tensor, wanted: &Tensor, precision: Precision) -> Result<Option<String>> {
    if got.shape() != wanted.shape() {
        return Ok(Some(format!("its shape is {:?} instead of {:?}", got.shape(), wanted.shape())));
    }
    let Tolerance { relative, absolute } = Tolerance::of(wanted, precision)?;
    let agree = |pair: &(Number, Number)| match *pair {
        (Number::Float(a), Number::Float(b)) if b.is_finite() => {
            (a - b).abs() <= relative * b.abs() + absolute
        }
        (Number::Float(a), Number::Float(b)) if b.is_nan() => a.is_nan(),
        (a, b) => a == b,
    };
    let mut differing = got.numbers()?.zip(wanted.numbers()?).enumerate().filter(|(_, pair)| !agree(pair));
    let squares = got
        .numbers()?
        .zip(wanted.numbers()?)
        .map(|(a, b)| [a.to_f64() - b.to_f64(), b.to_f64()].map(|it| it * it));
    let [error, norm] = squares.fold([0.0; 2], |sums, squares| [sums[0] + squares[0], sums[1] + squares[1]]);
    let overall = Some((error / norm).sqrt()).filter(|error| error.is_finite() && wanted.dtype().is_float());
    let overall =
        overall.map_or(String::new(), |error| format!("; the relative error of the whole is {error:.1e}"));
    Ok(differing.next().map(|(at, (a, b))| {
        let (count, total) = (differing.count() + 1, wanted.elements());
        format!("{count} of {total} elements differ, first number {at}: {a} instead of {b}{overall}")
    }))
}
