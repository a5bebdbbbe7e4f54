//! Saved programs: the `.fgp` file, which `docs/format.md` describes.
//!
//! A file holds the graph as primitives with its constants folded, which any device can compile, and
//! for CUDA a launch plan with its code. The plans' weights are those same constants, packed on loading.
//! [`container`] frames a file, [`schema`] is its index, [`encode`] and [`decode`] convert the graph,
//! and [`plan`] and [`cuda`] the plans.

mod container;
mod cuda;
mod decode;
mod encode;
mod file;
mod plan;
mod schema;

use std::borrow::Cow;
use std::path::Path;

pub use file::ProgramFile;

use super::compile::primitives;
use super::host::is_never_runnable;
use super::{Options, Program, fallback};
use crate::device::{Device, DeviceKind};
use crate::error::{Result, error};
use crate::files::replace;
use crate::graph::{Dag, Op};
use crate::tensor::Tensor;

/// The bytes of a saved program, built into the executable and aligned so that weights are used in place.
///
/// It takes a path as [`include_bytes!`] does, and gives a `&'static [u8]` for [`Program::load_bytes`].
#[macro_export]
macro_rules! include_program {
    ($path:expr $(,)?) => {{
        #[repr(C, align(64))]
        struct Aligned<Bytes: ?Sized>(Bytes);
        static ALIGNED: &Aligned<[u8]> = &Aligned(*::core::include_bytes!($path));
        &ALIGNED.0
    }};
}

impl Program {
    /// Writes a file that this release and all later ones [load](Self::load), for any device.
    ///
    /// It has CUDA code for each of [`Options::targets`], or by default for the program's own GPU, at
    /// all sizes within the [ranges](Options::dim_range). Making that takes NVRTC, and running it does
    /// not. States are saved with their initial values. On failure, a file that was there stays as it was.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Options, Program, ndarray::array};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("double.fgp");
    /// let graph = Graph::new();
    /// graph.output("y", graph.input("x", DType::F32, [graph.dim("n")]) * 2.0);
    /// graph.compile(&Device::cpu(), Options::new())?.save(&path)?;
    ///
    /// let program = Program::load(&path, &Device::cpu())?;
    /// assert_eq!(program.run([("x", &array![1.0_f32, 2.0])])?.get("y")?.to_vec::<f32>()?, [2.0, 4.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (index, tensors) = self.contents()?;
        replace(path.as_ref(), |file| container::write(file, &index, &tensors))
    }

    /// The bytes that [`save`](Self::save) writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let ((index, tensors), mut bytes) = (self.contents()?, Vec::new());
        container::write(&mut bytes, &index, &tensors).map(|()| bytes)
    }

    /// Loads a [saved](Self::save) program for `device`. [`ProgramFile`] has more ways to.
    ///
    /// The CUDA code in a file is run as it is, so load for a GPU only files that you would trust as a library.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        ProgramFile::open(path).and_then(|file| file.load(device, file.options()))
    }

    /// As [`load`](Self::load), from a `Vec<u8>` or from [`include_program!`](crate::include_program).
    pub fn load_bytes(bytes: impl Into<Cow<'static, [u8]>>, device: &Device) -> Result<Self> {
        ProgramFile::from_bytes(bytes).and_then(|file| file.load(device, file.options()))
    }

    /// The index of a file, and its tensors.
    fn contents(&self) -> Result<(schema::Index, Vec<Tensor>)> {
        self.0.require_own_states()?;
        let source = &self.0.source;
        let options = Options { outputs: None, ..source.options.clone() };
        let targets = match (&source.architectures[..], &self.device().0) {
            ([], DeviceKind::Cuda(gpu)) => vec![gpu.compiler()?.1],
            (named, _) => named.to_vec(),
        };
        let mut tensors = encode::Tensors::default();
        tensors.by_contents = (!source.fallbacks().is_empty()).then(Default::default);
        let graph = encode::graph(&folded(source.dag()?, &options)?, &mut tensors)?;
        // Planning for the graph as it will be read also shows that it can be.
        let reread = decode::graph(&graph, &tensors.list)?.snapshot(&options)?;
        let mut plan =
            |dag: Dag, options: &Options| cuda::compile(dag, options, &targets, self.device(), &mut tensors);
        let segments =
            reread.segments().into_iter().filter(|_| !targets.is_empty()).map(|segment| {
                match plan(Dag::clone(segment), &options.for_segment(segment)) {
                    Err(error) if is_never_runnable(&error) => Ok(Vec::new()),
                    plans => plans,
                }
            });
        let segments = segments.collect::<Result<_>>()?;
        let cuda = if reread.is_segmented { Vec::new() } else { plan(reread, &options)? };

        let mut fallbacks = Vec::new();
        // A model need not have every version.
        for (dag, _) in source.fallbacks().iter().filter_map(|graph| fallback::snapshot(graph, &self.0).ok())
        {
            let graph = match folded(dag, &options) {
                Err(error) if is_never_runnable(&error) => continue,
                dag => encode::graph(&dag?, &mut tensors)?,
            };
            fallbacks.push(serde_json::value::to_raw_value(&graph).map_err(|why| error!(Internal, "{why}"))?);
        }

        let ranges = options.env.0.iter();
        let ranges = ranges.map(|(name, it)| schema::Range {
            name: name.to_string(),
            least: *it.start(),
            most: *it.end(),
        });
        let entry = |(tensor, offset): (&Tensor, usize)| schema::Tensor {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            offset,
        };
        let Options { precision, fuse, winograd, .. } = options;
        let index = schema::Index {
            writer: concat!("fusegraph ", env!("CARGO_PKG_VERSION")).into(),
            features: graph.features(precision.into()),
            options: schema::Options {
                precision: precision.into(),
                fuse,
                winograd,
                ranges: ranges.collect(),
                targets,
                max_loop_steps: options.max_loop_steps,
            },
            graph,
            cuda,
            segments,
            fallbacks,
            tensors: tensors.list.iter().zip(container::layout(&tensors.list).0).map(entry).collect(),
        };
        Ok((index, tensors.list))
    }
}

/// `dag`, or each of its segments, with the constants folded.
fn folded(mut dag: Dag, options: &Options) -> Result<Dag> {
    if !dag.is_segmented {
        return primitives(dag, options);
    }
    for (id, host) in dag.hosts().map(|(id, host)| (id, host.clone())).collect::<Vec<_>>() {
        let mut kind = host.kind.clone();
        for body in kind.bodies_mut() {
            match folded(Dag::clone(body), options) {
                Err(error) if is_never_runnable(&error) => {}
                simpler => *body = simpler?.into(),
            }
        }
        dag.set_op(id, Op::Host(host.with_kind(kind)));
    }
    Ok(dag)
}
