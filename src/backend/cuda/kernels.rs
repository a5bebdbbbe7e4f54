//! A plan's kernels as CUDA: which variant each launch needs, and compiling those in few rounds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fusegraph_codegen::cuda::{Recipe, Target, Variant, translation_unit};
use parking_lot::{Mutex, RwLock};

use crate::device::cuda::{Binary, Function, Gpu, Module, Nvrtc, compile_cached};
use crate::error::Result;
use crate::fuse::{Launch, Work};
use crate::tensor::Sizes;

/// Light kernels share a translation unit, as starting one costs as much as compiling several.
const BATCH: usize = 8;

/// A variant of one of the plan's kernels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Form {
    pub kernel: usize,
    pub variant: Variant,
}

/// What a launch needs at some sizes.
pub(super) struct Use {
    pub form: Form,
    pub params: Vec<i64>,
}

pub(super) struct Kernels {
    pub recipes: Vec<Recipe>,
    /// Each kernel's kind, and the ops of its first launch.
    labels: Vec<(&'static str, Vec<Arc<str>>)>,
}

impl Kernels {
    pub fn new(work: &Work, target: Target) -> Self {
        let mut labels: Vec<_> =
            work.kernels.iter().map(|kernel| (kernel.skeleton.name(), Vec::new())).collect();
        work.launches.iter().rev().for_each(|launch| labels[launch.kernel].1.clone_from(&launch.notes.ops));
        Self { recipes: work.kernels.iter().map(|kernel| Recipe::new(kernel, target)).collect(), labels }
    }

    /// One for each launch.
    pub fn uses(&self, work: &Work, sizes: &Sizes) -> Result<Vec<Use>> {
        let used = |&Launch { kernel, ref params, .. }: &Launch| {
            let params = params.iter().map(|&param| sizes.eval(param)).collect::<Result<Vec<_>>>()?;
            Ok(Use { form: Form { kernel, variant: self.recipes[kernel].choose(&params) }, params })
        };
        work.launches.iter().map(used).collect()
    }

    pub fn name(&self, Form { kernel, variant }: Form) -> String {
        let width = if variant.wide { "_wide" } else { "" };
        format!("{}_{kernel}_variant_{}{width}", self.labels[kernel].0, variant.choice)
    }

    pub fn source(&self, form: Form) -> String {
        self.recipes[form.kernel].source(form.variant, &self.name(form), &self.labels[form.kernel].1)
    }

    /// Binaries that hold all of `forms`, each with those that it holds.
    pub fn compile(
        &self,
        forms: BTreeSet<Form>,
        nvrtc: &Nvrtc,
        architecture: u32,
    ) -> Result<Vec<(Vec<Form>, Binary)>> {
        let (heavy, light): (Vec<Form>, Vec<Form>) =
            forms.iter().partition(|form| self.recipes[form.kernel].is_heavy(form.variant));
        let batches: Vec<Vec<Form>> = heavy.chunks(1).chain(light.chunks(BATCH)).map(Vec::from).collect();
        let unit = |batch: &Vec<Form>| {
            let sources: Vec<String> = batch.iter().map(|&form| self.source(form)).collect();
            sources.iter().for_each(|source| tracing::trace!("\n{source}"));
            translation_unit(sources.iter().map(String::as_str))
        };
        tracing::info!("compiling {} kernels for sm_{architecture}", forms.len());
        let binaries = compile_cached(nvrtc, &batches.iter().map(unit).collect::<Vec<_>>(), architecture)?;
        Ok(batches.into_iter().zip(binaries).collect())
    }
}

/// The variants that are loaded on a GPU.
pub(super) struct Functions {
    gpu: Gpu,
    loaded: RwLock<BTreeMap<Form, Function>>,
    /// Held during a round, so that threads that miss together compile once.
    compiling: Mutex<()>,
    rounds: AtomicUsize,
}

impl Functions {
    pub fn new(gpu: Gpu) -> Result<Self> {
        gpu.compiler()?;
        Ok(Self { gpu, loaded: RwLock::default(), compiling: Mutex::default(), rounds: AtomicUsize::new(0) })
    }

    pub fn rounds(&self) -> usize {
        self.rounds.load(Ordering::Relaxed)
    }

    /// A function for each use.
    ///
    /// The first round compiles only what is asked for, as many programs see one size alone. A later
    /// miss shows that sizes vary, so that round compiles every choice, and no third is needed until
    /// a kernel outgrows 32-bit indices.
    pub fn get(&self, kernels: &Kernels, uses: &[Use]) -> Result<Vec<Function>> {
        let find = || {
            let loaded = self.loaded.read();
            uses.iter().map(|used| loaded.get(&used.form).cloned()).collect::<Option<Vec<_>>>()
        };
        loop {
            if let Some(functions) = find() {
                return Ok(functions);
            }
            let _round = self.compiling.lock();
            if find().is_none() {
                self.load(kernels, uses)?;
            }
        }
    }

    fn load(&self, kernels: &Kernels, uses: &[Use]) -> Result<()> {
        let mut wanted: BTreeSet<Form> = uses.iter().map(|used| used.form).collect();
        if self.rounds() > 0 {
            for Use { form, .. } in uses.iter().filter(|used| !used.params.is_empty()) {
                let recipe = &kernels.recipes[form.kernel];
                let variants =
                    (0..recipe.choices.len()).map(|choice| recipe.variant(choice, form.variant.wide));
                wanted.extend(variants.map(|variant| Form { variant, ..*form }));
            }
        }
        wanted.retain(|form| !self.loaded.read().contains_key(form));
        let (nvrtc, architecture) = self.gpu.compiler()?;
        let mut functions = Vec::new();
        for (forms, binary) in kernels.compile(wanted, nvrtc, architecture)? {
            let module = Module::load(self.gpu, &binary)?;
            for form in forms {
                let geometry = &kernels.recipes[form.kernel].choices[form.variant.choice].geometry;
                functions.push((form, module.function(&kernels.name(form), geometry.shared_bytes)?));
            }
        }
        self.loaded.write().extend(functions);
        self.rounds.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}
