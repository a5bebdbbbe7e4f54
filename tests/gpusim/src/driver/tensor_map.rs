//! Encoding tensor maps, with the driver's rules for them.

use super::{call, items};
use crate::fault::{Result, Status, ensure, fail};
use crate::machine::tensor_map::{Axis, TensorMap};

/// The arguments that both kinds of map have.
struct Request {
    map: *mut [u64; 16],
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    fills_with_nan: u32,
}

impl Request {
    /// Writes the map, once `shape` has given it its boxes.
    ///
    /// # Safety
    /// There must be room for a map, a size and a step for each axis, and a stride for each but the first.
    unsafe fn encode(self, shape: impl FnOnce(&mut TensorMap) -> Result) -> Status {
        call(|driver| {
            driver.settings.allow("cuTensorMapEncode")?;
            ensure!(driver.settings.arch >= 90, NotSupported, "tensor maps need sm_90 or later");
            let is_aligned = !self.map.is_null() && self.map.addr().is_multiple_of(64);
            ensure!(is_aligned, InvalidValue, "a tensor map is 64-byte aligned");
            // SAFETY: the caller's promise.
            let mut map = unsafe { self.tensor() }?;
            shape(&mut map)?;
            let row_bytes = (map.axes[0].box_size * map.axes[0].stride_bytes) as usize;
            ensure!(
                row_bytes.is_multiple_of(16) && (self.swizzle == 0 || row_bytes <= map.swizzle_bytes),
                InvalidValue,
                "a box's row of {row_bytes} bytes is no multiple of 16, or exceeds its swizzle"
            );
            ensure!(
                row_bytes >= map.swizzle_bytes,
                NotSupported,
                "a row narrower than its swizzle is not simulated"
            );
            // SAFETY: the caller passes room for a tensor map, and it is aligned.
            unsafe { self.map.write(map.encode()) };
            Ok(())
        })
    }

    /// # Safety
    /// As for [`Self::encode`].
    unsafe fn tensor(&self) -> Result<TensorMap> {
        let &Self { data_type, address, swizzle, .. } = self;
        ensure!((1..=5).contains(&self.rank), InvalidValue, "a tensor map has 1 to 5 axes");
        ensure!(address.is_multiple_of(16), InvalidValue, "a tensor is 16-byte aligned");
        let rank = self.rank as usize;
        // SAFETY: the caller's promise.
        let (sizes, strides, steps) =
            unsafe { (items(self.sizes, rank), items(self.strides, rank - 1), items(self.steps, rank)) };
        let is_plain = self.interleave == 0 && swizzle < 4 && self.fills_with_nan == 0;
        ensure!(is_plain, NotSupported, "interleaving and filling with NaN are not simulated");
        let element_bytes = match data_type {
            0 => 1,
            1 | 6 | 9 => 2,
            2 | 3 | 7 => 4,
            4 | 5 | 8 => 8,
            _ => fail!(NotSupported, "tensor maps of data type {data_type} are not simulated"),
        };
        let are_legal = sizes.iter().all(|size| (1..=1 << 32).contains(size));
        ensure!(are_legal, InvalidValue, "sizes {sizes:?} are out of range");
        let are_legal = strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40);
        ensure!(are_legal, InvalidValue, "strides {strides:?} are not multiples of 16 below 2^40");
        ensure!(steps.iter().all(|step| (1..=8).contains(step)), InvalidValue, "element strides are 1 to 8");

        let strides = [element_bytes].into_iter().chain(strides.iter().copied());
        let axes = sizes.iter().zip(steps).zip(strides).map(|((&size, &step), stride_bytes)| Axis {
            size,
            stride_bytes,
            step: step as u8,
            box_size: 1,
            corners: [0; 2],
        });
        Ok(TensorMap { address, axes: axes.collect(), swizzle_bytes: 16 << swizzle, is_im2col: false })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut [u64; 16],
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fills_with_nan: u32,
) -> Status {
    let shape = |map: &mut TensorMap| {
        // SAFETY: the caller passes a side for each axis.
        let sides = unsafe { items(box_sizes, map.axes.len()) };
        for (axis, &side) in map.axes.iter_mut().zip(sides) {
            ensure!((1..=256).contains(&side), InvalidValue, "a box's sides are 1 to 256");
            ensure!(axis.step == 1, NotSupported, "the element strides of a tiled map are not simulated");
            axis.box_size = side.into();
        }
        Ok(())
    };
    let request =
        Request { map, data_type, rank, address, sizes, strides, steps, interleave, swizzle, fills_with_nan };
    // SAFETY: the driver asks the same of its callers.
    unsafe { request.encode(shape) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeIm2col(
    map: *mut [u64; 16],
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    lower: *const i32,
    upper: *const i32,
    channels: u32,
    pixels: u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fills_with_nan: u32,
) -> Status {
    let shape = |map: &mut TensorMap| {
        ensure!(rank >= 3, InvalidValue, "an im2col map has 3 to 5 axes");
        let fits = (1..=256).contains(&channels) && (1..=1024).contains(&pixels);
        ensure!(fits, InvalidValue, "a box has 1 to 256 channels and 1 to 1,024 pixels");
        let spatial = rank as usize - 2;
        // SAFETY: the caller passes both corners for each axis but the first and the last.
        let corners = unsafe { items(lower, spatial).iter().zip(items(upper, spatial)) };
        let most = 1 << (16 / spatial - 1);
        for (axis, (&lower, &upper)) in map.axes[1..].iter_mut().zip(corners) {
            let fits = [lower, upper].iter().all(|corner| (-most..most).contains(corner));
            let has_area = axis.size as i64 + i64::from(upper) > i64::from(lower);
            ensure!(fits && has_area, InvalidValue, "the corners {lower} and {upper} are out of range");
            axis.corners = [lower as i16, upper as i16];
        }
        (map.axes[0].box_size, map.axes[1].box_size, map.is_im2col) = (channels.into(), pixels.into(), true);
        Ok(())
    };
    let request =
        Request { map, data_type, rank, address, sizes, strides, steps, interleave, swizzle, fills_with_nan };
    // SAFETY: the driver asks the same of its callers.
    unsafe { request.encode(shape) }
}
