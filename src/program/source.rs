//! What a program was compiled from, which saving it, exporting it and listing its kernels start from again.

use std::sync::{Arc, Weak};

use fusegraph_codegen::cuda::Hardware;

use super::Options;
use super::compile::cuda_plan;
use crate::backend::cuda;
use crate::device::{Device, DeviceKind};
use crate::error::{Result, error};
use crate::graph::{Constant, Dag, Graph, Op};
use crate::schedule::Plan;

/// The most weights in memory that a program holds on to besides its own packed or uploaded ones.
const KEPT_WEIGHT_BYTES: usize = 16 << 20;
/// One whose code every later GPU runs too, unlike Hopper's.
pub(super) const PORTABLE_ARCHITECTURE: u32 = 80;

pub(super) struct Source {
    pub options: Options,
    /// The numbers of the CUDA architectures that it is for, without repeats.
    pub architectures: Vec<u32>,
    dag: Weak<Dag>,
    /// With none, the graph is the owner.
    _owner: Option<Arc<Dag>>,
}

impl Source {
    pub fn new(dag: Dag, options: Options) -> Result<Self> {
        let mut architectures = Vec::new();
        for target in &options.targets {
            let number = cuda::architecture(target)?;
            architectures.extend(Some(number).filter(|number| !architectures.contains(number)));
        }
        let dag = Arc::new(dag);
        Ok(Self { options, architectures, dag: Arc::downgrade(&dag), _owner: Some(dag) })
    }

    /// Leaves large weights to `graph`, so that they are freed with it. Those
    /// that are still in a model's file take no memory.
    pub fn lent_by(self, graph: &Graph) -> Self {
        let Some(dag) = self._owner.clone() else { return self };
        let constants = dag.ids().filter_map(|id| match &dag[id].op {
            Op::Constant(Constant(tensor)) => Some(tensor),
            _ => None,
        });
        let weights = constants.chain(dag.states.iter().map(|state| &state.initial));
        if weights.filter_map(|tensor| tensor.bytes().ok()).map(<[u8]>::len).sum::<usize>()
            <= KEPT_WEIGHT_BYTES
        {
            return self;
        }
        let lent = &mut graph.store().lent;
        lent.retain(|other| Arc::weak_count(other) > 0);
        lent.push(dag);
        Self { _owner: None, ..self }
    }

    /// The graph, not yet optimised.
    pub fn dag(&self) -> Result<Dag> {
        self.dag.upgrade().map(Arc::unwrap_or_clone).ok_or_else(|| {
            error!(
                Input,
                "this needs the program's weights as its graph had them, and they were freed with the graph: \
                 keep the `Graph` or the `ProgramFile` until then"
            )
        })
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
