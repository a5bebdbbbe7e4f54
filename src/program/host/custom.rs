//! Users' own ops, as closures on the host or as CUDA kernels.

use std::sync::Arc;

use crate::device::Device;
use crate::device::cuda::{Dispatch, Function, Gpu, Module, Stream, compile_cached};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::CustomOp;
use crate::program::values::Given;
use crate::tensor::{DType, Shape, Sizes, Tensor, byte_count};

const THREADS: usize = 256;

/// An op made ready for a device.
pub(super) struct Custom {
    op: CustomOp,
    kernel: Option<(Device, Function)>,
}

impl Custom {
    pub fn new(op: &CustomOp, device: &Device) -> Result<Self> {
        let kernel = device.gpu().zip(op.source.as_ref()).map(|(gpu, source)| compile(gpu, source, &op.name));
        ensure!(
            kernel.is_some() || op.closure.is_some(),
            Unsupported,
            "it has only CUDA source, and so cannot run on {device}"
        );
        Ok(Self { op: op.clone(), kernel: kernel.transpose()?.map(|function| (device.clone(), function)) })
    }

    pub fn run(
        &self,
        operands: &[Given<'_>],
        results: &[(DType, Shape)],
        sizes: &Sizes,
    ) -> Result<Vec<Tensor>> {
        let wanted = results.iter().map(|(dtype, shape)| Ok((*dtype, sizes.shape(shape)?.to_vec())));
        let wanted = wanted.collect::<Result<Vec<_>>>()?;
        if let Some((device, function)) = &self.kernel {
            let operands =
                operands.iter().map(|value| value.to_tensor(device)).collect::<Result<Vec<_>>>()?;
            return launch(device, function, &operands, &wanted);
        }
        let closure = self.op.closure.as_ref().expect("an op with no kernel has a closure");
        let operands = operands.iter().map(Given::to_host).collect::<Result<Vec<_>>>()?;
        let got = closure(&operands).map_err(|why| Error::new(ErrorKind::Input, why))?;
        let fits =
            got.iter().map(|it| (it.dtype(), it.shape())).eq(wanted.iter().map(|it| (it.0, &it.1[..])));
        ensure!(fits, Input, "it gives {got:?}, where the graph says {wanted:?}");
        Ok(got)
    }
}

fn compile(gpu: Gpu, source: &Arc<str>, name: &str) -> Result<Function> {
    let (nvrtc, architecture) = gpu.compiler()?;
    let binary = compile_cached(nvrtc, &[source.to_string()], architecture).remove(0);
    let module = Module::load(gpu, &binary.map_err(|error| error.reworded(ErrorKind::Graph, &error))?)?;
    module
        .function(name, 0)
        .map_err(|_| error!(Graph, "its source has no `extern \"C\" __global__` function {name:?}"))
}

fn launch(
    device: &Device,
    function: &Function,
    operands: &[Tensor],
    results: &[(DType, Vec<usize>)],
) -> Result<Vec<Tensor>> {
    let allocate = |(dtype, shape): &(DType, Vec<usize>)| {
        Ok(Tensor::from_memory(*dtype, shape, device.allocate(byte_count(*dtype, shape)?)?))
    };
    let results = results.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    let (gpu, count) = (device.gpu().expect("a kernel is for a GPU"), results[0].elements());
    let blocks = i32::try_from(count.div_ceil(THREADS).max(1))
        .map_err(|_| error!(Limit, "{count} elements are too many for one launch"))?;
    let pointers = operands.iter().chain(&results).map(|tensor| tensor.cuda_address().unwrap_or(0));
    let sizes = [count].into_iter().chain(operands.iter().flat_map(|tensor| tensor.shape().iter().copied()));
    let arguments = Vec::from_iter(pointers.chain(sizes.map(|size| size as u64)));
    let (_entered, stream) = (gpu.enter()?, Stream::new(gpu)?);
    let call = Dispatch {
        function,
        blocks: blocks as u32,
        threads: THREADS as u32,
        arguments: &arguments,
        maps: &[],
        pdl: false,
    };
    // SAFETY: the promise of `CustomOp::cuda`. The tensors live until the stream has been synchronised.
    unsafe { stream.launch(call) }.and(stream.synchronize()).map(|()| results)
}
