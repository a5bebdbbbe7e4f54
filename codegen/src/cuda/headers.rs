//! The CUDA C++ templates that kernels call. They need no header of the toolkit.

macro_rules! headers {
    ($($path:literal,)*) => { &[$(($path, include_str!($path))),*] };
}

/// Each header's path under `codegen/src/cuda/`, and its text. Each needs only those before it.
pub const HEADERS: &[(&str, &str)] = headers![
    "emit/scalar.cuh",
    "emit/access.cuh",
    "emit/pdl.cuh",
    "reduce/group.cuh",
    "scan/cumulative_sum.cuh",
    "scan/top_k.cuh",
    "pointwise/scatter.cuh",
    "gemm/depthwise.cuh",
    "mma/instructions.cuh",
    "mma/wgmma.cuh",
    "mma/smem_tile.cuh",
    "mma/operand.cuh",
    "mma/tile.cuh",
    "mma/pipeline.cuh",
    "mma/epilogue.cuh",
    "gemm/multistage.cuh",
    "attention/multistage.cuh",
    "mma/tma.cuh",
    "gemm/warp_specialized.cuh",
    "attention/warp_specialized.cuh",
];

/// A whole C++17 translation unit that defines these kernels.
pub fn translation_unit<'a>(kernels: impl IntoIterator<Item = &'a str>) -> String {
    HEADERS.iter().map(|&(_, text)| text).chain(kernels).collect::<Vec<_>>().join("\n")
}
