//! A program's fused kernels as CUDA C++, with all that it takes to launch them.

use std::collections::BTreeSet;

use super::Program;
use super::explain::describe;
use crate::backend::cuda::{Lowered, lower, lower_on, plan};
use crate::backend::formula::{Formulas, Values};
use crate::backend::plan::{Base, Buffer};
use crate::error::Result;
use crate::tensor::{DType, Sizes, Tensor};

/// One fused group of ops, as [`Program::kernels`] lists it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// Its name in [`Program::explain`].
    pub name: String,
    /// The user's ops that it computes.
    pub ops: Vec<String>,
    /// How many scans it runs inside. There its pointers move at each step, which only an export spells out.
    pub loop_depth: usize,
    /// A whole C++17 translation unit that includes nothing, with the functions that it launches.
    pub source: String,
    /// In order. Most kernels have one.
    pub launches: Vec<KernelLaunch>,
}

/// A call of a `__global__` function. Its grid and its blocks have one dimension.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelLaunch {
    /// The function's name, with C linkage.
    pub function: String,
    /// The blocks in the grid. If there are 0, the call is left out.
    pub blocks: u32,
    /// The threads in a block.
    pub threads: u32,
    /// The dynamic shared memory of a block. More than 48 KiB needs the function's opt-in.
    pub shared_bytes: u32,
    /// In the order of the function's parameters.
    pub arguments: Vec<KernelArgument>,
}

/// What a kernel is passed. Pointers must be multiples of 16.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum KernelArgument {
    /// A pointer to the input, or to the present value of the state, with this name.
    Input(String),
    /// A pointer to the output, or to the new value of the state, with this name. A state that no kernel has as an
    /// `Input` is updated in place, so this must start with its present value.
    Output(String),
    /// A pointer to these elements: a weight in the layout that the kernel reads.
    Weight(Tensor),
    /// A pointer to memory that passes a value from one kernel to others.
    #[non_exhaustive]
    Temporary {
        /// Equal numbers are the same memory.
        number: usize,
        /// The type of its elements.
        dtype: DType,
        /// Its size.
        bytes: usize,
    },
    /// A pointer to this many bytes, which the kernel's launches share.
    Scratch(usize),
    /// A pointer to a `u32` that is 0, and that an index out of range sets.
    FailureFlag,
    /// An `int`.
    Int32(i32),
    /// A `long long`.
    Int64(i64),
    /// A `CUtensorMap`, passed by value. Only kernels for sm_90 on 16-bit operands take these.
    TensorMap(TensorMap),
}

/// The arguments of `cuTensorMapEncodeTiled` or `cuTensorMapEncodeIm2col` for a tensor of 16-bit elements, which
/// is not interleaved and reads as zeros out of bounds. Axes are listed from the innermost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorMap {
    /// The place, among the launch's arguments, of the pointer that the tensor is at.
    pub pointer: usize,
    /// The elements from that pointer to the tensor's first.
    pub offset: i64,
    /// The extent of each axis. If one is 0, the kernel never reads the map.
    pub extents: Vec<u64>,
    /// The stride in bytes of each axis but the first.
    pub stride_bytes: Vec<u64>,
    /// A box's extent along the first axis and its rows; for im2col, its channels and its pixels. The swizzle is
    /// 64 bytes wide if the first is 32, and otherwise 128.
    pub box_dims: [u32; 2],
    /// Empty for a tiled map. For an im2col map, the lower corner, the upper corner and the traversal stride of
    /// each axis but the first and the last.
    pub windows: Vec<[i32; 3]>,
}

impl TensorMap {
    fn at(map: &plan::TensorMap, values: &Values<'_>) -> Result<Self> {
        let extents = map.axes.iter().map(|&[extent, _]| Ok(values.count(extent)? as u64));
        let stride_bytes = map.axes[1..].iter().map(|&[_, stride]| Ok(2 * values.count(stride)? as u64));
        Ok(Self {
            pointer: map.pointer,
            offset: values.get(map.offset)?,
            extents: extents.collect::<Result<_>>()?,
            stride_bytes: stride_bytes.collect::<Result<_>>()?,
            box_dims: map.box_dims,
            windows: map.windows.clone(),
        })
    }
}

impl Program {
    /// The fused kernels as CUDA C++, in an order that they can be launched in. It needs no GPU and no NVRTC.
    ///
    /// They are for the first of [`Options::targets`](crate::Options::targets), or else for the program's
    /// GPU, or else for sm_80 and later. Each named size is 64, or as near as its range allows;
    /// [`kernels_at`](Self::kernels_at) takes others.
    ///
    /// For the program's GPU they are those that a run compiles, with the choices of tuning and without any family
    /// that is disabled or has failed.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Options};
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, [4096]);
    /// graph.output("y", (x * 2.0).tanh());
    /// let kernels = graph.compile(&Device::cpu(), Options::new())?.kernels()?;
    /// assert_eq!(kernels[0].ops, ["mul", "tanh"]);
    /// assert!(kernels[0].source.contains(&kernels[0].launches[0].function));
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn kernels(&self) -> Result<Vec<Kernel>> {
        self.kernels_for(&self.0.signature.typical_sizes())
    }

    /// As [`kernels`](Self::kernels), with a value for each named size. Other sizes may call for other code.
    pub fn kernels_at<'a>(&self, sizes: impl IntoIterator<Item = (&'a str, usize)>) -> Result<Vec<Kernel>> {
        self.kernels_for(&self.0.signature.given_sizes(sizes)?)
    }

    fn kernels_for(&self, sizes: &Sizes) -> Result<Vec<Kernel>> {
        let source = &self.0.source;
        let scheduled = source.cuda_plan()?;
        let (options, hardware) = (&source.options, source.hardware(self.device()));
        let lowered = match self.device().gpu().filter(|gpu| gpu.hardware() == hardware) {
            Some(gpu) => lower_on(&scheduled, gpu, &options.env, options.tune)?,
            None => lower(&scheduled, hardware, Formulas::new(options.env.clone()))?,
        };
        let Lowered { plan, sources, tensors, .. } = &lowered;
        let weights = plan.weights.iter().map(|weight| weight.make(tensors)).collect::<Result<Vec<_>>>()?;
        let (values, signature) = (Values::new(&plan.run.formulas, sizes), &self.0.signature);

        let pointer = |number: usize| {
            let Buffer { base, dtype, bytes } = plan.run.buffers[number];
            Ok(match base {
                Base::Input(input) => KernelArgument::Input(signature.ports[input].name().into()),
                Base::Output(output) => KernelArgument::Output(signature.output_name(output).into()),
                Base::Weight(weight) => KernelArgument::Weight(weights[weight].clone()),
                Base::Workspace(_) => {
                    KernelArgument::Temporary { number, dtype, bytes: values.count(bytes)? }
                }
            })
        };
        let kernels = describe(&scheduled, true).into_iter().map(|info| {
            let (launch, variant) = (&plan.run.launches[info.launch], plan.variant(info.launch, &values)?);
            let argument = |argument: &plan::Argument| match *argument {
                plan::Argument::Pointer(number) => pointer(launch.pointers[number].buffer),
                plan::Argument::Int32(value) => Ok(KernelArgument::Int32(values.get(value)? as i32)),
                plan::Argument::Int64(value) => values.get(value).map(KernelArgument::Int64),
                plan::Argument::FailureFlag => Ok(KernelArgument::FailureFlag),
                plan::Argument::Scratch => values.count(variant.scratch_bytes).map(KernelArgument::Scratch),
            };
            let launches = variant.calls.iter().map(|call| {
                let plan::Function { name: function, threads, shared_bytes, blocks_per_sm, .. } =
                    plan.functions[call.function].clone();
                let maps =
                    call.maps.iter().map(|map| TensorMap::at(map, &values).map(KernelArgument::TensorMap));
                let arguments = call.arguments.iter().map(argument).chain(maps).collect::<Result<_>>()?;
                let at_once = blocks_per_sm.map_or(u32::MAX, |each| each * hardware.sm_count as u32);
                let blocks = call.blocks(&values)?.min(at_once);
                Ok(KernelLaunch { function, blocks, threads, shared_bytes, arguments })
            });
            let functions: BTreeSet<_> = variant.calls.iter().map(|call| call.function).collect();
            Ok(Kernel {
                name: info.name,
                ops: info.ops,
                loop_depth: info.loop_depth,
                source: sources.unit(plan, &functions)?,
                launches: launches.collect::<Result<_>>()?,
            })
        });
        kernels.collect()
    }
}
