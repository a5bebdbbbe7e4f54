//! What ordinary CUDA C++ compiles to, against the same computation on the host.

use gpusim_harness::simulator;
use half::f16;

use crate::gpu::Gpu;

/// Bit patterns of all lengths and both signs.
fn patterns(count: u64) -> Vec<u64> {
    (0..count)
        .map(|index| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64 >> (index * 7 % 64)) as u64)
        .collect()
}

#[test]
fn integers_of_every_width() {
    macro_rules! check {
        ($($name:literal $type:ty),*) => {$({
            let gpu = Gpu::new("sm_80");
            let kernel = gpu.kernel(concat!("typedef ", $name, " T;
                extern \"C\" __global__ void test(T* x) {
                    x += 8 * threadIdx.x;
                    T a = x[0], b = x[1], shift = b & 7, divisor = b == 0 || b == T(-1) ? 3 : b;
                    x[0] = a / divisor;
                    x[1] = a % divisor;
                    x[2] = 1ULL * a * b + x[2];
                    x[3] = a >> shift ^ 1ULL * a << shift;
                    x[4] = a < b ? a : ~b;
                    x[5] = __popcll(a) + __clzll(b);
                    x[6] = __mul64hi(a, b);
                    x[7] = a / 7;
                }"));
            let input: Vec<$type> = patterns(2048).into_iter().map(|bits| bits as $type).collect();
            let expected = input.chunks(8).flat_map(|x| {
                let (a, b) = (x[0], x[1]);
                let divisor = if b == 0 || b == !0 { 3 } else { b };
                let bit_counts = (a as i64).count_ones() + (b as i64).leading_zeros();
                let high = (i128::from(a as i64) * i128::from(b as i64)) >> 64;
                let mixed = a >> (b & 7) ^ a << (b & 7);
                let product = a.wrapping_mul(b).wrapping_add(x[2]);
                [a / divisor, a % divisor, product, mixed, if a < b { a } else { !b }, bit_counts as _, high as _, a / 7]
            });
            assert_eq!(gpu.run(&kernel, [1, 256], &input).unwrap(), expected.collect::<Vec<_>>(), $name);
        })*};
    }
    check!("signed char" i8, "unsigned char" u8, "short" i16, "unsigned short" u16);
    check!("int" i32, "unsigned" u32, "long long" i64, "unsigned long long" u64);
}

#[test]
fn forms_that_only_blackwell_has() {
    let gpu = Gpu::new("sm_100");
    let kernel = gpu.kernel(
        r#"struct __align__(32) Wide { int at[8]; };
        extern "C" __global__ void test(Wide* x) {
            Wide in = *x, out = in;
            out.at[0] = max(min(in.at[0], in.at[1]), 0);
            out.at[1] = __mul24(in.at[0], in.at[1]);
            asm("szext.clamp.s32 %0, %1, 4;" : "=r"(out.at[2]) : "r"(in.at[2]));
            asm("bmsk.wrap.b32 %0, %1, 35;" : "=r"(out.at[3]) : "r"(in.at[3]));
            float top;
            asm("max.f32 %0, %1, %2, %3;" : "=f"(top) : "f"(1.f * in.at[4]), "f"(1.f * in.at[5]), "f"(1.f * in.at[6]));
            out.at[4] = top;
            *x = out;
        }"#,
    );
    let results = gpu.run(&kernel, [1, 1], &[-3, (1 << 24) + 5, 0x1e, 4, 1, -2, 7, 9]).unwrap();
    assert_eq!(results, [0, -15, -2, 0x70, 7, -2, 7, 9]);
}

#[test]
fn calls_data_and_generic_pointers() {
    let source = r#"
        struct Record { int values[5]; char tag; };
        __constant__ int table[3] = {10, 20, 30};
        __device__ int numbers[4] = {1, 2, 3};
        __device__ int* from_second = numbers + 1;
        __noinline__ __device__ Record bump(Record record, const int* index) {
            if (*index == 4) return record;
            record.values[*index] += record.tag;
            return record;
        }
        extern "C" __global__ void test(int* x) {
            __shared__ int indices[48];
            int t = threadIdx.x, own = t % 5, branch;
            indices[t] = own;
            Record record = {{1, 2, 3, 4, 5}, char(-t)};
            record = bump(record, t % 3 == 0 ? &own : t % 3 == 1 ? indices + t : x + t);
            asm("{ targets: .branchtargets even, odd; brx.idx %1, targets;"
                "even: mov.b32 %0, 100; bra end; odd: mov.b32 %0, 200; end: }" : "=r"(branch) : "r"(t % 2));
            x[t] = record.values[t % 5] + table[t % 3] + from_second[t % 3] + branch;
        }"#;
    let expected = |t: i32| {
        t % 5 + 1 - if t % 5 == 4 { 0 } else { t } + [12, 23, 30][t as usize % 3] + 100 * (1 + t % 2)
    };
    for arch in ["sm_75", "sm_120"] {
        let gpu = Gpu::new(arch);
        let input: Vec<i32> = (0..48).map(|t| t % 5).collect();
        assert_eq!(
            gpu.run(&gpu.kernel(source), [1, 48], &input).unwrap(),
            (0..48).map(expected).collect::<Vec<_>>()
        );
    }
}

#[test]
fn shuffles_votes_and_atomics() {
    let gpu = Gpu::new("sm_80");
    let kernel = gpu.kernel(
        r#"extern "C" __global__ void test(unsigned* x) {
            unsigned t = threadIdx.x, *own = x + 8 * t;
            for (int turn = 0; turn < 500; turn++) atomicAdd(x + 512, 1);
            if (blockIdx.x > 0) return;
            own[0] = __shfl_up_sync(~0u, t, 3, 8);
            own[1] = __shfl_down_sync(~0u, t, 3, 16);
            own[2] = __shfl_sync(~0u, t, 5, 4);
            own[3] = t % 2 ? __ballot_sync(0xaaaaaaaa, t % 32 < 8) : 0;
            own[4] = __syncthreads_count(t % 3 == 0);
            own[5] = __reduce_max_sync(~0u, t);
            own[6] = __match_any_sync(~0u, t / 4);
            own[7] = __all_sync(~0u, t > 0) + 2 * __any_sync(~0u, t == 0);
        }"#,
    );
    let expected = (0..64u32).flat_map(|t| {
        let (up, down) = (if t % 8 < 3 { t } else { t - 3 }, if t % 16 > 12 { t } else { t + 3 });
        [up, down, t / 4 * 4 + 1, t % 2 * 0xaa, 22, t | 31, 15 << (t % 32 / 4 * 4), 2 - t / 32]
    });
    let expected: Vec<_> = expected.chain([200 * 64 * 500]).collect();
    assert_eq!(gpu.run(&kernel, [200, 64], &[0u32; 513]).unwrap(), expected);
}

#[test]
fn an_asynchronous_copy_fills_the_rest_with_zeros() {
    let gpu = Gpu::new("sm_80");
    let kernel = gpu.kernel(
        r#"extern "C" __global__ void test(int4* x) {
            __shared__ int4 s[17];
            int t = threadIdx.x;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
                :: "r"((unsigned)__cvta_generic_to_shared(s + t)), "l"(t ? x + t : nullptr), "r"(t) : "memory");
            x[t] = s[t];
        }"#,
    );
    let expected: Vec<u8> = (0..17 * 16).map(|byte| (byte % 16 < byte / 16).into()).collect();
    for completion in ["early", "late"] {
        simulator().set("ASYNC", completion);
        assert_eq!(gpu.run(&kernel, [1, 17], &[1u8; 17 * 16]).unwrap(), expected);
    }
}

/// Triton's cases do not reach these forms, so they are held to the layouts in the PTX manual.
#[test]
fn turings_mma_with_narrow_matrix_loads() {
    let gpu = Gpu::new("sm_75");
    let kernel = gpu.kernel(
        r#"extern "C" __global__ void test(int4* x) {
            __shared__ int4 rows[24];  // A is 16 by 8, then B is 8 by 8.
            int t = threadIdx.x, a0, a1, b, top, bottom;
            if (t < 24) rows[t] = x[t];
            __syncthreads();
            unsigned row = __cvta_generic_to_shared(rows + t);
            asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(a0), "=r"(a1) : "r"(row));
            asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];" : "=r"(b) : "r"(row + 256));
            asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%2, %3};"
                : "=r"(top), "=r"(bottom) : "r"(a0), "r"(a1), "r"(b));
            ((int*)x)[t] = top;
            ((int*)x)[t + 32] = bottom;
        }"#,
    );
    let values: Vec<f32> = (0..192).map(|index| (index * index % 13 - 6) as f32).collect();
    let bits = |value: f32| f16::from_f32(value).to_bits();
    let product = |at: usize| {
        (0..8).map(|depth| values[at / 8 * 8 + depth] * values[128 + 8 * depth + at % 8]).sum::<f32>()
    };
    let results = gpu.run(&kernel, [1, 32], &values.iter().copied().map(bits).collect::<Vec<_>>()).unwrap();
    assert_eq!(results[..128], (0..128).map(|at| bits(values[at] + product(at))).collect::<Vec<_>>());
}

#[test]
fn dot_products_of_bytes() {
    let gpu = Gpu::new("sm_80");
    let kernel = gpu.kernel(
        r#"extern "C" __global__ void test(int* x) {
            const int a = x[0], b = x[1];
            asm("dp4a.u32.s32 %0, %1, %2, 7;" : "=r"(x[0]) : "r"(a), "r"(b));
            asm("dp2a.lo.s32.u32 %0, %1, %2, 7;" : "=r"(x[1]) : "r"(a), "r"(b));
            asm("dp2a.hi.s32.s32 %0, %1, %2, 7;" : "=r"(x[2]) : "r"(a), "r"(b));
        }"#,
    );
    let input = [[2, 0, 255, 255], [3, 5, 255, 1], [0; 4]].map(i32::from_le_bytes);
    assert_eq!(gpu.run(&kernel, [1, 1], &input).unwrap(), [7 + 6 - 255 + 255, 7 + 6 - 5, 7 - 2 - 1]);
}
