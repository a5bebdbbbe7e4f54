//! Export: a program's kernels as a folder of CUDA and C that needs nothing of fusegraph's.
//!
//! The files in `c/` are the same for every graph, but for the prefix and a few `@PLACES@`. `launcher`
//! fills those from the launch plan, `cases` makes the self-test's data, and `folder` puts it all in place,
//! over what `earlier` allows.

mod cases;
mod earlier;
mod folder;
mod launcher;
mod manifest;

use std::path::Path;

use folder::Folder;
use launcher::Launcher;

use super::compile::kernels;
use super::explain::describe;
use super::signature::Signature;
use super::{Inputs, KernelInfo, Program};
use crate::backend::cuda::plan::Weight;
use crate::backend::cuda::{Lowered, hardware, lower};
use crate::backend::formula::{Expr, Formulas};
use crate::device::cuda::{Nvrtc, compile_cached};
use crate::error::{Result, ensure, error};
use crate::graph::{Port, State};
use crate::schedule::{Concurrency, schedule};

const LONGEST_PREFIX: usize = 64;

/// Every file that an export can have, under the default prefix.
const FILES: [&str; 13] = [
    "model_test.bin",
    "model_kernels.cu",
    "model_kernels.ptx",
    "model_launcher.h",
    "model_launcher.c",
    "model_plan.h",
    "model_test.c",
    "cuda_driver_subset.h",
    "CMakeLists.txt",
    "model_kernels.cubin",
    "model_weights.bin",
    "model_states.bin",
    manifest::NAME,
];

/// How [`Program::export`] writes a folder.
#[derive(Clone)]
#[must_use]
pub struct Export<'a> {
    prefix: String,
    tests: Vec<Inputs<'a>>,
    force: bool,
}

impl Default for Export<'_> {
    fn default() -> Self {
        Self { prefix: "model".into(), tests: Vec::new(), force: false }
    }
}

impl std::fmt::Debug for Export<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Export")
            .field("prefix", &self.prefix)
            .field("force", &self.force)
            .finish_non_exhaustive()
    }
}

impl<'a> Export<'a> {
    /// The prefix `model`, and a self-test on made-up inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the names of symbols and files start with: a letter, then letters, digits and `_`.
    /// Exports with different prefixes link into one program.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Adds a case to the self-test. By default it has made-up inputs at two small sizes.
    pub fn test(mut self, inputs: impl Into<Inputs<'a>>) -> Self {
        self.tests.push(inputs.into());
        self
    }

    /// Whether to replace an earlier export's files even if they have been edited, or are those of another
    /// prefix. Files that no export wrote are never replaced.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// The names of the files that it may write in its folder.
    pub fn files(&self) -> Vec<String> {
        FILES.iter().map(|name| prefixed(name, &self.prefix)).collect()
    }
}

impl Program {
    /// Writes the kernels as CUDA C++, cubin and PTX, with the weights, a launcher in C on the driver
    /// API, a manifest, a CMake file and a self-test. That needs NVRTC but no GPU.
    ///
    /// They are for the first of [`Options::targets`](crate::Options::targets), or else for the program's
    /// GPU, or else for sm_80. They take every size within [`Options::dim_range`](crate::Options::dim_range).
    ///
    /// The folder is made if need be. An earlier export with the same prefix is replaced. If one of its files
    /// has been edited, nothing is written and the error names it: see [`Export::force`].
    ///
    /// ```no_run
    /// # use fusegraph::{DType, Device, Export, Graph, Options};
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, (graph.dim("rows"), 768));
    /// graph.output("y", x.gelu().softmax(-1));
    /// let program = graph.compile(&Device::cpu(), Options::new().targets(["sm_90"]))?;
    /// program.export("exported", Export::new().prefix("gelu_softmax"))?;
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn export(&self, folder: impl AsRef<Path>, export: Export<'_>) -> Result<()> {
        self.0.require_own_states()?;
        let Export { prefix, tests, force } = export;
        let is_word = prefix.starts_with(|first: char| first.is_ascii_alphabetic())
            && prefix.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        ensure!(
            is_word && prefix.len() <= LONGEST_PREFIX,
            Input,
            "the prefix {prefix:?} must be a letter and then letters, digits or `_`, {LONGEST_PREFIX} at most"
        );
        let architecture = self.0.source.architecture(self.device());
        let contents = Contents::of(self, &prefix, architecture)?;
        let mut folder = Folder::new(folder.as_ref(), &prefix, force)?;
        folder.write("model_test.bin", |file| cases::write(self, tests, file))?;

        let Lowered { plan, sources, .. } = &contents.lowered;
        let source = include_str!("c/kernels.cu").to_owned()
            + &sources.unit(plan, &(0..plan.functions.len()).collect())?;
        let binary = compile_cached(Nvrtc::get()?, std::slice::from_ref(&source), architecture).remove(0)?;
        let ptx = String::from_utf8_lossy(&binary.ptx);
        // It may have a suffix, as code for Hopper's own instructions does.
        let target = ptx.lines().find_map(|line| line.strip_prefix(".target ")?.split([',', ' ']).next());
        let target = target.ok_or_else(|| error!(Internal, "NVRTC's PTX names no target"))?;

        let launcher = Launcher(&contents);
        let texts = [
            ("model_kernels.cu", source),
            ("model_kernels.ptx", ptx.trim_end_matches('\0').to_owned()),
            ("model_launcher.h", launcher.header()),
            ("model_launcher.c", prefixed(include_str!("c/launcher.c"), &prefix)),
            ("model_plan.h", launcher.plan()),
            ("model_test.c", prefixed(include_str!("c/test.c"), &prefix)),
            ("cuda_driver_subset.h", include_str!("c/cuda_driver_subset.h").to_owned()),
        ];
        for (name, text) in texts {
            folder.write(name, |file| file.put(text.as_bytes()))?;
        }
        folder.write("model_kernels.cubin", |file| file.put(&binary.cubin))?;
        folder.write("model_weights.bin", |file| contents.write_weights(file))?;
        let states = &self.0.signature.states;
        if !states.is_empty() {
            let put = |file: &mut folder::File, state: &State| file.put(state.initial.to_host()?.bytes()?);
            folder.write("model_states.bin", |file| states.iter().try_for_each(|state| put(file, state)))?;
        }
        let cmake = prefixed(include_str!("c/CMakeLists.txt"), &prefix)
            .replace("@ARCHITECTURE@", target.trim_start_matches("sm_"));
        folder.write("CMakeLists.txt", |file| file.put(cmake.as_bytes()))?;
        folder.finish(manifest::of(&contents, target, self.0.source.options.precision))
    }
}

/// One of the files in `c/`, or a file's name, with `prefix` in place of the default.
fn prefixed(text: &str, prefix: &str) -> String {
    let parts =
        text.split("model_").map(|part| part.replace("MODEL_", &format!("{}_", prefix.to_uppercase())));
    parts.collect::<Vec<_>>().join(&format!("{prefix}_"))
}

/// What the launcher and the manifest describe.
struct Contents<'a> {
    prefix: &'a str,
    signature: &'a Signature,
    lowered: Lowered,
    /// In the order of launch.
    kernels: Vec<KernelInfo>,
    /// The user's inputs and the states.
    inputs: Vec<Exposed<'a>>,
    /// The user's outputs, and then the new values of states.
    outputs: Vec<Exposed<'a>>,
    /// In each pair, the first must be no more than the second.
    guards: Vec<[Expr; 2]>,
    weight_offsets: Vec<usize>,
    weight_bytes: usize,
}

/// A tensor that the launcher's caller provides memory for.
struct Exposed<'a> {
    port: &'a Port,
    shape: Vec<Expr>,
    /// If it is a state or a state's new value, the number of that state as an input.
    state: Option<usize>,
    /// Whether it is a new value that kernels write over the old one.
    is_in_place: bool,
}

impl<'a> Contents<'a> {
    fn of(program: &'a Program, prefix: &'a str, architecture: u32) -> Result<Self> {
        let (source, signature) = (&program.0.source, &program.0.signature);
        // All goes on the caller's stream, which also lets the most memory be reused.
        let scheduled = schedule(kernels(source.dag()?, &source.options)?, Concurrency::Streams(1))?;

        let mut formulas = Formulas::new(signature.env.clone());
        let mut expose = |port: &'a Port, state, is_in_place| {
            let shape = port.shape.iter().map(|&size| formulas.dim(size)).collect();
            Exposed { port, shape, state, is_in_place }
        };
        let mut inputs: Vec<_> = signature.ports.iter().map(|port| expose(port, None, false)).collect();
        let mut outputs: Vec<_> = signature.outputs.iter().map(|port| expose(port, None, false)).collect();
        for &State { input, output, .. } in &signature.states {
            inputs[input].state = Some(input);
            let is_in_place = output.map(|output| scheduled.work.in_place.contains(&output));
            outputs.extend(is_in_place.map(|it| expose(&signature.ports[input], Some(input), it)));
        }
        let guards = signature.guards.iter();
        let guards = guards.map(|it| [it.smaller, it.larger].map(|size| formulas.dim(size))).collect();

        let mut lowered = lower(&scheduled, hardware(architecture, program.device()), formulas)?;
        lowered
            .plan
            .functions
            .iter_mut()
            .for_each(|function| function.name.insert_str(0, &format!("{prefix}_")));
        let (weight_offsets, weight_bytes) = Weight::offsets(&lowered.plan.weights, &lowered.tensors);
        let kernels = describe(&scheduled, true);
        Ok(Self {
            prefix,
            signature,
            lowered,
            kernels,
            inputs,
            outputs,
            guards,
            weight_offsets,
            weight_bytes,
        })
    }

    /// The block of weights as it lies on the device, with zeros between them.
    fn write_weights(&self, file: &mut folder::File) -> Result<()> {
        let ends = self.weight_offsets.iter().skip(1).chain([&self.weight_bytes]);
        for ((weight, start), end) in self.lowered.plan.weights.iter().zip(&self.weight_offsets).zip(ends) {
            let weight = weight.make(&self.lowered.tensors)?;
            file.put(weight.bytes()?)?;
            file.put(&vec![0; end - start - weight.byte_len()])?;
        }
        Ok(())
    }
}
