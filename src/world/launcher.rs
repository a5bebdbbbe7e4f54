//! What the environment says of the launcher that started this process.

use std::env;

use super::mpi::Abi;
use crate::error::{Result, ensure};

pub(super) struct Launcher {
    pub name: &'static str,
    /// The number of ranks, where the launcher tells it.
    pub size: Option<usize>,
    /// The kinds of library that can talk to it, the likeliest first.
    pub abis: &'static [Abi],
}

/// Each launcher's variable, in the order of precedence: `mpiexec` may run within a Slurm step.
const LAUNCHERS: [(&str, &str, &[Abi]); 4] = [
    ("OMPI_COMM_WORLD_SIZE", "Open MPI's mpiexec", &[Abi::OpenMpi]),
    ("PMI_SIZE", "MPICH's mpiexec or srun --mpi=pmi2", &[Abi::Standard, Abi::Mpich, Abi::OpenMpi]),
    ("SLURM_STEP_NUM_TASKS", "srun", &[Abi::OpenMpi, Abi::Standard, Abi::Mpich]),
    ("PMIX_RANK", "a PMIx launcher", &[Abi::OpenMpi, Abi::Standard, Abi::Mpich]),
];

/// The launcher, unless this process is alone.
pub(super) fn find() -> Result<Option<Launcher>> {
    let number = |variable: &str| env::var(variable).ok()?.parse::<usize>().ok();
    let Some((variable, name, abis)) = LAUNCHERS.into_iter().find(|it| number(it.0).is_some()) else {
        let is_torchrun = number("RANK").and(number("WORLD_SIZE")).is_some_and(|size| size > 1);
        ensure!(
            !is_torchrun,
            Unavailable,
            "RANK and WORLD_SIZE are set, as by torchrun, but only mpiexec and srun can start ranks"
        );
        return Ok(None);
    };
    let size = number(variable).filter(|_| variable != "PMIX_RANK");
    Ok((size != Some(1)).then_some(Launcher { name, size, abis }))
}
