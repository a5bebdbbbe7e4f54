//! Initialisation, error names and the description of the devices.

use std::ffi::c_char;

use super::{Driver, Out, call, put, status, with_driver};
use crate::fault::{Result, Status, describe, ensure, fail};
use crate::settings::Settings;

/// The shared memory that a block can have without opting in to more.
pub const DEFAULT_SHARED_BYTES: u32 = 48 * 1024;
pub const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const MOST_THREADS: u32 = 1024;

impl Driver {
    pub(super) fn check_device(&self, device: i32) -> Result {
        let count = self.settings.devices;
        ensure!((device as u32) < count, InvalidDevice, "there is no device {device} among {count}");
        Ok(())
    }
}

/// The multiprocessors, and the threads in each, of a T4, an A100, an H100 or an RTX 4090.
pub fn multiprocessors(settings: &Settings) -> (u32, u32) {
    match settings.arch {
        75 => (40, 1024),
        80 => (108, 2048),
        90..=119 => (132, 2048),
        _ => (128, 1536),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    status(with_driver(|driver| {
        if let Some(cause) = &driver.bad_settings {
            fail!(InvalidValue, "{cause}");
        }
        ensure!(flags == 0, InvalidValue, "cuInit takes no flags");
        ensure!(!driver.settings.stub, StubLibrary, "");
        ensure!(driver.settings.devices > 0, NoDevice, "");
        driver.is_initialised = true;
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<u32>) -> Status {
    status(with_driver(|driver| {
        ensure!(!driver.settings.stub, StubLibrary, "");
        put(version, driver.settings.driver_version)
    }))
}

/// NVRTC asks for the driver's private tables, and crashes if it cannot ask.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_table: usize, _id: usize) -> Status {
    Status::NotSupported
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: Out<*const c_char>) -> Status {
    describe(code).map_or(Status::InvalidValue, |(text, _)| status(put(name, text.as_ptr())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, description: Out<*const c_char>) -> Status {
    describe(code).map_or(Status::InvalidValue, |(_, text)| status(put(description, text.as_ptr())))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<u32>) -> Status {
    call(|driver| put(count, driver.settings.devices))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    call(|driver| driver.check_device(ordinal).and_then(|()| put(device, ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(buffer: *mut u8, capacity: i32, device: i32) -> Status {
    call(|driver| {
        driver.check_device(device)?;
        ensure!(!buffer.is_null() && capacity > 0, InvalidValue, "there is no room for the name");
        let mut name = format!("Simulated sm_{}", driver.settings.arch).into_bytes();
        name.truncate(capacity as usize - 1);
        name.push(0);
        // SAFETY: the caller's buffer holds `capacity` bytes.
        unsafe { buffer.copy_from_nonoverlapping(name.as_ptr(), name.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[[u8; 4]; 4]>, device: i32) -> Status {
    call(|driver| {
        driver.check_device(device)?;
        put(uuid, [*b"gpus", *b"im__", driver.settings.arch.to_be_bytes(), device.to_be_bytes()])
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) -> Status {
    call(|driver| driver.check_device(device).and_then(|()| put(bytes, driver.settings.memory_bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) -> Status {
    call(|driver| {
        driver.check_device(device)?;
        let (settings, attribute) = (&driver.settings, attribute as usize);
        let reserved_shared = if settings.arch >= 80 { 1024 } else { 0 };
        let answer = match attribute {
            1 => MOST_THREADS,
            2..=4 => LARGEST_BLOCK[attribute - 2],
            5..=7 => LARGEST_GRID[attribute - 5],
            8 => DEFAULT_SHARED_BYTES,
            9 | 12 | 82 => 65536, // constant bytes; registers in a block and in a multiprocessor
            10 => 32,             // warp size
            13 | 36 => 1_410_000, // clock rates in kHz
            16 => settings.sms.unwrap_or(multiprocessors(settings).0),
            31 | 41 | 115 => 1, // concurrent kernels, unified addressing, stream-ordered allocation
            37 => 5120,         // memory bus width
            38 => 40 << 20,     // L2 bytes
            39 => multiprocessors(settings).1,
            40 => 2, // copy engines
            75 => settings.arch / 10,
            76 => settings.arch % 10,
            81 => settings.shared_limit() + reserved_shared,
            97 => settings.shared_limit(),
            106 => 16, // blocks in a multiprocessor
            111 => reserved_shared,
            127 => (settings.arch >= 90).into(), // tensor maps
            11..=160 => 0,                       // features that are not simulated
            _ => fail!(InvalidValue, "there is no device attribute {attribute}"),
        };
        put(value, answer)
    })
}
