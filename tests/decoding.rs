//! What language models decode with: the KV cache, ranges of keys, rotary embeddings and sampling.

mod expect;
mod seeded;

use expect::tensor;
use fusegraph::ndarray::{ArrayD, Axis, Slice, concatenate};
use fusegraph::{
    Attention, DType, Device, ErrorKind, Graph, Node, Options, Program, Sampling, Session, Tensor,
};
use seeded::noise;

/// As [`expect::check`], on CUDA too. The driver is looked for once, so the simulator must be there by then.
fn check(build: impl FnOnce(&expect::Case)) {
    gpusim_harness::ensure_cuda();
    expect::check(build);
}

const WIDTH: usize = 16;

fn devices() -> [Device; 3] {
    gpusim_harness::ensure_cuda();
    [Device::reference(), Device::cpu(), Device::cuda(0).unwrap()]
}

/// Queries of six heads, and keys and values of two, from `[batch, tokens, 10 * WIDTH]`.
fn heads<'g>(x: Node<'g>, positions: Node<'g>, cached: DType) -> [Node<'g>; 3] {
    let all = x.reshape((x.dim(0), x.dim(1), 10, WIDTH)).transpose(1, 2);
    let angles = positions.cast(DType::F32).unsqueeze(1).unsqueeze(3) * noise([WIDTH / 2], 1);
    let turned = all.slice(1, ..8).rotary(angles);
    [turned.slice(1, ..6), turned.slice(1, 6..).cast(cached), all.slice(1, 8..).cast(cached)]
}

fn decoder(device: &Device, size: [usize; 2], cached: DType, window: usize) -> Program {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (size[0], graph.dim("tokens"), 10 * WIDTH));
    let cache = graph.kv_cache("cache", size, x.dim(1), graph.input("counts", DType::I64, [size[0]]));
    let [query, key, value] = heads(x, cache.positions(), cached);
    graph.output("y", cache.attend("layer", query, key, value, Attention::new().causal(true).window(window)));
    graph.compile(device, Options::new()).unwrap()
}

/// The same layer on a whole sequence, with no cache.
fn recomputed(x: ArrayD<f32>, cached: DType, window: usize) -> ArrayD<f32> {
    let graph = Graph::new();
    let x = graph.constant(x);
    let [query, key, value] =
        heads(x, graph.iota(x.dim(1)).unsqueeze(0), cached).map(|it| it.cast(DType::F32));
    let distance = graph.iota(x.dim(1)).unsqueeze(1) - graph.iota(x.dim(1));
    let mask = distance.greater_equal(0) & distance.less(window as i64);
    graph.output("y", query.attention(key, value, Attention::new().mask(mask)));
    graph
        .compile(&Device::reference(), Options::new())
        .unwrap()
        .run(())
        .unwrap()
        .get("y")
        .unwrap()
        .to_array()
        .unwrap()
}

fn step(session: &mut Session, x: &Tensor, counts: &[usize]) -> fusegraph::Result<ArrayD<f32>> {
    let counts = tensor(&[counts.len()], Vec::from_iter(counts.iter().map(|&count| count as i64)));
    session.run([("x", x), ("counts", &counts)])?.get("y")?.to_array()
}

#[test]
fn a_batch_of_unequal_lengths_decodes_as_each_sequence_does_alone() {
    for (cached, window, tolerance) in [(DType::F32, 1000, 1e-5), (DType::F16, 40, 1e-3)] {
        for device in devices() {
            let program = decoder(&device, [2, 400], cached, window);
            let saved = Program::load_bytes(program.to_bytes().unwrap(), &device).unwrap();
            let mut session = if cached == DType::F16 { saved } else { program }.session().unwrap();
            let mut seen = [(); 2].map(|()| ArrayD::<f32>::zeros(vec![1, 0, 10 * WIDTH]));
            for (run, counts) in [[150, 3], [1, 1], [0, 1], [4, 2], [1, 140], [1, 1]].into_iter().enumerate()
            {
                let x = noise([2, counts[0].max(counts[1]), 10 * WIDTH], run);
                let y = step(&mut session, &x, &counts).unwrap();
                for (row, (seen, count)) in seen.iter_mut().zip(counts).enumerate().filter(|it| it.1.1 > 0) {
                    let own = |all: &ArrayD<f32>, axis| {
                        all.slice_axis(Axis(0), (row..=row).into())
                            .slice_axis(Axis(axis), (..count).into())
                            .to_owned()
                    };
                    *seen = concatenate![Axis(1), *seen, own(&x.to_array().unwrap(), 1)];
                    let wanted = recomputed(seen.clone(), cached, window);
                    let errors = own(&y, 2) - wanted.slice_axis(Axis(2), Slice::from(-(count as isize)..));
                    assert!(
                        errors.iter().all(|it| it.abs() <= tolerance),
                        "row {row} of run {run} on {device}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_full_cache_fails_the_run_and_keeps_its_tokens() {
    let x = |tokens| noise([1, tokens, 10 * WIDTH], tokens);
    for device in devices() {
        let mut session = decoder(&device, [1, 8], DType::F32, 8).session().unwrap();
        step(&mut session, &x(6), &[6]).unwrap();
        let wanted = step(&mut session, &x(2), &[2]).unwrap();
        let error = step(&mut session, &x(1), &[1]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::IndexOutOfRange && error.to_string().contains("KV cache"),
            "{error}"
        );

        assert_eq!(session.truncate("cache", &[6, 6]).unwrap_err().kind(), ErrorKind::Input);
        session.truncate("cache", &[6]).unwrap();
        assert!(step(&mut session, &x(3), &[3]).is_err());
        assert_eq!(step(&mut session, &x(2), &[2]).unwrap(), wanted, "on {device}");
    }
}

#[test]
fn a_causal_mask_over_a_cache_is_never_stored() {
    let explanation =
        decoder(&Device::cpu(), [1, 4096], DType::F16, 100).explain().at([("tokens", 512)]).unwrap();
    assert!(explanation.memory.workspace < 512 * 4096 / 2, "{explanation}");
}

#[test]
fn rotary_embeddings_turn_halves_or_neighbours() {
    check(|case| {
        let (x, angles) =
            (case.input(&[4], [1.0, 2.0, 3.0, 4.0]), case.input(&[2], [std::f32::consts::FRAC_PI_2, 0.0]));
        case.expect(x.rotary(angles), &[4], [-3.0_f32, 2.0, 1.0, 4.0]);
        case.expect(x.rotary_interleaved(angles), &[4], [-2.0_f32, 1.0, 3.0, 4.0]);
    });
}

#[test]
fn sampling_gives_each_token_its_share_of_the_unit_interval() {
    check(|case| {
        let logits = case.input(&[5], [0.1, 0.0, 0.5, 0.25, 0.15]).log().expand([6, 5]);
        let uniform = case.input(&[6], [0.0, 0.3, 0.55, 0.7, 0.88, 0.999_999]);
        let all = Sampling::new();
        for (sampling, tokens) in [
            (all, [0_i64, 2, 2, 3, 4, 4]),
            (all.temperature(0.0), [2; 6]),
            (all.temperature(0.5), [0, 2, 2, 2, 3, 4]),
            (all.top_k(2), [2, 2, 2, 3, 3, 3]),
            (all.top_p(0.8), [2, 2, 2, 3, 4, 4]),
            (all.top_k(99).top_p(0.01), [2; 6]),
        ] {
            case.expect(logits.sample_token(sampling, uniform), &[6], tokens);
        }
    });
}
