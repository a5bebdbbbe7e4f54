//! The rules for Hopper's fences and waits, each with a planted fault and a twin without one.
//! What the instructions compute is fixed by Triton's cases.

use cudarc::driver::sys::CUresult::*;

use crate::gpu::assert_planted;

const STORES: &str = "for (int i = t; i < 2048; i += 128) s[i] = 0;";
const COPIES: &str = r#"for (int i = 4 * t; i < 2048; i += 512)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(SHARED(s + i)), "l"(x + 252));
    asm volatile("cp.async.wait_all;" ::: "memory");"#;

/// A right use of `wgmma` on what `fill` writes. The step named `omitted` is left out when `FAULT` is set.
fn product_without(omitted: &str, fill: &str) -> String {
    let steps = [
        ("", fill),
        ("", "float a = x[0], b = a, c = a, d = a;"),
        ("proxy fence", r#"asm volatile("fence.proxy.async.shared::cta;" ::: "memory");"#),
        ("barrier before", "__syncthreads();"),
        ("", "long long tile = SHARED(s) >> 4 | 64LL << 32 | 1LL << 62;"),
        (
            "register fence",
            r#"asm volatile("wgmma.fence.sync.aligned;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d));"#,
        ),
        (
            "",
            r#"asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(tile) : "memory");"#,
        ),
        ("commit", r#"asm volatile("wgmma.commit_group.sync.aligned;");"#),
        (
            "wait",
            r#"asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) :: "memory");"#,
        ),
        ("", "x[t + 1] = a + b + c + d;"),
        ("barrier after", "__syncthreads();"),
        ("", "((volatile int*)s)[t] = 1;"),
    ];
    steps
        .map(|(name, code)| if name == omitted { format!("if (!FAULT) {code}") } else { code.into() })
        .join("\n")
}

#[test]
fn products_need_their_fences_and_waits() {
    for (omitted, words) in [
        ("proxy fence", "no `fence.proxy.async`"),
        ("barrier before", "uninitialised"),
        ("register fence", "no `wgmma.fence`"),
        ("commit", "missing wait"),
        ("wait", "missing wait"),
        ("barrier after", "shared-memory race"),
    ] {
        assert_planted("sm_90a", 128, &product_without(omitted, STORES), CUDA_ERROR_LAUNCH_FAILED, &[words]);
    }
    let copies = product_without("proxy fence", COPIES);
    assert_planted("sm_90a", 128, &copies, CUDA_ERROR_LAUNCH_FAILED, &["no `fence.proxy.async`"]);
}

/// Loads 256 bytes in bulk while announcing `bytes`, and reads them after `waits` if that is true.
fn bulk_load(bytes: &str, waits: &str) -> String {
    format!(
        r#"unsigned barrier = SHARED(s + 1024);
        if (t == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(barrier) : "memory");
        __syncthreads();
        if (t == 0) {{
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "n"({bytes}));
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
                :: "r"(SHARED(s)), "l"(x), "r"(barrier) : "memory");
        }}
        __syncthreads();
        if ({waits}) asm volatile(
            "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }}"
            :: "r"(barrier) : "memory");
        if (s[t] != 1) __trap();"#
    )
}

#[test]
fn bulk_loads_need_their_barrier() {
    let race = ["shared-memory race"];
    assert_planted("sm_90a", 64, &bulk_load("256", "!FAULT"), CUDA_ERROR_LAUNCH_FAILED, &race);
    assert_planted("sm_90a", 64, &bulk_load("256", "!FAULT || t < 32"), CUDA_ERROR_LAUNCH_FAILED, &race);
    assert_planted(
        "sm_90a",
        64,
        &bulk_load("256 << FAULT", "true"),
        CUDA_ERROR_LAUNCH_TIMEOUT,
        &["deadlock"],
    );
}

#[test]
fn bulk_stores_need_a_fence_and_a_wait() {
    for (fences, waits, words) in [("!FAULT", "true", "missing fence"), ("true", "!FAULT", "missing wait")] {
        let body = format!(
            r#"s[t] = t;
            if ({fences}) asm volatile("fence.proxy.async;" ::: "memory");
            __syncthreads();
            if (t == 0) {{
                asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;"
                    :: "l"(x), "r"(SHARED(s)) : "memory");
                asm volatile("cp.async.bulk.commit_group;");
                if ({waits}) asm volatile("cp.async.bulk.wait_group.read 0;");
            }}"#
        );
        assert_planted("sm_90a", 64, &body, CUDA_ERROR_LAUNCH_FAILED, &[words]);
    }
}

#[test]
fn a_kernel_that_may_start_early_waits_before_it_uses_global_memory() {
    let wait = r#"asm volatile("griddepcontrol.wait;" ::: "memory");"#;
    for (body, words) in [
        (format!("if (FAULT) x[t] = 1; {wait} x[t] += 1;"), "before `griddepcontrol.wait`"),
        (format!("{wait} x[t + 32] = FAULT ? __ldg(x + t) : x[t];"), "a read-only load"),
    ] {
        assert_planted("sm_90a", 32, &body, CUDA_ERROR_LAUNCH_FAILED, &[words]);
    }
}
