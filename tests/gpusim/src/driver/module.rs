//! Modules, their functions and the functions' attributes.

use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::Arc;

use super::device::{DEFAULT_SHARED_BYTES, MOST_THREADS, multiprocessors};
use super::{Handle, Out, allocating, in_context, offer, put, release, status, text, with_driver};
use crate::fault::{Result, Status, ensure, fail};
use crate::machine::Kernel;
use crate::machine::global::Allocation;
use crate::ptx::tokens::{self, Cursor};
use crate::settings::Settings;
use crate::{isa, ptx};

const MOST_PARAMETER_BYTES: usize = 32_764;
const MAX_DYNAMIC_SHARED: u32 = 8;
const SHARED_CARVEOUT: u32 = 9;

pub struct Module {
    functions: HashMap<String, Handle>,
    /// The address and size of each variable.
    pub globals: HashMap<String, (u64, usize)>,
}

pub struct Function {
    pub kernel: Arc<Kernel>,
    pub dynamic_shared_limit: u32,
}

type Decoded = (Vec<Kernel>, Vec<(String, Allocation)>);

fn decode(source: &str, settings: &Settings) -> Result<Decoded> {
    let tokens = tokens::split(source);
    let module = ptx::Module::parse(Cursor(&tokens))?;
    // CUDA 12.4 brought PTX 8.4, and 13.0 brought 9.0.
    let newest =
        (settings.driver_version / 1000).saturating_sub(4) * 10 + settings.driver_version % 1000 / 10;
    ensure!(module.version <= newest, UnsupportedPtxVersion, "the PTX is newer than the driver");
    let (target, arch) = (module.target, settings.arch);
    let runs = if module.is_specific { target == arch } else { target <= arch };
    ensure!(
        runs,
        InvalidPtx,
        "PTX for sm_{target}{} cannot run on sm_{arch}",
        if module.is_specific { "a" } else { "" }
    );

    let decode_kernel = |name: &str| {
        let kernel = isa::decode(&module, name)?;
        let (shared, parameters) = (kernel.shared_bytes, kernel.parameters.last().map_or(0, |last| last.end));
        ensure!(
            shared <= DEFAULT_SHARED_BYTES as usize,
            InvalidPtx,
            "{shared} bytes of static shared memory"
        );
        ensure!(parameters <= MOST_PARAMETER_BYTES, InvalidPtx, "{parameters} bytes of parameters");
        Ok(kernel)
    };
    let names = module.functions.iter().filter(|(_, function)| function.is_kernel).map(|(name, _)| name);
    let kernels =
        names.map(|name| decode_kernel(name).map_err(|fault| fault.at(format_args!("kernel `{name}`"))));
    let kernels = kernels.collect::<Result<_>>()?;
    Ok((
        kernels,
        module.globals.into_iter().map(|(name, allocation)| (name.to_owned(), allocation)).collect(),
    ))
}

fn load(module: Out<Handle>, image: &[u8]) -> Status {
    // A cubin, or a fat binary.
    if image.starts_with(b"\x7fELF") || image.starts_with(&[0x50, 0xed, 0x55, 0xba]) {
        return in_context(|current| Err(current.settings.cubin_refusal.quietly()));
    }
    let decoded = decode(&String::from_utf8_lossy(image), &with_driver(|driver| driver.settings.clone()));
    allocating(|current| {
        let (kernels, variables) = decoded?;
        let mut loaded = Module { functions: HashMap::new(), globals: HashMap::new() };
        for kernel in kernels {
            let (name, dynamic_shared_limit) =
                (kernel.name.clone(), DEFAULT_SHARED_BYTES - kernel.shared_bytes as u32);
            let function = Function { kernel: Arc::new(kernel), dynamic_shared_limit };
            loaded.functions.insert(name, current.context.functions.add(function));
        }
        for (name, allocation) in variables {
            loaded.globals.insert(name, (allocation.address, allocation.size));
            current.context.heap.insert(allocation);
        }
        put(module, current.context.modules.add(loaded))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Status {
    if image.is_null() {
        return Status::InvalidValue;
    }
    // SAFETY: PTX ends with a zero, and a binary image has one in its header.
    load(module, unsafe { std::ffi::CStr::from_ptr(image) }.to_bytes())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle>,
    image: *const c_char,
    _: u32,
    _: usize,
    _: usize,
) -> Status {
    // SAFETY: the same contract.
    unsafe { cuModuleLoadData(module, image) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoad(module: Out<Handle>, path: *const c_char) -> Status {
    // SAFETY: the caller passes a C string.
    match unsafe { text(path) }
        .and_then(|path| std::fs::read(path).map_err(|error| Status::FileNotFound.because(error)))
    {
        Ok(image) => load(module, &image),
        Err(fault) => status(Err(fault)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    release(|current| {
        let module = current.context.modules.remove(module)?;
        module.globals.values().for_each(|&(address, _)| current.context.heap.remove(address));
        module
            .functions
            .values()
            .try_for_each(|&function| current.context.functions.remove(function).map(drop))
    })
}

fn find<T: Copy>(names: &HashMap<String, T>, name: &str) -> Result<T> {
    names
        .get(name)
        .copied()
        .ok_or_else(|| Status::NotFound.because(format_args!("the module has no `{name}`")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    // A driver loads a function's code when it is first asked for.
    allocating(|current| {
        // SAFETY: the caller passes a C string.
        let name = unsafe { text(name) }?;
        put(function, find(&current.context.modules.get(module)?.functions, name)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetGlobal_v2(
    address: Out<u64>,
    size: Out<usize>,
    module: Handle,
    name: *const c_char,
) -> Status {
    in_context(|current| {
        // SAFETY: the caller passes a C string.
        let variable = find(&current.context.modules.get(module)?.globals, unsafe { text(name) }?)?;
        offer(address, variable.0);
        offer(size, variable.1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<u32>, attribute: u32, function: Handle) -> Status {
    in_context(|current| {
        let Function { kernel, dynamic_shared_limit } = current.context.functions.get(function)?;
        let answer = match attribute {
            0 => kernel.bounds.most_threads.unwrap_or(MOST_THREADS),
            1 => kernel.shared_bytes as u32,
            3 => kernel.local_bytes as u32,
            5 | 6 => current.settings.arch,
            MAX_DYNAMIC_SHARED => *dynamic_shared_limit,
            // Registers are among these: only `ptxas` knows how many a kernel needs.
            2 | 4 | 7 | SHARED_CARVEOUT..=15 => 0,
            _ => fail!(InvalidValue, "there is no function attribute {attribute}"),
        };
        put(value, answer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: u32) -> Status {
    in_context(|current| {
        let Function { kernel, dynamic_shared_limit } = current.context.functions.get(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED => {
                let limit = current.settings.shared_limit() - kernel.shared_bytes as u32;
                let name = &kernel.name;
                ensure!(
                    value <= limit,
                    InvalidValue,
                    "kernel `{name}`: {value} bytes of shared memory, over {limit}"
                );
                *dynamic_shared_limit = value;
            }
            SHARED_CARVEOUT => {}
            _ => fail!(InvalidValue, "function attribute {attribute} cannot be set"),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetCacheConfig(function: Handle, _preference: u32) -> Status {
    in_context(|current| current.context.functions.get(function).map(drop))
}

/// Counts threads and shared memory, but not registers.
#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<u32>,
    function: Handle,
    threads: u32,
    dynamic_shared_bytes: usize,
) -> Status {
    in_context(|current| {
        let shared_bytes =
            current.context.functions.get(function)?.kernel.shared_bytes + dynamic_shared_bytes;
        let by_memory = current.settings.shared_limit() as usize / shared_bytes.max(1);
        put(blocks, (multiprocessors(current.settings).1 / threads.max(32)).min(by_memory as u32).min(16))
    })
}
