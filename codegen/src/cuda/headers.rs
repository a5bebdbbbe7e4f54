//! The CUDA C++ templates that kernels call. They need no header of the toolkit.

/// The headers that a kernel needs. Each set includes those before it. A kernel is compiled with no more, so that
/// an error in the templates of faster kernels does not reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Headers {
    MemoryBound,
    Tiled,
    Tma,
}

macro_rules! headers {
    ($($set:ident: $($path:literal),*;)*) => { &[$($((Headers::$set, $path, include_str!($path))),*),*] };
}

/// Each header's set, its path under `codegen/src/cuda/`, and its text. Each needs only those before it.
pub const HEADERS: &[(Headers, &str, &str)] = headers![
    MemoryBound: "emit/scalar.cuh", "emit/access.cuh", "emit/pdl.cuh", "reduce/group.cuh",
        "scan/cumulative_sum.cuh", "scan/top_k.cuh", "pointwise/scatter.cuh", "gemm/depthwise.cuh",
        "gemm/blocks.cuh";
    Tiled: "mma/instructions.cuh", "mma/wgmma.cuh", "mma/smem_tile.cuh", "mma/operand.cuh", "mma/tile.cuh",
        "mma/pipeline.cuh", "mma/epilogue.cuh", "gemm/multistage.cuh", "attention/multistage.cuh";
    Tma: "mma/tma.cuh", "gemm/warp_specialized.cuh", "attention/warp_specialized.cuh";
];

/// A whole C++17 translation unit that defines these kernels. `replacement(path)` may give the text of a
/// header in place of the built-in one.
pub fn translation_unit<'a>(
    headers: Headers,
    replacement: impl Fn(&str) -> Option<&'a str>,
    kernels: impl IntoIterator<Item = &'a str>,
) -> String {
    let needed = HEADERS.iter().filter(|&&(set, ..)| set <= headers);
    let texts = needed.map(|&(_, path, text)| replacement(path).unwrap_or(text));
    texts.chain(kernels).collect::<Vec<_>>().join("\n")
}

/// Before a translation unit, this line makes a thread exit when it has waited a second for an mbarrier. A
/// kernel that would hang then ends, and leaves results unwritten.
pub const BOUNDED_WAITS: &str = "#define BOUNDED_WAITS\n";
