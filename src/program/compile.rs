//! The way from a graph to a program, stage by stage.

use std::sync::Arc;

use super::signature::Signature;
use super::{Compiled, Explanation, Inputs, Options, Outputs, Program};
use crate::backend::reference;
use crate::device::{Device, DeviceKind};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Dag, Graph};

impl Graph {
    /// Runs the graph on the [best](Device::best) device. It is compiled on the first call, and
    /// again only after an input or an output has been added.
    pub fn run<'a>(&self, inputs: impl Into<Inputs<'a>>) -> Result<Outputs> {
        self.check()?;
        let cached = self.store().compiled.clone().and_then(|compiled| compiled.downcast().ok());
        let program = match cached {
            Some(compiled) => Program(compiled),
            None => self.compile(&Device::best(), Options::new())?,
        };
        let mut store = self.store();
        // Another thread may have added a port meanwhile.
        if (store.dag.inputs.len(), store.dag.outputs.len())
            == (program.inputs().len(), program.outputs().len())
        {
            store.compiled = Some(program.0.clone());
        }
        drop(store);
        program.run(inputs)
    }

    /// Optimises and fuses the graph, and prepares it to run on `device`.
    pub fn compile(&self, device: &Device, options: Options) -> Result<Program> {
        Program::new(self.snapshot(&options)?, device, &options)
    }

    /// The graph as it stands, with the outputs that `options` asks for.
    pub(super) fn snapshot(&self, options: &Options) -> Result<Dag> {
        self.check()?;
        let mut dag = self.store().dag.clone();
        if let Some(names) = &options.outputs {
            let find = |name: &String| {
                let declared = dag.outputs.iter().find(|output| *output.0 == **name).map(|output| output.1);
                let id = declared.or_else(|| self.find(name)).filter(|id| id.index() < dag.len());
                let id = id.ok_or_else(|| error!(Input, "no value is named {name:?}"))?;
                ensure!(
                    dag[id].scopes.is_empty(),
                    Input,
                    "{name:?} is in a scan's body, so it cannot be an output"
                );
                Ok((name.as_str().into(), id))
            };
            dag.outputs = names.iter().map(find).collect::<Result<_>>()?;
        }
        ensure!(!dag.outputs.is_empty(), Graph, "the graph has no outputs: declare one with `Graph::output`");
        Ok(dag)
    }
}

impl Program {
    pub(super) fn new(dag: Dag, device: &Device, options: &Options) -> Result<Self> {
        let signature = Signature::of(&dag);
        let explanation = Explanation { target: device.to_string(), kernels: Vec::new() };
        let executable = match &device.0 {
            DeviceKind::Reference => reference::compile(dag)?,
            DeviceKind::Cpu => bail!(Unavailable, "no CPU back end"),
            DeviceKind::Cuda(_) => bail!(Unavailable, "no plan for CUDA"),
        };
        Ok(Self(Arc::new(Compiled { device: device.clone(), signature, executable, explanation })))
    }
}

pub(super) fn stored_values(
    _: &Dag,
    _: &Device,
    _: &Options,
) -> Result<Vec<(crate::graph::NodeId, super::KernelInfo)>> {
    Ok(Vec::new())
}
