//! Kernel launches: what a driver refuses, and gathering the arguments.

use super::device::{LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS};
use super::module::Function;
use super::work::Work;
use super::{Current, Handle, allocating, in_context, items};
use crate::fault::{Result, Status, ensure, fail};
use crate::machine::{Geometry, Kernel};

/// `CUDA_KERNEL_NODE_PARAMS`, as far as it is read.
#[repr(C)]
pub struct KernelNode {
    function: Handle,
    geometry: Geometry,
    arguments: *const *const u8,
    extra: *const usize,
}

fn check(function: &Function, geometry: Geometry) -> Result {
    let Geometry { grid, block, dynamic_shared_bytes: bytes } = geometry;
    let fits =
        |shape: [u32; 3], largest: [u32; 3]| (0..3).all(|axis| (1..=largest[axis]).contains(&shape[axis]));
    ensure!(fits(grid, LARGEST_GRID), InvalidValue, "the grid {grid:?} is empty or over {LARGEST_GRID:?}");
    let is_legal = fits(block, LARGEST_BLOCK) && geometry.threads() <= MOST_THREADS;
    ensure!(is_legal, InvalidValue, "the block {block:?} is empty or too large");
    let (bounds, limit) = (function.kernel.bounds, function.dynamic_shared_limit);
    let most = bounds.most_threads.unwrap_or(MOST_THREADS);
    ensure!(
        geometry.threads() <= most,
        OutOfResources,
        "the block {block:?} is over the kernel's {most} threads"
    );
    let required = bounds.required_shape.unwrap_or(block);
    ensure!(block == required, InvalidValue, "the block {block:?} is not the required {required:?}");
    ensure!(bytes <= limit, InvalidValue, "{bytes} bytes of dynamic shared memory, with {limit} allowed");
    Ok(())
}

impl KernelNode {
    /// # Safety
    /// `arguments` or `extra` describes a value for each of the kernel's parameters.
    pub(super) unsafe fn work(&self, current: &mut Current) -> Result<Work> {
        let function = current.context.functions.get(self.function)?;
        let kernel = function.kernel.clone();
        // SAFETY: the caller's promise.
        let parameters = check(function, self.geometry).and_then(|()| unsafe { self.parameters(&kernel) });
        let parameters =
            parameters.map_err(|fault| fault.at(format_args!("kernel `{}`: launch refused", kernel.name)))?;
        Ok(Work::Kernel { function: self.function, kernel, geometry: self.geometry, parameters })
    }

    /// # Safety
    /// As for [`Self::work`].
    unsafe fn parameters(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        let mut bytes = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        match (self.arguments.is_null(), self.extra.is_null()) {
            (false, true) => {
                // SAFETY: there is a pointer for each parameter.
                let arguments = unsafe { items(self.arguments, kernel.parameters.len()) };
                for (place, &argument) in kernel.parameters.iter().zip(arguments) {
                    ensure!(!argument.is_null(), InvalidValue, "an argument's pointer is null");
                    // SAFETY: it points to a value of the parameter's size.
                    bytes[place.clone()].copy_from_slice(unsafe { items(argument, place.len()) });
                }
            }
            (true, false) => {
                // SAFETY: a list that passes parameters holds two keys, each with its value.
                let (&[1, buffer, 2, size] | &[2, size, 1, buffer]) = (unsafe { items(self.extra, 4) })
                else {
                    fail!(InvalidValue, "`extra` does not give a buffer and its size")
                };
                // SAFETY: the size's value is a pointer to the number of bytes in the buffer.
                let given = unsafe { items(buffer as *const u8, *(size as *const usize)) };
                let needed = bytes.len();
                ensure!(
                    given.len() >= needed,
                    InvalidValue,
                    "{} bytes of arguments for {needed}",
                    given.len()
                );
                bytes.copy_from_slice(&given[..needed]);
            }
            (true, true) if bytes.is_empty() => {}
            _ => fail!(InvalidValue, "the arguments must be given in exactly one way"),
        }
        Ok(bytes)
    }

    /// # Safety
    /// As for [`Self::work`].
    unsafe fn launch(&self, stream: Handle) -> Status {
        allocating(|current| {
            // SAFETY: the caller's promise.
            let work = unsafe { self.work(current) }?;
            current.submit(stream, work)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const usize,
) -> Status {
    let geometry =
        Geometry { grid: [grid_x, grid_y, grid_z], block: [block_x, block_y, block_z], dynamic_shared_bytes };
    // SAFETY: the caller passes the kernel's arguments.
    unsafe { KernelNode { function, geometry, arguments, extra }.launch(stream) }
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Configuration {
    geometry: Geometry,
    stream: Handle,
    attributes: usize,
    attribute_count: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    configuration: &Configuration,
    function: Handle,
    arguments: *const *const u8,
    extra: *const usize,
) -> Status {
    let &Configuration { geometry, stream, attribute_count, .. } = configuration;
    if attribute_count > 0 {
        return in_context(|_| fail!(NotSupported, "launch attributes are not simulated"));
    }
    // SAFETY: the caller passes the kernel's arguments.
    unsafe { KernelNode { function, geometry, arguments, extra }.launch(stream) }
}
