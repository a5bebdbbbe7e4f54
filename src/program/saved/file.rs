//! `ProgramFile`: a saved program that has been read and checked, and is not yet on a device.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::cuda::SavedPlan;
use super::{container, decode, schema};
use crate::Precision;
use crate::device::{Device, DeviceKind, FileMemory, Memory};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::{Dag, Fallback, Graph, MAX_RANK};
use crate::program::{Options, Program, Source};
use crate::tensor::{DType, ShapeEnv, Tensor};

/// Smaller tensors are read at once, as passes look into some of them.
const LARGE: usize = 64 << 10;

/// A [saved](Program::save) program that has been read and checked, and can be loaded for any device.
///
/// A file that is truncated or altered gives an error of the kind [`Format`](ErrorKind::Format) that says
/// which. One that is too new for this release gives [`Unsupported`](ErrorKind::Unsupported).
///
/// ```
/// # use fusegraph::{DType, Device, Graph, Options, ProgramFile};
/// # let graph = Graph::new();
/// # graph.output("y", graph.input("x", DType::F32, [4]).exp());
/// # let bytes = graph.compile(&Device::cpu(), Options::new())?.to_bytes()?;
/// let file = ProgramFile::from_bytes(bytes)?;
/// let program = file.load(&file.best_device(), file.options().threads(2))?;
/// # Ok::<(), fusegraph::Error>(())
/// ```
pub struct ProgramFile {
    options: Options,
    architectures: Vec<u32>,
    graph: Graph,
    /// The graph's revision when it was read. A user may add to it, and the plans then no longer fit.
    revision: usize,
    /// The plans of the whole graph, or of each of its segments, with that segment.
    code: Vec<(Option<Arc<Dag>>, Vec<SavedPlan>)>,
}

impl ProgramFile {
    /// Opens a file. Large weights stay there until they are packed or uploaded. Meanwhile the file
    /// may be moved, deleted or replaced; if it is written to, loading is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || {
            // A pipe can be read only once, from start to end.
            if !path.is_file() {
                return Self::from_bytes(File::open(path).and_then(container::receive).map_err(Error::io)?);
            }
            let file = FileMemory::open(path).map_err(Error::io)?;
            let length = file.remaining().try_into().map_err(|_| error!(OutOfMemory, "it is too large"))?;
            Self::read(&Tensor::from_memory(DType::U8, &[length], Memory::File(file)))
        };
        read().map_err(|error| error.within(path.display()))
    }

    /// Maps a file. Weights that need no packing are used where they are, and processes share them.
    ///
    /// # Safety
    /// Nothing may write to the file or shorten it while this, or a program or graph made from it, lives.
    /// [`Program::save`] over the same path is safe, as it replaces the file by another.
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller's promise.
        let map = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) }).map_err(Error::io);
        map.and_then(|map| Self::read(&Tensor::over_bytes(map))).map_err(|error| error.within(path.display()))
    }

    /// Takes over a `Vec<u8>`, or borrows what [`include_program!`](crate::include_program) gives.
    /// A weight is copied if it is not aligned for its type.
    pub fn from_bytes(bytes: impl Into<Cow<'static, [u8]>>) -> Result<Self> {
        Self::read(&Tensor::over_bytes(bytes.into()))
    }

    fn read(file: &Tensor) -> Result<Self> {
        let (index, data) = container::read(file)?;
        let needs =
            serde_json::from_slice(index.bytes()?).map_or(Vec::new(), |it: schema::Needs| it.features);
        let unknown: Vec<_> =
            needs.iter().filter(|feature| !schema::FEATURES.contains(&feature.as_str())).collect();
        ensure!(
            unknown.is_empty(),
            Unsupported,
            "the file is too new: it needs the features {unknown:?}. Load it with a newer release"
        );
        Self::decode(index.bytes()?, &data).map_err(|error| match error.kind() {
            ErrorKind::Io | ErrorKind::OutOfMemory => error,
            _ => error.reworded(ErrorKind::Format, format_args!("the file is malformed: {error}")),
        })
    }

    fn decode(index: &[u8], data: &Tensor) -> Result<Self> {
        let index: schema::Index =
            serde_json::from_slice(index).map_err(|why| error!(Format, "{why}").with_source(why))?;
        let (mut tensors, mut end) = (Vec::new(), 0);
        for schema::Tensor { dtype, shape, offset } in &index.tensors {
            // Tensors do not overlap, so copies of them take no more memory than the file has bytes.
            ensure!(*offset >= end, Format, "tensor {} overlaps the one before", tensors.len());
            ensure!(
                shape.len() <= MAX_RANK,
                Format,
                "tensor {} has more than {MAX_RANK} axes",
                tensors.len()
            );
            let tensor = data.part(*offset, *dtype, shape)?;
            end = offset + tensor.byte_len();
            tensors.push(if tensor.byte_len() < LARGE { tensor.to_host()? } else { tensor });
        }
        let tensors: Arc<[Tensor]> = tensors.into();
        let graph = decode::graph(&index.graph, &tensors)?;
        let schema::Options { precision, fuse, winograd, ranges, targets, max_loop_steps } = index.options;
        ensure!(ranges.iter().all(|it| it.least.max(0) <= it.most), Format, "a size has an empty range");
        let env =
            ShapeEnv(ranges.into_iter().map(|it| (it.name.into(), it.least.max(0)..=it.most)).collect());
        let options = Options {
            env,
            max_loop_steps,
            ..Options::new().precision(precision.into()).fuse(fuse).winograd(winograd)
        };
        let dag = graph.snapshot(&options)?;
        let plans = |saved: Vec<schema::Cuda>, dag: &Dag| -> Result<Vec<_>> {
            saved.into_iter().map(|plan| SavedPlan::new(plan, dag, &tensors)).collect()
        };
        let segments = dag.segments().into_iter().zip(index.segments);
        let code = match dag.is_segmented {
            true => segments
                .map(|(segment, saved)| Ok((Some(segment.clone()), plans(saved, segment)?)))
                .collect::<Result<_>>()?,
            false => vec![(None, plans(index.cuda, &dag)?)],
        };
        let fallback = |json: Box<RawValue>| -> Fallback {
            let tensors = tensors.clone();
            Arc::new(move || {
                decode::graph(
                    &serde_json::from_str(json.get()).map_err(|why| error!(Format, "{why}"))?,
                    &tensors,
                )
            })
        };
        graph.set_fallbacks(index.fallbacks.into_iter().map(fallback).collect());
        let revision = graph.store().revision;
        Ok(Self { options, architectures: targets, graph, revision, code })
    }

    /// Those of the whole graph, or of the first segment that has any. Every segment has the same targets.
    fn plans(&self) -> &[SavedPlan] {
        self.code.iter().map(|(_, plans)| &plans[..]).find(|plans| !plans.is_empty()).unwrap_or_default()
    }

    /// The options that it was compiled with, but for its threads, targets and tuning.
    pub fn options(&self) -> Options {
        self.options.clone()
    }

    /// The precision that it was compiled in.
    pub fn precision(&self) -> Precision {
        self.options.precision
    }

    /// Each named size that it was compiled with a [range](Options::dim_range) for, and that range.
    pub fn dim_ranges(&self) -> impl Iterator<Item = (&str, RangeInclusive<usize>)> {
        self.options.env.iter()
    }

    /// The CUDA architectures that it has code for, such as `sm_90`.
    pub fn targets(&self) -> Vec<String> {
        let numbers: BTreeSet<u32> = self.plans().iter().flat_map(SavedPlan::architectures).collect();
        numbers.into_iter().map(|number| format!("sm_{number}")).collect()
    }

    /// Its graph, with the constants folded. Of the values' names, it has the inputs', states' and outputs'.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The first GPU that it has code for, or else [`Device::best`], which takes no GPU without NVRTC.
    pub fn best_device(&self) -> Device {
        let has_code = |device: &Device| matches!(device.0, DeviceKind::Cuda(gpu) if SavedPlan::choose(self.plans(), gpu).is_ok());
        let gpus = if self.plans().is_empty() { Vec::new() } else { Device::list() };
        gpus.into_iter().find(has_code).unwrap_or_else(Device::best)
    }

    /// The program, on `device`.
    ///
    /// A GPU runs the saved code if some suits it, and if `options` differ from the [saved ones](Self::options)
    /// only in narrower ranges and in what concerns the CPU. Code that fails its self-check gives way to that for
    /// an earlier architecture. Otherwise the graph is compiled anew, with NVRTC.
    pub fn load(&self, device: &Device, options: Options) -> Result<Program> {
        let dag = self.graph.snapshot(&options)?;
        let (is_covered, is_segmented) = (self.covers(&options), dag.is_segmented);
        let mut source = Source::new(dag, options)?;
        if source.architectures.is_empty() {
            source.architectures.clone_from(&self.architectures);
        }
        let load = |segment: Option<&Arc<Dag>>, source: Source| {
            let code =
                self.code.iter().find(|(own, _)| own.as_ref().map(Arc::as_ptr) == segment.map(Arc::as_ptr));
            let env = segment.map_or(self.options.clone(), |segment| self.options.for_segment(segment)).env;
            load_code(code.map_or(&[], |(_, plans)| plans), &is_covered, &env, source, device)
        };
        match is_segmented {
            true => Program::with_segments(source, device, &|segment, source| load(Some(segment), source)),
            false => load(None, source),
        }
    }

    /// Succeeds if the saved plans compute what the graph now does with `options`.
    fn covers(&self, options: &Options) -> Result<()> {
        let (saved, asked) = (&self.options, options);
        let is_within = |(name, range): (&Arc<str>, &RangeInclusive<i64>)| {
            let asked = asked.env.range(name);
            range.contains(asked.start()) && range.contains(asked.end())
        };
        let is_same = (saved.precision, saved.fuse) == (asked.precision, asked.fuse)
            && (asked.outputs.is_none() && asked.targets.is_empty() && !asked.tune)
            && saved.env.0.iter().all(is_within)
            && self.graph.store().revision == self.revision;
        ensure!(is_same, Unavailable, "the program's saved code is for other options or another graph");
        Ok(())
    }
}

/// The program of the best of `plans`, which are for the ranges in `env`; or else one that is compiled anew.
fn load_code(
    plans: &[SavedPlan],
    is_covered: &Result<()>,
    env: &ShapeEnv,
    source: Source,
    device: &Device,
) -> Result<Program> {
    let Some(gpu) = device.gpu() else { return Program::new(source, device) };
    let why = loop {
        match is_covered.clone().and_then(|()| SavedPlan::choose(plans, gpu)) {
            Ok(chosen) => match chosen.load()? {
                Some(executable) => return chosen.program(executable, source, env, device),
                None => continue,
            },
            Err(why) => break why,
        }
    };
    tracing::info!("compiling a saved program anew: {why}");
    let explain = |error: Error| match error.kind() {
        ErrorKind::Unavailable => error.within(format_args!("{why}, so it must be compiled")),
        _ => error,
    };
    Program::new(source, device).map_err(explain)
}

impl fmt::Debug for ProgramFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut file = f.debug_struct("ProgramFile");
        file.field("options", &self.options).field("targets", &self.targets()).finish_non_exhaustive()
    }
}
