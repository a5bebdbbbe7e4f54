//! The values that go into a run and come out of it.

use std::sync::Arc;

use ndarray::{ArrayBase, ArrayView, Data, Dimension};
use smallvec::SmallVec;

use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::graph::Port;
use crate::tensor::{DType, Element, Location, Number, Tensor, byte_count};

/// The named inputs of a run. An array of `(name, value)` pairs converts to this, and so does `()`;
/// [`with`](Self::with) mixes values of different types.
///
/// ```
/// # use fusegraph::{Inputs, ndarray::array};
/// let pixels = array![[0.5_f32, 0.25]];
/// let ids = vec![7_i64, 9];
/// let inputs = Inputs::new().with("pixels", &pixels).with("ids", (&ids, [1, 2])).with("gain", 2.0);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Inputs<'a>(pub(super) SmallVec<[(&'a str, Given<'a>); 2]>);

/// A value for an input: a [`Tensor`], an ndarray array or view, a `(slice, shape)` pair, or a
/// number, which converts to the input's type. Row-major data is borrowed, not copied.
#[diagnostic::on_unimplemented(
    note = "an input is a `Tensor`, an ndarray array, a number, or `(&elements, shape)`"
)]
pub trait InputValue<'a>: crate::graph::Sealed {
    #[doc(hidden)]
    fn given(self) -> Given<'a>;
}

#[derive(Clone)]
pub enum Given<'a> {
    Tensor(Tensor),
    /// The bytes have not been checked against the shape.
    Borrowed(DType, SmallVec<[usize; 4]>, &'a [u8]),
    Number(Number),
}

impl Given<'_> {
    pub(super) fn layout(&self) -> (Option<DType>, &[usize]) {
        match self {
            Self::Tensor(tensor) => (Some(tensor.dtype()), tensor.shape()),
            Self::Borrowed(dtype, shape, _) => (Some(*dtype), shape),
            Self::Number(_) => (None, &[]),
        }
    }

    /// The value with nothing borrowed, and its data on `device`.
    pub(super) fn owned(self, name: &str, device: &Device) -> Result<Given<'static>> {
        Ok(match self {
            Self::Number(number) => Given::Number(number),
            Self::Tensor(tensor) => Given::Tensor(tensor.to_device(device)?),
            Self::Borrowed(dtype, shape, bytes) => {
                check_filled(name, dtype, &shape, bytes.len())?;
                let mut memory = device.allocate(bytes.len())?;
                memory.write(bytes)?;
                Given::Tensor(Tensor::from_memory(dtype, &shape, memory))
            }
        })
    }

    /// The value as a tensor on the host.
    pub(super) fn to_host(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => tensor.to_host(),
            Self::Borrowed(dtype, shape, bytes) => Tensor::from_bytes(*dtype, shape, bytes),
            Self::Number(_) => unreachable!("binding turns a number into a tensor"),
        }
    }

    /// The value as a tensor on `device`.
    pub(super) fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        if let Self::Tensor(tensor) = self {
            tensor.to_device(device)
        } else {
            self.to_host()?.to_device(device)
        }
    }

    /// Where the data is. A number has none until it has become a tensor.
    pub(super) fn location(&self) -> Location<'_> {
        match self {
            Self::Tensor(tensor) => tensor.location(),
            Self::Borrowed(_, _, bytes) => Location::Host(bytes),
            Self::Number(_) => Location::Host(&[]),
        }
    }
}

impl<'a> Inputs<'a> {
    /// No inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// These inputs and one more.
    pub fn with(mut self, name: &'a str, value: impl InputValue<'a>) -> Self {
        self.0.push((name, value.given()));
        self
    }
}

impl From<()> for Inputs<'_> {
    fn from((): ()) -> Self {
        Self::new()
    }
}

impl<'a, V: InputValue<'a>, const N: usize> From<[(&'a str, V); N]> for Inputs<'a> {
    fn from(pairs: [(&'a str, V); N]) -> Self {
        pairs.into_iter().collect()
    }
}

impl<'a, V: InputValue<'a>> FromIterator<(&'a str, V)> for Inputs<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name, value.given())).collect())
    }
}

impl<'a> InputValue<'a> for Tensor {
    fn given(self) -> Given<'a> {
        Given::Tensor(self)
    }
}

impl<'a> InputValue<'a> for &Tensor {
    fn given(self) -> Given<'a> {
        Given::Tensor(self.clone())
    }
}

impl<'a, T: Element> InputValue<'a> for T {
    fn given(self) -> Given<'a> {
        Given::Number(self.to_number())
    }
}

impl<'a, T: Element, S: AsRef<[usize]>> InputValue<'a> for (&'a [T], S) {
    fn given(self) -> Given<'a> {
        Given::Borrowed(T::DTYPE, self.1.as_ref().into(), bytemuck::cast_slice(self.0))
    }
}

impl<'a, T: Element, S: AsRef<[usize]>> InputValue<'a> for (&'a Vec<T>, S) {
    fn given(self) -> Given<'a> {
        (&self.0[..], self.1).given()
    }
}

impl<'a, T: Element, D: Dimension> InputValue<'a> for ArrayView<'a, T, D> {
    fn given(self) -> Given<'a> {
        self.to_slice().map_or_else(|| Given::Tensor((&self).into()), |slice| (slice, self.shape()).given())
    }
}

impl<'a, T: Element, S: Data<Elem = T>, D: Dimension> InputValue<'a> for &'a ArrayBase<S, D> {
    fn given(self) -> Given<'a> {
        self.view().given()
    }
}

impl<'a, T: Element, D: Dimension> InputValue<'a> for ndarray::Array<T, D> {
    fn given(self) -> Given<'a> {
        Given::Tensor(self.into())
    }
}

/// The outputs of a run, on the device that computed them.
#[derive(Clone)]
pub struct Outputs {
    pub(super) ports: Arc<[Port]>,
    pub(super) tensors: SmallVec<[Tensor; 2]>,
}

impl Outputs {
    /// The output with this name.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let found = self.iter().find(|(other, _)| *other == name).map(|(_, tensor)| tensor);
        found.ok_or_else(|| {
            error!(Input, "there is no output {name:?}; the outputs are {}", names(&self.ports))
        })
    }

    /// Each output with its name, in the order that they were declared.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.ports.iter().map(Port::name).zip(&self.tensors)
    }
}

impl std::fmt::Debug for Outputs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

pub(super) fn check_filled(name: &str, dtype: DType, shape: &[usize], bytes: usize) -> Result<()> {
    let (count, fits) = (bytes / dtype.size(), byte_count(dtype, shape).ok() == Some(bytes));
    ensure!(fits, Input, "the {count} elements of {name:?} do not fill the shape {shape:?}");
    Ok(())
}

/// The ports' names, for an error message.
pub(super) fn names(ports: &[Port]) -> String {
    let shown: Vec<&str> = ports.iter().take(12).map(Port::name).collect();
    let more = ports.len() - shown.len();
    if more == 0 { format!("{shown:?}") } else { format!("{shown:?} and {more} more") }
}
