//! A model of either kind, with the device, the options and the inputs that the command line gives it.

use fusegraph::{
    Device, Explanation, Graph, Inputs, Onnx, Options, Port, Precision, Program, ProgramFile, Tensor, Tensors,
};

use crate::Result;
use crate::arguments::{Extent, Model};
use crate::inputs::{self, Given};

pub struct Job {
    source: Source,
    pub options: Options,
    pub precision: Precision,
    pub inputs: Tensors,
    /// What the file and then the command line say of named sizes.
    dims: Vec<(String, Extent)>,
    /// `None` means the best.
    pub device: Option<Device>,
}

enum Source {
    Graph(Box<Graph>),
    Saved(Box<ProgramFile>),
}

impl Job {
    pub fn load(model: &Model) -> Result<Self> {
        Self::load_with(model, false)
    }

    /// With `specializes`, the inputs pin whatever shapes they decide, and not only what the model cannot load without.
    pub fn load_with(model: &Model, specializes: bool) -> Result<Self> {
        let (device, mut given) = (model.device.0.clone().transpose()?, Given::read(&model.inputs)?);
        let (source, options, precision, dims) = if model.is_saved() {
            if model.is_cut() {
                return Err("--start-at and --end-at cut an ONNX model, not a saved program".into());
            }
            let file = ProgramFile::open(&model.path)?;
            let (options, precision) = (narrowed(&file, &model.dims)?, file.precision());
            let ranges =
                file.dim_ranges().map(|(name, range)| (name.to_owned(), Extent::Within(range))).collect();
            let outputs = file.graph().outputs();
            let source = match &model.state {
                Some(path) => Source::Graph(
                    file.graph().freeze(&Tensors::load(path)?, outputs.iter().map(Port::name))?.into(),
                ),
                None => Source::Saved(file.into()),
            };
            (source, options, precision, ranges)
        } else if model.state.is_some() {
            return Err("--state is for a saved program: an ONNX model has no states".into());
        } else {
            (
                Source::Graph(import(model, &given, specializes)?.into()),
                Options::new(),
                Precision::default(),
                Vec::new(),
            )
        };
        let (options, precision) = (model.adjust(options), model.precision.unwrap_or(precision));
        let job = Self {
            source,
            options,
            precision,
            inputs: Tensors::default(),
            dims: [dims, model.dims.clone()].concat(),
            device,
        };
        if model.is_cut() {
            given.drop_unused(job.graph());
        }
        Ok(Self { inputs: given.convert(job.graph())?, ..job })
    }

    /// As [`Self::load`], but with seeded inputs if no file of them is named.
    pub fn load_or_seed(model: &Model) -> Result<Self> {
        let mut job = Self::load(model)?;
        if model.inputs.is_empty() {
            job.inputs = inputs::seeded(job.graph(), &job.dims)?;
        }
        Ok(job)
    }

    pub fn graph(&self) -> &Graph {
        match &self.source {
            Source::Graph(graph) => graph,
            Source::Saved(file) => file.graph(),
        }
    }

    /// The program on the device asked for, with `targets` to plan for as well.
    pub fn program(&self, targets: Option<String>) -> Result<Program> {
        let (options, device) = (self.options.clone().targets(targets), self.device.clone());
        Ok(match &self.source {
            Source::Graph(graph) => graph.compile(&device.unwrap_or_else(Device::best), options),
            Source::Saved(file) => file.load(&device.unwrap_or_else(|| file.best_device()), options),
        }?)
    }

    /// What [`Self::program`] would explain. An ONNX model's weights are not read for it.
    pub fn explain(&self, target: Option<String>) -> Result<Explanation> {
        let (options, device) = (self.options.clone().targets(target.clone()), self.device.clone());
        Ok(match &self.source {
            Source::Graph(graph) => graph.explain(&device.unwrap_or_else(Device::best), options)?,
            Source::Saved(_) => self.program(target)?.explain().clone(),
        })
    }

    pub fn inputs(&self) -> Inputs<'_> {
        self.inputs.iter().collect()
    }

    /// One whole run, with its outputs on the host in the model's order. States have their initial values.
    pub fn run(&self, program: &Program) -> Result<Vec<(String, Tensor)>> {
        let outputs = program.session()?.run(self.inputs())?;
        outputs.iter().map(|(name, tensor)| Ok((name.into(), tensor.to_device(&Device::cpu())?))).collect()
    }
}

fn import(model: &Model, examples: &Given, specializes: bool) -> Result<Graph> {
    let importer = model.dims.iter().fold(Onnx::new(), |onnx, (name, extent)| match extent {
        Extent::Fixed(size) => onnx.dim(name, *size),
        Extent::Within(_) => onnx,
    });
    let importer = importer.start_at(&model.start_at).end_at(&model.end_at);
    // A pipe can be read only once.
    if !specializes
        && model.path.is_file()
        && let Ok(graph) = importer.load(&model.path)
    {
        return Ok(graph);
    }
    let importer =
        examples.named.iter().fold(importer, |onnx, (name, tensor)| onnx.example(name, tensor.clone()));
    let importer = examples.unnamed.iter().cloned().fold(importer, Onnx::only_example);
    Ok(importer.load(&model.path)?)
}

/// A file's options, with each size that `dims` fixes held to that value, which must be in its range.
fn narrowed(file: &ProgramFile, dims: &[(String, Extent)]) -> Result<Options> {
    dims.iter().try_fold(file.options(), |options, (name, extent)| {
        let Extent::Fixed(size) = *extent else { return Ok(options) };
        if let Some((_, range)) =
            file.dim_ranges().find(|(other, range)| other == name && !range.contains(&size))
        {
            let (min, max) = range.into_inner();
            return Err(format!(
                "the size {name:?} is {size}, but the program was compiled for {min} to {max}"
            )
            .into());
        }
        Ok(options.dim_range(name, size..=size))
    })
}
