//! The CPU back end's own benchmarks: `cargo bench --bench cpu [WORD]` runs those whose group has WORD in its name.
//!
//! Each figure is the median of at least five runs, repeated for a third of a second.

use std::time::{Duration, Instant};

use fusegraph::{Attention, Conv, DType, Device, Graph, Node, Options, Result, Tensor};

/// The median time of `work`, which is run `repeats` times between readings of the clock.
fn median(repeats: u32, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    work()?;
    let (begun, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || begun.elapsed() < Duration::from_millis(300) {
        let start = Instant::now();
        (0..repeats).try_for_each(|_| work())?;
        times.push(start.elapsed() / repeats);
    }
    times.sort();
    Ok(times[times.len() / 2])
}

/// Numbers between -1 and 1.
fn data(shape: &[usize]) -> Result<Tensor> {
    Tensor::from_vec((0..shape.iter().product()).map(|index: usize| (index as f32).sin()).collect(), shape)
}

/// The time of a warm run of a graph with one input and one output.
fn time(shape: &[usize], options: Options, build: impl for<'g> Fn(Node<'g>) -> Node<'g>) -> Result<Duration> {
    let graph = Graph::new();
    graph.output("y", build(graph.input("x", DType::F32, shape)));
    let (program, x) = (graph.compile(&Device::cpu(), options)?, data(shape)?);
    median(if x.elements() < 100 { 1000 } else { 1 }, || program.run([("x", &x)]).map(drop))
}

fn fusion() -> Result<()> {
    type Build = for<'g> fn(Node<'g>) -> Node<'g>;
    let graphs: [(&str, Build); 3] = [
        ("gated tanh", |x| ((x * 1.5 + 0.25).sigmoid() * (x - 1.0).tanh()).relu() * 0.5),
        ("gelu", |x| x.gelu()),
        ("softmax", |x| x.softmax(-1)),
    ];
    for (name, build) in graphs {
        let [fused, unfused] =
            [true, false].map(|fuse| time(&[4096, 1024], Options::new().fuse(fuse), build));
        println!("{name:32} fused {:9.2?}, unfused {:9.2?}", fused?, unfused?);
    }
    Ok(())
}

/// The FLOP/s of one core on independent multiply-adds, in its widest vectors.
#[cfg(target_arch = "x86_64")]
fn peak() -> Result<Option<f64>> {
    use std::arch::x86_64::*;
    use std::hint::black_box;

    const CHAINS: usize = 12;
    const STEPS: usize = 100_000;
    macro_rules! spin {
        ($name:ident, $features:literal, $splat:ident, $multiply_add:ident) => {
            #[target_feature(enable = $features)]
            fn $name() {
                let (factor, mut sums) = black_box(($splat(0.5), [$splat(1.0); CHAINS]));
                for _ in 0..STEPS {
                    sums.iter_mut().for_each(|sum| *sum = $multiply_add(*sum, factor, factor));
                }
                black_box(sums);
            }
        };
    }
    spin!(avx512, "avx512f", _mm512_set1_ps, _mm512_fmadd_ps);
    spin!(fma, "fma", _mm256_set1_ps, _mm256_fmadd_ps);
    let (spin, lanes): (unsafe fn(), usize) = match is_x86_feature_detected!("avx512f") {
        true => (avx512, 16),
        false if is_x86_feature_detected!("fma") => (fma, 8),
        false => return Ok(None),
    };
    let elapsed = median(1, || {
        // SAFETY: the processor has the function's features.
        unsafe { spin() };
        Ok(())
    })?;
    Ok(Some((2 * lanes * CHAINS * STEPS) as f64 / elapsed.as_secs_f64()))
}

#[cfg(not(target_arch = "x86_64"))]
fn peak() -> Result<Option<f64>> {
    Ok(None)
}

/// On one thread. A conv counts the direct algorithm's operations, so Winograd's can pass the peak.
fn products() -> Result<()> {
    let (peak, options) = (peak()?, Options::new().threads(1));
    let report = |name: String, multiply_adds: usize, elapsed: Duration| {
        let rate = 2.0 * multiply_adds as f64 / elapsed.as_secs_f64();
        let share =
            peak.map(|peak| format!(", {:3.0}% of the peak", 100.0 * rate / peak)).unwrap_or_default();
        println!("{name:32} {:6.1} GFLOP/s{share}", rate / 1e9);
    };
    for [rows, depth, columns] in [[1, 512, 256], [64, 64, 64], [128, 384, 1536], [1024, 1024, 1024]] {
        let weight = data(&[depth, columns])?;
        let elapsed = time(&[rows, depth], options.clone(), |x| x.matmul(&weight))?;
        report(format!("matmul {rows}x{depth}x{columns}"), rows * depth * columns, elapsed);
    }
    // Several layers, so that the changes of layout at either end count for little.
    const LAYERS: usize = 8;
    for (side, channels, taps, winograd) in
        [(56, 64, 1, false), (56, 64, 3, false), (56, 64, 3, true), (14, 256, 3, false), (14, 256, 3, true)]
    {
        let weight = data(&[channels, channels, taps, taps])?;
        let elapsed = time(&[1, channels, side, side], options.clone().winograd(winograd), |x| {
            let weight = x.graph().constant(&weight) / (channels * taps) as f64;
            (0..LAYERS).fold(x, |x, _| (x.conv(weight, Conv::new().pad(taps / 2)) + 0.5).relu())
        })?;
        let name =
            format!("conv {taps}x{taps} {side}x{side}x{channels}{}", if winograd { " Winograd" } else { "" });
        report(name, LAYERS * (side * channels * taps).pow(2), elapsed);
    }
    Ok(())
}

fn attention() -> Result<()> {
    let [full, causal] = [false, true].map(|causal| {
        time(&[1, 4, 4096, 64], Options::new(), |x| x.attention(x, x, Attention::new().causal(causal)))
    });
    let share = causal?.div_duration_f64(full?);
    println!("{:32} {share:.2} of the time of full attention", "causal attention of 4096");
    Ok(())
}

/// A stack of small residual layers over a named number of rows.
fn compilation() -> Result<()> {
    for layers in [10, 100, 1000] {
        let graph = Graph::new();
        let mut x = graph.input("x", DType::F32, (graph.dim("rows"), 16));
        for _ in 0..layers {
            x = (x + x.matmul(data(&[16, 16])?).gelu()).rms_norm(data(&[16])?, 1e-5);
        }
        graph.output("y", x);
        let elapsed = median(1, || graph.compile(&Device::cpu(), Options::new()).map(drop))?;
        println!("{:32} {elapsed:9.2?}", format!("compile {layers} layers"));
    }
    Ok(())
}

fn overhead() -> Result<()> {
    println!("{:32} {:9.2?}", "tiny graph", time(&[4], Options::new(), |x| (x * 2.0 + 1.0).relu())?);
    Ok(())
}

fn main() -> Result<()> {
    type Group = fn() -> Result<()>;
    let groups: [(&str, Group); 5] = [
        ("fusion", fusion),
        ("products", products),
        ("attention", attention),
        ("compilation", compilation),
        ("overhead", overhead),
    ];
    let word = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    groups.into_iter().filter(|(name, _)| name.contains(&word)).try_for_each(|(_, group)| group())
}
