//! Each check on a kernel or a launch fails a planted fault, and passes its twin without one.

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{LaunchConfig, sys};
use cudarc::nvrtc::Ptx;
use gpusim_harness::simulator;

use crate::gpu::{Gpu, assert_fault, assert_planted, compile, launch, shape};

#[test]
fn out_of_bounds_accesses() {
    for (body, instruction) in [
        ("x[t + 192 + FAULT] = t;", "st.global"),
        ("if (t == 0) x[9] = x[-FAULT];", "ld.global"),
        ("s[t + 1983 + x[t] + FAULT] = t; __syncthreads(); x[t] = s[1984];", "st.shared"),
        ("int a[8]; for (int i = 0; i < 8; i++) a[i] = x[i + 99]; x[t] = a[x[t] + 6 + FAULT];", "ld.local"),
    ] {
        assert_planted("sm_80", 64, body, CUDA_ERROR_ILLEGAL_ADDRESS, &["out of bounds", instruction]);
    }
}

#[test]
fn misaligned_accesses() {
    for body in [
        "((int4*)(x + 4 - 2 * FAULT))[t] = make_int4(t, t, t, t);",
        "((int2*)(s + x[t] + 1 + FAULT))[t] = make_int2(t, t); __syncthreads(); x[t] = s[t + 3];",
    ] {
        assert_planted("sm_80", 32, body, CUDA_ERROR_MISALIGNED_ADDRESS, &["misaligned"]);
    }
}

#[test]
fn uninitialised_reads() {
    let body = "s[t] = t; __syncthreads(); x[t] = s[t + FAULT];";
    assert_planted("sm_80", 64, body, CUDA_ERROR_LAUNCH_FAILED, &["uninitialised", "ld.shared"]);

    for written in [32, 31] {
        let gpu = Gpu::new("sm_80");
        let kernel = gpu.kernel("extern \"C\" __global__ void test(int* x) { x[threadIdx.x] += 1; }");
        // SAFETY: whether it is read before it is written is what the test is about.
        let mut buffer = unsafe { gpu.stream.alloc::<i32>(32) }.unwrap();
        gpu.stream.memset_zeros(&mut buffer.slice_mut(..written)).unwrap();
        launch(&gpu.stream, &kernel, shape(1, 32), &[gpu.address(&buffer)]).unwrap();
        match written {
            32 => assert_eq!(gpu.stream.clone_dtoh(&buffer).unwrap(), [1; 32]),
            _ => assert_fault(
                gpu.stream.synchronize(),
                CUDA_ERROR_LAUNCH_FAILED,
                &["uninitialised", "offset 124"],
            ),
        }
    }
}

#[test]
fn use_after_free() {
    let gpu = Gpu::new("sm_80");
    let kernel = gpu.kernel("extern \"C\" __global__ void test(int* x) { *x = 1; }");
    let buffer = gpu.upload(&[0]);
    let address = gpu.address(&buffer);
    let run =
        || launch(&gpu.stream, &kernel, shape(1, 1), &[address]).and_then(|()| gpu.stream.synchronize());
    run().unwrap();
    drop(buffer);
    assert_fault(run(), CUDA_ERROR_ILLEGAL_ADDRESS, &["no live allocation"]);
}

#[test]
fn shared_memory_races() {
    for body in [
        // A read after a write, between warps and within one.
        "s[t] = 0; __syncthreads(); s[t] = t; if (!FAULT) __syncthreads(); x[t] = s[t ^ 32];",
        "s[t] = t; if (!FAULT) __syncwarp(); x[t] = s[t ^ 1];",
        // A write after a read, also where the writer is the last of several readers.
        "s[t] = t; __syncthreads(); x[t] = s[t ^ 32]; if (!FAULT) __syncthreads(); ((volatile int*)s)[t] = 0;",
        "s[t] = t; __syncthreads(); x[t] = s[0]; FAULT ? __syncwarp() : __syncthreads(); if (t == 63) *(volatile int*)s = 1;",
        // Two writes: neighbouring bytes do not race.
        "((char*)s)[t >> FAULT] = t; __syncthreads(); x[t] = ((char*)s)[t / 2];",
        "if (t == 0) s[0] = 0; __syncthreads(); atomicAdd(s, 1); if (!FAULT) __syncthreads(); x[t] = s[0];",
        // A barrier of one warp orders nothing between two.
        "s[t] = 0; __syncthreads(); s[t] = t; asm volatile(\"bar.sync %0, 32;\" :: \"r\"(1 + t / 32) : \"memory\");
         x[t] = s[t ^ (FAULT ? 32 : 1)];",
    ] {
        assert_planted("sm_80", 64, body, CUDA_ERROR_LAUNCH_FAILED, &["shared-memory race"]);
    }
}

#[test]
fn global_memory_races() {
    for body in [
        // Between blocks: two writes, a read after a write, and a write after a read.
        "x[t] = FAULT ? b : 7;",
        "x[64 * b + t] = b ? x[FAULT ? t : t + 128] : 0;",
        "x[64 * b + t] = x[FAULT ? t + 64 : t + 128];",
        // Within a block, also where the writer is the last of several readers.
        "x += 64 * b; x[t] = t; if (!FAULT) __syncthreads(); x[t + 128] = x[t ^ 32];",
        "x += 64 * b; x[t + 128] = x[0]; if (!FAULT) __syncthreads(); if (t == 63) x[0] = 2;",
        "x += 64 * b + t; *x = 1 + (FAULT ? __ldg((int*)x) : *x);",
    ] {
        for fault in [0, 1] {
            let gpu = Gpu::new("sm_80");
            let kernel = gpu.kernel(&format!(
                "#define FAULT {fault}
                 extern \"C\" __global__ void test(volatile int* x) {{ int t = threadIdx.x, b = blockIdx.x; {body} }}"
            ));
            simulator().set("GLOBAL_RACES", 1);
            let result = gpu.run(&kernel, [2, 64], &[1; 256]);
            simulator().set("GLOBAL_RACES", 0);
            match fault {
                0 => assert!(result.is_ok(), "{body}\n{}", simulator().take_report()),
                _ => assert_fault(result, CUDA_ERROR_LAUNCH_FAILED, &["global-memory race"]),
            }
        }
    }
}

#[test]
fn a_copy_that_is_not_waited_for_is_a_race() {
    let body = r#"
        for (int stage = 0; stage < 2; stage++) {
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(SHARED(s + 64 * stage + t)), "l"(x + t));
            asm volatile("cp.async.commit_group;");
        }
        asm volatile("cp.async.wait_group %0;" :: "n"(1 + FAULT) : "memory");
        __syncthreads();
        x[t] = s[63 - t];"#;
    assert_planted("sm_80", 64, body, CUDA_ERROR_LAUNCH_FAILED, &["being written asynchronously"]);
}

#[test]
fn deadlocks() {
    for body in [
        "asm volatile(\"bar.sync %0;\" :: \"r\"(FAULT * (t / 32)));",
        "asm volatile(\"bar.sync 1, %0;\" :: \"n\"(64 + 32 * FAULT));",
        "if (t % 2) x[t] = __shfl_xor_sync(FAULT ? ~0u : 0xaaaaaaaa, t, 2); __syncthreads(); x[t + 64] = 0;",
    ] {
        assert_planted("sm_80", 64, body, CUDA_ERROR_LAUNCH_TIMEOUT, &["deadlock"]);
    }
}

#[test]
fn an_endless_loop_is_a_hang() {
    let gpu = Gpu::new("sm_80");
    let kernel = gpu.kernel("extern \"C\" __global__ void test(volatile int* x) { while (*x) {} }");
    simulator().set("STEP_LIMIT", 1000);
    let results = [0, 1].map(|flag| gpu.run(&kernel, [1, 1], &[flag]).map(drop));
    simulator().set("STEP_LIMIT", 1 << 30);
    assert_eq!(results[0], Ok(()));
    assert_fault(results[1], CUDA_ERROR_LAUNCH_TIMEOUT, &["hang"]);
}

#[test]
fn launches_that_a_driver_refuses() {
    let gpu = Gpu::new("sm_86");
    let kernel = gpu.kernel("extern \"C\" __global__ void __launch_bounds__(128) test() {}");
    let run = |shape| launch(&gpu.stream, &kernel, shape, &[]);
    let with_shared = |kibibytes: u32| LaunchConfig { shared_mem_bytes: kibibytes * 1024, ..shape(1, 1) };
    for (good, bad, code) in [
        (shape(1, 1), shape(0, 1), CUDA_ERROR_INVALID_VALUE),
        (shape(1, 128), shape(1, 129), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES),
        (shape(1, 128), shape(1, 1025), CUDA_ERROR_INVALID_VALUE),
        (shape(65536, 1), LaunchConfig { grid_dim: (1, 65536, 1), ..shape(1, 1) }, CUDA_ERROR_INVALID_VALUE),
        (with_shared(48), with_shared(49), CUDA_ERROR_INVALID_VALUE),
    ] {
        assert_fault(run(bad), code, &["kernel `test`", "launch refused"]);
        run(good).unwrap();
    }
    let opt_in = |kibibytes: i32| {
        kernel.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kibibytes * 1024)
    };
    assert_fault(opt_in(100), CUDA_ERROR_INVALID_VALUE, &["shared memory"]);
    opt_in(99).and_then(|()| run(with_shared(99))).and_then(|()| gpu.stream.synchronize()).unwrap();
}

#[test]
fn modules_that_are_refused() {
    let gpu = Gpu::new("sm_80");
    let source = "extern \"C\" __global__ void test(float* x) { *x += 1; }";
    gpu.context.load_module(compile(source, "sm_75")).unwrap();
    assert_fault(gpu.context.load_module(compile(source, "sm_89")), CUDA_ERROR_INVALID_PTX, &["sm_89"]);
    let ptx = compile(source, "sm_80").to_src();
    for unknown in ["adx.f32", "add.odd.f32", "add.f24"] {
        let altered = Ptx::from_src(ptx.replace("add.f32", unknown));
        assert_fault(gpu.context.load_module(altered), CUDA_ERROR_INVALID_PTX, &[unknown]);
    }
    // SAFETY: the simulator reads no further than the zero.
    let cubin =
        unsafe { sys::cuModuleLoadData(&mut std::ptr::null_mut(), c"\x7fELF\x02\x01".as_ptr().cast()) };
    assert_eq!(cubin, CUDA_ERROR_NO_BINARY_FOR_GPU);
}
