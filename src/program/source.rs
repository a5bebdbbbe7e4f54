//! What a program was compiled from, which saving it, exporting it and listing its kernels start from again.

use std::sync::Arc;

use fusegraph_codegen::cuda::Hardware;

use super::Options;
use super::compile::cuda_plan;
use crate::backend::cuda;
use crate::device::{Device, DeviceKind};
use crate::error::{Result, error};
use crate::graph::{Dag, Fallback};
use crate::schedule::Plan;

/// One whose code every later GPU runs too, unlike Hopper's.
pub(super) const PORTABLE_ARCHITECTURE: u32 = 80;

#[derive(Clone)]
pub(super) struct Source {
    pub options: Options,
    /// The numbers of the CUDA architectures that it is for, without repeats.
    pub architectures: Vec<u32>,
    dag: Option<Arc<Dag>>,
}

impl Source {
    pub fn new(dag: Dag, options: Options) -> Result<Self> {
        let mut architectures = Vec::new();
        for target in &options.targets {
            let number = cuda::architecture(target)?;
            architectures.extend(Some(number).filter(|number| !architectures.contains(number)));
        }
        Ok(Self { options, architectures, dag: Some(Arc::new(dag)) })
    }

    /// What a compiled program holds on to.
    pub fn kept(self) -> Self {
        Self { dag: self.dag.filter(|_| self.options.keep_graph), ..self }
    }

    /// That of one of its segments.
    pub fn of_segment(&self, segment: &Arc<Dag>) -> Self {
        Self { options: self.options.for_segment(segment), dag: Some(segment.clone()), ..self.clone() }
    }

    pub fn fallbacks(&self) -> &[Fallback] {
        self.dag.as_ref().map_or(&[], |dag| &dag.fallbacks)
    }

    /// The graph, not yet optimised.
    pub fn dag(&self) -> Result<Dag> {
        let dropped = || {
            error!(Input, "this needs the program's graph, which `Options::keep_graph(false)` has dropped")
        };
        self.dag.as_deref().cloned().ok_or_else(dropped)
    }

    /// The kernels, on a GPU's streams. [`cuda::lower`] makes a launch plan of them.
    pub fn cuda_plan(&self) -> Result<Plan> {
        cuda_plan(self.dag()?, &self.options)
    }

    /// The first architecture, or else the one that is compiled for on `device`, or else a portable one.
    pub fn architecture(&self, device: &Device) -> u32 {
        let own = || match device.0 {
            DeviceKind::Cuda(gpu) => gpu.compiler().map_or(gpu.architecture(), |(_, known)| known),
            _ => PORTABLE_ARCHITECTURE,
        };
        self.architectures.first().copied().unwrap_or_else(own)
    }

    pub fn hardware(&self, device: &Device) -> Hardware {
        cuda::hardware(self.architecture(device), device)
    }
}
