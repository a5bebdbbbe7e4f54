//! Tensor maps: the descriptors that tell TMA how a tensor is laid out in memory.

use cudarc::driver::sys::{
    self, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};

use super::driver::While;
use super::{Address, Gpu, GpuMemory};
use crate::error::{Result, ensure};

const MAX_RANK: usize = 5;
const ELEMENT_BYTES: i64 = 2;

/// A map as a kernel takes it.
#[repr(C, align(128))]
pub(super) struct Encoded([u64; 16]);

/// Everything about a map of 16-bit elements but its address, in the arrays that the driver takes.
pub(crate) struct TmaDescriptor {
    offset_bytes: i64,
    rank: usize,
    extents: [u64; MAX_RANK],
    stride_bytes: [u64; MAX_RANK],
    box_dims: [u32; MAX_RANK],
    steps: [u32; MAX_RANK],
    /// The lower and the upper corners of an im2col map.
    corners: Option<[[i32; MAX_RANK]; 2]>,
}

impl TmaDescriptor {
    /// The arguments are as in a launch plan's tensor map. The driver checks all but their numbers.
    pub fn new(offset: i64, axes: &[[i64; 2]], box_dims: [u32; 2], windows: &[[i32; 3]]) -> Result<Self> {
        let rank = axes.len();
        let is_whole = (2..=MAX_RANK).contains(&rank) && [0, rank - 2].contains(&windows.len());
        ensure!(is_whole, Format, "a tensor map has {rank} axes and {} windows", windows.len());
        let axis = |number: usize| axes.get(number).copied().unwrap_or([1, 0]);
        let window = |number: usize| windows.get(number).copied().unwrap_or([0, 0, 1]);
        Ok(Self {
            offset_bytes: offset.wrapping_mul(ELEMENT_BYTES),
            rank,
            extents: std::array::from_fn(|number| axis(number)[0] as u64),
            stride_bytes: std::array::from_fn(|number| {
                axis(number + 1)[1].wrapping_mul(ELEMENT_BYTES) as u64
            }),
            box_dims: [box_dims[0], box_dims[1], 1, 1, 1],
            steps: std::array::from_fn(|number| window(number.wrapping_sub(1))[2] as u32),
            corners: (!windows.is_empty())
                .then(|| [0, 1].map(|end| std::array::from_fn(|it| window(it)[end]))),
        })
    }

    /// Fails if the driver refuses the map.
    pub fn check(&self, gpu: Gpu) -> Result<()> {
        let (_entered, anywhere) = (gpu.enter()?, GpuMemory::allocate(gpu, 1)?);
        self.encode(anywhere.address()).map(drop)
    }

    /// The map of the tensor in the buffer at `address`.
    pub(super) fn encode(&self, address: Address) -> Result<Encoded> {
        let mut map = Encoded([0; 16]);
        // The driver has no map for an empty tensor, and no kernel copies from one.
        if self.extents.contains(&0) {
            return Ok(map);
        }
        let (target, start) = ((&raw mut map).cast(), address.wrapping_add_signed(self.offset_bytes) as _);
        let (rank, extents, strides) = (self.rank as u32, self.extents.as_ptr(), self.stride_bytes.as_ptr());
        let (element, steps) = (CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16, self.steps.as_ptr());
        let swizzle = match self.box_dims[0] {
            32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let plain = CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
        let line = CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        let zeros = CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
        // SAFETY: the target has a map's size and alignment, each list has an item for every axis, and the
        // driver only notes the tensor's address.
        #[rustfmt::skip]
        let status = unsafe {
            match &self.corners {
                None => sys::cuTensorMapEncodeTiled(
                    target, element, rank, start, extents, strides, self.box_dims.as_ptr(), steps,
                    plain, swizzle, line, zeros,
                ),
                Some([lower, upper]) => sys::cuTensorMapEncodeIm2col(
                    target, element, rank, start, extents, strides, lower.as_ptr(), upper.as_ptr(),
                    self.box_dims[0], self.box_dims[1], steps, plain, swizzle, line, zeros,
                ),
            }
        };
        status.result().when("encoding a TMA tensor map").map(|()| map)
    }
}
