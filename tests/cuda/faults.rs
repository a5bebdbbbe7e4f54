//! Drivers that are missing, old or failing. Failures and the count of resources belong to a whole process,
//! so each test runs itself again in a child.

use fusegraph::{DType, Device, ErrorKind, Graph, Inputs, Options, Precision, Program, Result, Tensor};
use gpusim_harness::simulator;

use crate::environment::{ROLE, child, passes};
use crate::{assert_close, data, gpu};

/// One pass through some work, during which a staged failure may come about.
struct Attempt {
    setting: &'static str,
    has_failed: bool,
}

impl Attempt {
    /// A step that ran out of memory must work once there is memory again. Any other failure must last.
    fn step<T>(&mut self, mut step: impl FnMut() -> Result<T>) -> Option<T> {
        let error = match step() {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.has_failed = true;
        if ["FAIL_ALLOCATION", "EXHAUST_MEMORY"].contains(&self.setting) {
            assert!(error.kind() == ErrorKind::OutOfMemory && simulator().recover(), "{error:?}");
            return Some(step().unwrap());
        }
        assert_eq!([error.kind(), step().err().unwrap().kind()], [ErrorKind::Device; 2], "{error:?}");
        None
    }
}

/// The driver's objects, and the bytes in use on the GPU and on the host.
fn held() -> [usize; 3] {
    gpu().trim_pool();
    [simulator().live_resources(), gpu().pool_stats().used, Device::cpu().pool_stats().used]
}

/// Does `work` with the failure at the first place, then at the second, and so on until it has none.
/// Returns how many places there are, and at how many the work met an error.
fn fail_everywhere(setting: &'static str, work: impl Fn(&mut Attempt) -> Option<()>) -> (usize, usize) {
    let (before, mut errors) = (held(), 0);
    for place in 1.. {
        let mut attempt = Attempt { setting, has_failed: false };
        simulator().set(setting, place);
        work(&mut attempt);
        // Memory must be given back even to a device that is lost.
        gpu().trim_pool();
        let has_happened = simulator().recover();
        assert_eq!(held(), before, "{setting} at {place} leaks");
        if !has_happened && !attempt.has_failed {
            println!("{setting}: {errors} errors at {} places", place - 1);
            return (place - 1, errors);
        }
        errors += usize::from(attempt.has_failed);
    }
    unreachable!()
}

/// Makes what a process keeps for good: the context, and the pinned memory of uploads with its streams.
fn start() {
    let (before, tensor) = (held(), data(&[4]));
    for place in 1.. {
        simulator().set("EXHAUST_MEMORY", place);
        let uploaded = tensor.to_device(&gpu());
        if !simulator().recover() {
            return assert!(uploaded.is_ok() && place > 4);
        }
        assert_eq!((uploaded.unwrap_err().kind(), held()), (ErrorKind::OutOfMemory, before));
    }
}

/// A life of a program with weights, a state, an index that is checked, and two streams: compiled, run call by
/// call, recorded, replayed at new addresses, submitted, and run at a size that needs more memory.
fn life() -> impl Fn(&mut Attempt) -> Option<()> {
    let graph = Graph::new();
    let (x, at) = (graph.input("x", DType::F32, [graph.dim("n")]), graph.input("at", DType::I64, [1]));
    let total = graph.state("total", data(&[1]));
    graph.assign(total, total + graph.constant(data(&[3])).gather(0, at));
    graph.output("y", x * total);
    let given = |n: usize| Inputs::new().with("x", data(&[n])).with("at", (&[2_i64][..], [1]));
    let sizes = [4, 4, 4, 4, 4, 200];
    let mut reference = graph.compile(&Device::reference(), Options::new()).unwrap().session().unwrap();
    let wanted = sizes.map(|n| reference.run(given(n)).unwrap().get("y").unwrap().clone());
    move |attempt| {
        let program = attempt.step(|| graph.compile(&gpu(), Options::new()))?;
        assert!(program.explain().kernels.iter().any(|kernel| kernel.stream > 0));
        let (mut session, mut kept) = (program.session().unwrap(), Vec::new());
        for (number, (n, wanted)) in sizes.into_iter().zip(&wanted).enumerate() {
            let outputs = attempt.step(|| match number {
                4 => session.submit(given(n))?.wait(),
                _ => session.run(given(n)),
            })?;
            assert_close("y", &attempt.step(|| outputs.get("y")?.to_device(&Device::cpu()))?, wanted, 0.0);
            kept.push(outputs);
        }
        Some(())
    }
}

#[test]
fn any_allocation_may_fail() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_80", &["any_allocation"]).env(ROLE, ""));
    }
    start();
    let (places, errors) = fail_everywhere("EXHAUST_MEMORY", life());
    assert!(places > 30 && errors > 30, "{errors} of {places}");
    // The pool makes room and the call is made again, or the run does without its graph.
    let (_, errors) = fail_everywhere("FAIL_ALLOCATION", life());
    assert!(errors <= 4, "only a replay is not tried again, but there are {errors} errors");
}

#[test]
fn a_self_check_or_tuning_that_ran_out_of_memory_is_made_again() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_75", &["a_self_check_or"]).env(ROLE, ""));
    }
    start();
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [16, 16]).matmul(data(&[16, 8])));
    let options = Options::new().precision(Precision::F16).tune(true);
    let before = held();
    for place in (1..).step_by(3) {
        simulator().set("EXHAUST_MEMORY", place);
        let compiled = graph.compile(&gpu(), options.clone()).map(drop);
        simulator().recover();
        assert_eq!(held(), before);
        match compiled {
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
            Ok(()) => return assert!(gpu().self_check().is_ok() && place > 10),
        }
    }
}

#[test]
fn any_launch_may_fail_and_the_gpu_may_be_lost_at_any_call() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_80", &["any_launch"]).env(ROLE, ""));
    }
    start();
    assert_eq!(fail_everywhere("FAIL_LAUNCH", life()), (12, 12), "six runs of two kernels");
    // The last calls free things, and have nobody to tell.
    let (places, errors) = fail_everywhere("LOSE_DEVICE", life());
    assert!(errors > 80 && places > errors, "{errors} of {places}");
}

#[test]
fn idle_memory_makes_way_on_a_gpu_that_is_full() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_80", &["idle_memory"]).env("GPUSIM_MEMORY_BYTES", "1000000").env(ROLE, ""));
    }
    let upload = |bytes: usize| Tensor::from_vec(vec![1_u8; bytes], [bytes])?.to_device(&gpu());
    drop(upload(100_000).unwrap());
    assert!(gpu().pool_stats().idle >= 100_000);
    let _large = upload(940_000).unwrap();
    assert_eq!(upload(100_000).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

fn small_graph() -> Graph {
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [4]).exp());
    graph
}

/// NVRTC's major and minor version.
fn compiler_version() -> (i32, i32) {
    gpusim_harness::ensure_cuda();
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to live integers.
    unsafe { cudarc::nvrtc::sys::nvrtcVersion(&mut major, &mut minor) }.result().unwrap();
    (major, minor)
}

#[test]
fn what_is_missing_is_named_and_the_cpu_takes_over() {
    if let Ok(words) = std::env::var(ROLE) {
        let asked = Device::cuda(0).and_then(|gpu| small_graph().compile(&gpu, Options::new()));
        for error in [asked.unwrap_err(), Device::best_gpu().unwrap_err()] {
            assert!(
                error.kind() == ErrorKind::Unavailable && error.to_string().contains(&words),
                "{error:?}"
            );
        }
        assert_eq!(Device::best(), Device::cpu());
        return assert_eq!(small_graph().run([("x", data(&[4]))]).unwrap().get("y").unwrap().elements(), 4);
    }
    let (empty, not_a_library) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let [empty, not_a_library] = [empty.path(), not_a_library.path()].map(|path| path.to_str().unwrap());
    let mut faults = vec![
        ("GPUSIM_STUB", "1", "the toolkit's stub"),
        ("GPUSIM_DEVICES", "0", "sees no GPU"),
        ("GPUSIM_DRIVER_VERSION", "11080", "CUDA 12 or later"),
        ("FUSEGRAPH_NVRTC", empty, "pip install nvidia-cuda-nvrtc"),
        ("FUSEGRAPH_NVRTC", not_a_library, "no usable NVRTC"),
    ];
    if compiler_version().0 > 12 {
        faults.push(("GPUSIM_DRIVER_VERSION", "12080", "newer than the NVIDIA driver, which is for CUDA 12"));
    }
    if gpusim_harness::is_simulated() && std::env::var_os("GPUSIM_ARCH").is_none() {
        faults.push(("LD_LIBRARY_PATH", empty, "NVIDIA driver"));
    }
    for (variable, value, words) in faults {
        passes(child("sm_80", &["what_is_missing"]).env(variable, value).env(ROLE, words));
    }
}

/// The file's cubins are of no use to the simulator, as to a GPU that is later than the file.
#[test]
fn saved_ptx_that_is_newer_than_the_driver_is_refused_with_advice() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_89", &["saved_ptx"]).env("GPUSIM_DRIVER_VERSION", "13000").env(ROLE, ""));
    }
    let (gpu, before) = (gpu(), held());
    let error = Program::load_bytes(&include_bytes!("../saved/version-1.fgp")[..], &gpu).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("update the driver"),
        "{error:?}"
    );
    assert_eq!(held(), before);
}
