//! Faults for a child process's TMA kernels, as a wrong template or a driver might have them.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

/// The four ways in which a family can fail, each with words from the error that it must give.
pub const FAULTS: [(&str, &str); 4] = [
    ("compile error", "NVRTC could not compile"),
    ("refusal", "CUDA_ERROR_NOT_SUPPORTED"),
    ("wrong numbers", "where the CPU gives"),
    ("hang", "did not finish"),
];

/// Gives `command` a fault. The result holds the templates, and must outlive the child.
pub fn plant(command: &mut Command, fault: &str) -> TempDir {
    let (gemm, folder) = ("gemm/warp_specialized.cuh", tempfile::tempdir().unwrap());
    let (path, right, wrong) = match fault {
        "refusal" => {
            command.env("GPUSIM_REFUSE", "cuTensorMapEncode");
            return folder;
        }
        "compile error" => ("mma/tma.cuh", "struct MBarrier {", "struct MBarrier { not C++;"),
        "wrong numbers" => (gemm, "accum.add(SmemA", "if (step > first) accum.add(SmemA"),
        "hang" => {
            ("mma/tma.cuh", "arrive_expect_bytes(Target::BYTES)", "arrive_expect_bytes(Target::BYTES + 16)")
        }
        // No probe has constant weights.
        "error in a real kernel" => {
            (gemm, "if (pass == 1) {", "static_assert(!RHS_IS_CONSTANT); if (pass == 1) {")
        }
        "too few registers" => ("mma/tma.cuh", "if constexpr (WARPS > 4)", "if constexpr (false)"),
        "second tile" => (gemm, "tile += CONSUMERS * stride", "tile += 2 * CONSUMERS * stride"),
        _ => panic!("there is no fault {fault:?}"),
    };
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("codegen/src/cuda").join(path))
        .unwrap();
    assert!(text.contains(right), "{path} no longer has `{right}`");
    let copy = folder.path().join(path);
    fs::create_dir(copy.parent().unwrap()).unwrap();
    fs::write(copy, text.replace(right, wrong)).unwrap();
    command.env("FUSEGRAPH_CUDA_TEMPLATES", folder.path());
    folder
}
