//! What the simulated machine is like and which failures it stages.
//!
//! Each setting comes from the environment variable `GPUSIM_<NAME>`, or from `gpusim_set`.

use std::path::PathBuf;

use crate::fault::{Result, Status, fail};
use crate::staged::Staged;

/// The version reported when none is set: later than every NVRTC of its major version.
pub const NEWEST_DRIVER: u32 = 13_990;

#[derive(Clone)]
pub struct Settings {
    /// The compute capability, as in `sm_80`.
    pub arch: u32,
    pub devices: u32,
    /// The number of SMs, if not that of the architecture's usual GPU.
    pub sms: Option<u32>,
    pub memory_bytes: u64,
    pub threads: usize,
    /// Whether asynchronous instructions move their data when awaited rather than when issued.
    pub late: bool,
    /// Whether `wgmma` may read what `cp.async` wrote with no proxy fence, which PTX does not promise.
    pub unfenced_copies: bool,
    /// Whether to look for races in global memory within a launch, which is slow.
    pub global_races: bool,
    /// How many instructions a warp may run before it counts as hung.
    pub step_limit: u64,
    pub counters: Option<PathBuf>,
    pub driver_version: u32,
    pub stub: bool,
    /// What a cubin is answered with.
    pub cubin_refusal: Status,
    /// The entry points that fail with `NOT_SUPPORTED`, separated by commas.
    refused: String,
    pub staged: Staged,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            arch: 80,
            devices: 1,
            sms: None,
            memory_bytes: 16 << 30,
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            late: true,
            unfenced_copies: false,
            global_races: false,
            step_limit: 1 << 30,
            counters: None,
            driver_version: NEWEST_DRIVER,
            stub: false,
            cubin_refusal: Status::NoBinaryForGpu,
            refused: String::new(),
            staged: Staged::default(),
        }
    }
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let mut settings = Self::default();
        for (name, value) in std::env::vars_os() {
            if let Some(name) = name.to_string_lossy().strip_prefix("GPUSIM_") {
                settings.set(name, &value.to_string_lossy())?;
            }
        }
        Ok(settings)
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result {
        let invalid = || Status::InvalidValue.because(format_args!("GPUSIM_{name} cannot be `{value}`"));
        let number = || value.parse::<u64>().map_err(|_| invalid());
        match name {
            "ARCH" => {
                let digits = value.trim_start_matches("sm_").trim_end_matches('a');
                self.arch =
                    digits.parse().ok().filter(|arch| (75..=121).contains(arch)).ok_or_else(invalid)?;
            }
            "DEVICES" => self.devices = number()? as u32,
            "SMS" => self.sms = Some(value.parse().ok().filter(|&sms| sms > 0).ok_or_else(invalid)?),
            "MEMORY_BYTES" => self.memory_bytes = number()?,
            "THREADS" => self.threads = number()? as usize,
            "ASYNC" if matches!(value, "early" | "late") => self.late = value == "late",
            "ASYNC" => return Err(invalid()),
            "UNFENCED_COPIES" => self.unfenced_copies = number()? != 0,
            "GLOBAL_RACES" => self.global_races = number()? != 0,
            "STEP_LIMIT" => self.step_limit = number()?,
            "COUNTERS" => self.counters = (!value.is_empty()).then(|| value.into()),
            "DRIVER_VERSION" => self.driver_version = number()? as u32,
            "STUB" => self.stub = number()? != 0,
            "CUBIN_REFUSAL" => {
                let known = [Status::NoBinaryForGpu, Status::InvalidImage, Status::InvalidSource];
                let code = number()?;
                self.cubin_refusal = known.into_iter().find(|&it| it as u64 == code).ok_or_else(invalid)?;
            }
            "REFUSE" => self.refused = value.into(),
            "FAIL_ALLOCATION" => self.staged.fail_allocation = number()?,
            "EXHAUST_MEMORY" => self.staged.exhaust_memory = number()?,
            "FAIL_LAUNCH" => self.staged.fail_launch = number()?,
            "LOSE_DEVICE" => self.staged.lose_device = number()?,
            _ => fail!(InvalidValue, "GPUSIM_{name} is not a setting"),
        }
        Ok(())
    }

    /// Fails if `GPUSIM_REFUSE` names this entry point.
    pub fn allow(&self, entry_point: &str) -> Result {
        if self.refused.split(',').any(|name| name == entry_point) {
            fail!(NotSupported, "staged refusal of {entry_point}");
        }
        Ok(())
    }

    /// The most shared memory that a block can opt in to.
    pub fn shared_limit(&self) -> u32 {
        1024 * match self.arch {
            75 => 64,
            80 | 87 => 163,
            90..=119 => 227,
            _ => 99,
        }
    }
}
