//! Encoding tensor maps, with the driver's rules for them.

use super::{call, items};
use crate::fault::{Status, ensure, fail};
use crate::machine::tensor_map::{Axis, TensorMap};

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut [u64; 16],
    data_type: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    element_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fills_with_nan: u32,
) -> Status {
    call(|driver| {
        ensure!(driver.settings.arch >= 90, NotSupported, "tensor maps need sm_90 or later");
        ensure!(
            !map.is_null() && map.addr().is_multiple_of(64),
            InvalidValue,
            "a tensor map is 64-byte aligned"
        );
        ensure!((1..=5).contains(&rank), InvalidValue, "a tensor map has 1 to 5 axes");
        ensure!(address.is_multiple_of(16), InvalidValue, "a tensor is 16-byte aligned");
        let rank = rank as usize;
        // SAFETY: the caller passes a value for each axis, and a stride for each but the first.
        let (sizes, strides, box_sizes, element_strides) = unsafe {
            (
                items(sizes, rank),
                items(strides, rank - 1),
                items(box_sizes, rank),
                items(element_strides, rank),
            )
        };
        let is_plain = interleave == 0
            && swizzle < 4
            && fills_with_nan == 0
            && element_strides.iter().all(|&it| it == 1);
        ensure!(
            is_plain,
            NotSupported,
            "interleaving, element strides and filling with NaN are not simulated"
        );
        let element_bytes = match data_type {
            0 => 1,
            1 | 6 | 9 => 2,
            2 | 3 | 7 => 4,
            4 | 5 | 8 => 8,
            _ => fail!(NotSupported, "tensor maps of data type {data_type} are not simulated"),
        };
        ensure!(
            sizes.iter().all(|size| (1..=1 << 32).contains(size)),
            InvalidValue,
            "sizes {sizes:?} are out of range"
        );
        ensure!(
            box_sizes.iter().all(|size| (1..=256).contains(size)),
            InvalidValue,
            "a box's sides are 1 to 256"
        );
        let are_legal = strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40);
        ensure!(are_legal, InvalidValue, "strides {strides:?} are not multiples of 16 below 2^40");
        let (row_bytes, swizzle_bytes) = (box_sizes[0] as usize * element_bytes as usize, 16 << swizzle);
        let fits = row_bytes.is_multiple_of(16) && (swizzle == 0 || row_bytes <= swizzle_bytes);
        ensure!(
            fits,
            InvalidValue,
            "a box's row of {row_bytes} bytes is no multiple of 16, or exceeds its swizzle"
        );
        ensure!(row_bytes >= swizzle_bytes, NotSupported, "a row narrower than its swizzle is not simulated");

        let strides = [element_bytes].into_iter().chain(strides.iter().copied());
        let axes = sizes.iter().zip(box_sizes).zip(strides);
        let axes = axes.map(|((&size, &box_size), stride_bytes)| Axis {
            size,
            stride_bytes,
            box_size: box_size.into(),
        });
        // SAFETY: the caller passes room for a tensor map, and it is aligned.
        unsafe { map.write(TensorMap { address, axes: axes.collect(), swizzle_bytes }.encode()) };
        Ok(())
    })
}
