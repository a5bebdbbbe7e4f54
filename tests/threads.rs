//! One program on many threads, on the CPU and on CUDA.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use fusegraph::{DType, Device, ErrorKind, Graph, Inputs, Options, Outputs, Program, Tensor};
use parking_lot::{Mutex, MutexGuard};

const THREADS: usize = 16;

/// Counts the bytes on the heap.
struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// The tests measure what the whole process holds, so they take turns.
fn devices() -> (MutexGuard<'static, ()>, [Device; 2]) {
    static TURN: Mutex<()> = Mutex::new(());
    gpusim_harness::ensure_cuda();
    (TURN.lock(), [Device::cpu(), Device::cuda(0).unwrap()])
}

/// The driver's objects, which only the simulator counts, and the bytes in use, once the pool is empty.
fn held(device: &Device) -> (usize, usize) {
    device.trim_pool();
    let is_counted = gpusim_harness::is_simulated();
    (if is_counted { gpusim_harness::simulator().live_resources() } else { 0 }, device.pool_stats().used)
}

/// Starts all threads at once, each with random numbers of its own.
fn together(seed: u64, work: impl Fn(&mut fastrand::Rng) + Sync) {
    let start = Barrier::new(THREADS);
    thread::scope(|scope| {
        for thread in 0..THREADS as u64 {
            let (start, work) = (&start, &work);
            scope.spawn(move || {
                start.wait();
                work(&mut fastrand::Rng::with_seed(seed << 8 | thread));
            });
        }
    });
}

/// Small whole numbers, whose sums are exact in any order.
fn data(shape: [usize; 2], random: &mut fastrand::Rng) -> Tensor {
    Tensor::from_fn(shape, |_| f32::from(random.i8(-4..=4))).unwrap()
}

/// Products and a reduction that can run side by side, and an index that is checked.
fn model() -> Graph {
    let (graph, random) = (Graph::new(), &mut fastrand::Rng::with_seed(0));
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 16));
    let [left, right] = [(); 2].map(|()| data([16, 16], random));
    graph.output("y", x.matmul(left).relu().matmul(right) + x.sum(0));
    graph.output("row", x.gather(0, graph.input("at", DType::I64, ()).reshape((1, 1))));
    graph
}

fn given(x: &Tensor, at: usize) -> Inputs<'static> {
    Inputs::new().with("x", x).with("at", at as i64)
}

fn values(outputs: Outputs) -> Vec<Vec<f32>> {
    outputs.iter().map(|(_, tensor)| tensor.to_vec().unwrap()).collect()
}

#[track_caller]
fn check(program: &Program, reference: &Program, rows: usize, random: &mut fastrand::Rng) {
    let inputs = given(&data([rows, 16], random), random.usize(..rows));
    let [got, wanted] = [program, reference].map(|program| values(program.run(inputs.clone()).unwrap()));
    assert_eq!(got, wanted, "{rows} rows on {}", program.device());
}

fn compiled(device: &Device) -> Program {
    model().compile(device, Options::new()).unwrap()
}

#[test]
fn threads_with_mixed_sizes_get_their_own_answers_and_their_own_errors() {
    let ((_turn, devices), reference) = (devices(), compiled(&Device::reference()));
    for device in devices {
        let program = compiled(&device);
        together(1, |random| {
            for _ in 0..24 {
                // Sizes that recur are replayed, and the others push those out.
                let rows = if random.bool() { random.usize(1..4) } else { random.usize(1..100) };
                check(&program, &reference, rows, random);
                if random.u8(..4) == 0 {
                    let error = program.run(given(&data([rows, 16], random), rows)).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::IndexOutOfRange);
                }
            }
        });
        assert!(program.compilations() <= 2);
    }
}

#[test]
fn threads_that_miss_together_compile_once() {
    let ((_turn, devices), reference) = (devices(), compiled(&Device::reference()));
    for (device, rounds) in devices.iter().zip([[0, 0], [1, 2]]) {
        let program = compiled(device);
        // The sizes of each range share their kernels, and the two ranges do not.
        for (rows, rounds) in [3..9, 1..3].into_iter().zip(rounds) {
            together(2, |random| check(&program, &reference, random.usize(rows.clone()), random));
            assert_eq!(program.compilations(), rounds);
        }
    }
}

#[test]
fn memory_is_flat_over_ten_thousand_random_sizes() {
    let (_turn, devices) = devices();
    let graph = Graph::new();
    for name in ["x", "y"] {
        let shape = ["rows", "columns"].map(|axis| graph.dim(&format!("{axis} of {name}")));
        graph.output(&format!("sums of {name}"), graph.input(name, DType::F32, shape).cumsum(0));
    }
    for device in devices {
        let program = graph.compile(&device, Options::new()).unwrap();
        let after = |seed, runs: usize| {
            together(seed, |random| {
                for _ in 0..runs / THREADS {
                    let inputs = ["x", "y"]
                        .map(|name| (name, data([random.usize(1..9), random.usize(1..40)], random)));
                    // Some sizes come twice, and so get a CUDA graph.
                    for _ in 0..if random.u8(..8) == 0 { 2 } else { 1 } {
                        program.run(inputs.clone()).unwrap();
                    }
                }
            });
            let idle = device.pool_stats().idle;
            let (objects, used) = held(&device);
            [HEAP.0.load(Relaxed), used + idle, objects]
        };
        let [early, late] = [after(3, 1_008), after(4, 10_000)];
        println!("{device}: heap, pool and objects went from {early:?} to {late:?}");
        // More runs may have overlapped, each with streams, graphs and a workspace of its own. One small
        // allocation for each size would pass every one of these.
        let allowances = [320 << 10, 320 << 10, 16 * THREADS];
        assert!(
            (0..3).all(|it| late[it] <= early[it] + allowances[it]),
            "{early:?} and {late:?} on {device}"
        );
    }
}

#[test]
fn a_program_is_built_on_one_thread_run_on_another_and_dropped_on_a_third() {
    fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }
    let ((_turn, devices), reference) = (devices(), compiled(&Device::reference()));
    let x = data([5, 16], &mut fastrand::Rng::with_seed(5));
    let wanted = values(reference.run(given(&x, 4)).unwrap());
    for device in devices {
        // The first upload makes what the process keeps for good.
        x.copy_to(&device).unwrap();
        let before = held(&device);
        let program = elsewhere(|| compiled(&device));
        // Each run is on a new thread, the one that records a graph and the one that replays it included.
        let runs = [(); 3].map(|()| elsewhere(|| program.run(given(&x, 4)).unwrap()));
        let mut session = elsewhere(|| program.session().unwrap());
        let submitted = elsewhere(|| [(); 8].map(|()| session.submit(given(&x, 4)).unwrap()));
        elsewhere(move || drop((program, session)));
        assert!(
            submitted.iter().all(|run| run.is_ready()),
            "a session waits for its runs when it is dropped"
        );
        for outputs in runs.into_iter().chain(submitted.map(|run| run.wait().unwrap())) {
            assert_eq!(elsewhere(|| values(outputs)), wanted);
        }
        assert_eq!(held(&device), before);
    }
}
