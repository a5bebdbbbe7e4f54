//! How the memory-bound kernels use memory, by the simulator's counters.

use fusegraph::{Attention, Conv, DType, Graph, Node, Options, Pool, Precision, Quantization};
use serde_json::Value;

use crate::environment::{child, passes};
use crate::{Case, data, gpu};

/// Counters belong to a whole process. Unless this one keeps them, runs the calling test in one that does.
fn ran_in_child() -> bool {
    let is_parent = std::env::var_os("GPUSIM_COUNTERS").is_none();
    if is_parent {
        let (test, file) = (std::thread::current(), tempfile::NamedTempFile::new().unwrap());
        passes(child("sm_90", &["--exact", test.name().unwrap()]).env("GPUSIM_COUNTERS", file.path()));
    }
    is_parent
}

/// The counters of each launch of a run.
#[derive(Debug)]
struct Traffic(Vec<Value>);

impl Traffic {
    /// Checks a graph of one output against the reference, and counts its launches.
    #[track_caller]
    fn of(precision: Precision, build: impl Fn(&Case) -> Node<'_>) -> Self {
        Self::with(Options::new().precision(precision), build)
    }

    #[track_caller]
    fn with(options: Options, build: impl Fn(&Case) -> Node<'_>) -> Self {
        let (case, file) = (Case::default(), std::env::var_os("GPUSIM_COUNTERS").unwrap());
        case.output(build(&case));
        std::fs::write(&file, "").unwrap();
        let is_narrow = case.graph.outputs()[0].dtype() == DType::F16;
        case.check_with(options, if is_narrow { 2e-3 } else { 2e-5 });
        let lines = std::fs::read_to_string(file).unwrap();
        Self(lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    fn sum(&self, counter: &str) -> f64 {
        self.0.iter().map(|launch| launch[counter].as_f64().unwrap()).sum()
    }

    fn blocks(&self) -> u64 {
        self.0[0]["grid"][0].as_u64().unwrap()
    }

    /// Asserts that threads load at most `max_bytes`, with no bank conflicts, that nearly all the bytes
    /// move 16 to a thread, and that requests use all of their sectors.
    #[track_caller]
    fn assert_streams(&self, max_bytes: usize) -> &Self {
        let asked = self.sum("global_load_bytes") + self.sum("global_store_bytes");
        let (per_thread, used) =
            (asked / self.sum("global_requests") / 32.0, asked / self.sum("global_sectors") / 32.0);
        assert!(self.sum("global_load_bytes") <= max_bytes as f64, "{self:#?}");
        assert!(
            per_thread > 15.0 && used > 0.99 && self.sum("bank_conflicts") == 0.0,
            "{per_thread} {used} {self:#?}"
        );
        self
    }
}

fn halves<'c>(case: &'c Case, shape: &[usize]) -> Node<'c> {
    case.given(data(shape).cast(DType::F16).unwrap())
}

#[test]
fn elementwise_kernels_and_reductions_read_each_operand_once_in_whole_vectors() {
    if ran_in_child() {
        return;
    }
    Traffic::of(Precision::F32, |case| case.input(&[300_001]).exp()).assert_streams(4 * 300_001);
    for (rows, length) in [(4, 1024), (1120, 128), (300, 1024), (3, 8192)] {
        let bytes = 4 * rows * length;
        Traffic::of(Precision::F32, |case| case.input(&[rows, length]).softmax(1)).assert_streams(bytes);
        Traffic::of(Precision::F32, |case| halves(case, &[rows, length]).softmax(1))
            .assert_streams(bytes / 2);
    }
    // The gain and the shift are wider than the data, which must not narrow its vectors.
    let norm = Traffic::of(Precision::F32, |case| {
        let x = halves(case, &[600, 768]).cast(DType::F32);
        x.layer_norm(case.input(&[768]), data(&[768]), 1e-5).cast(DType::F16)
    });
    let bytes = norm.sum("global_load_bytes") + norm.sum("global_store_bytes");
    assert_eq!([bytes, norm.sum("global_requests") * 512.0], [600.0 * 768.0 * 12.0; 2]);
}

#[test]
fn a_few_long_rows_or_columns_are_shared_among_many_blocks() {
    if ran_in_child() {
        return;
    }
    let total = Traffic::of(Precision::F32, |case| case.input(&[1 << 21]).sum(0));
    assert_eq!((total.0.len(), total.blocks(), total.sum("unique_store_bytes")), (2, 512, 4.0 * 513.0));
    assert_eq!(total.sum("global_load_bytes"), f64::from(4 * ((1 << 21) + 512)));
    let columns = Traffic::of(Precision::F32, |case| halves(case, &[1 << 14, 64]).cast(DType::F32).sum(0));
    assert_eq!((columns.0.len(), columns.blocks()), (2, 128));
    Traffic::of(Precision::F32, |case| case.input(&[1 << 15, 64]).sum(0))
        .assert_streams((1 << 23) + (1 << 16));
}

#[test]
fn transposes_are_coalesced_on_both_sides() {
    if ran_in_child() {
        return;
    }
    Traffic::of(Precision::F32, |case| case.input(&[3, 96, 160]).transpose(1, 2))
        .assert_streams(4 * 3 * 96 * 160);
    Traffic::of(Precision::F32, |case| halves(case, &[96, 160]).transpose(0, 1)).assert_streams(2 * 96 * 160);
    // Lines that start anywhere straddle one more sector than they fill.
    let odd = Traffic::of(Precision::F32, |case| case.input(&[127, 191]).transpose(0, 1));
    assert!(
        odd.sum("global_sectors") <= 5.0 * odd.sum("global_requests") && odd.sum("bank_conflicts") == 0.0
    );
}

#[test]
fn a_matrix_streams_past_a_vector_in_either_layout() {
    if ran_in_child() {
        return;
    }
    let (depth, columns) = (1024, 640);
    let constant = Traffic::of(Precision::F16, |case| {
        halves(case, &[1, depth]).matmul(data(&[depth, columns]).cast(DType::F16).unwrap())
    });
    let variable =
        Traffic::of(Precision::F16, |case| halves(case, &[1, depth]).matmul(halves(case, &[depth, columns])));
    for traffic in [constant, variable] {
        // A request for the matrix, and one for the vector, for each 512 bytes; and a few for the result.
        let max_requests = 2 * (2 * depth * columns / 512) + columns;
        assert!(
            traffic.0.len() == 1 && traffic.sum("global_requests") <= max_requests as f64,
            "{traffic:#?}"
        );
        assert!(traffic.sum("global_load_bytes") <= (4 * depth * columns) as f64, "{traffic:#?}");
    }
}

#[test]
fn windows_of_channels_share_their_loads() {
    if ran_in_child() {
        return;
    }
    let results = 2 * 48 * 48 * 128;
    fn channels_last(case: &Case) -> Node<'_> {
        halves(case, &[2, 48, 48, 128]).permute([0, 3, 1, 2])
    }
    let depthwise = Traffic::of(Precision::F16, |case| {
        let weights = data(&[128, 1, 3, 3]).cast(DType::F16).unwrap();
        channels_last(case).conv(weights, Conv::new().groups(128).pad(1)).permute([0, 2, 3, 1])
    });
    // A strip of 4 results loads 18 inputs and 9 weights, where each result alone would load 9 of both.
    assert!(depthwise.sum("global_load_bytes") <= (2 * results / 4 * (18 + 9)) as f64, "{depthwise:#?}");
    assert!(
        depthwise.sum("global_requests") <= (2 * results / 4 * (18 + 9 + 4) / 512) as f64,
        "{depthwise:#?}"
    );
    Traffic::of(Precision::F16, |case| channels_last(case).max_pool(Pool::new(2)).permute([0, 2, 3, 1]))
        .assert_streams(2 * results);
}

#[test]
fn a_loop_over_named_axes_does_not_divide_by_them() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch"), 3, graph.dim("length")));
    graph.output("y", x.sum([0, 2]));
    let program = graph.compile(&gpu(), Options::new().targets(["sm_90"])).unwrap();
    let source = program.explain().kernels[0].source.clone().unwrap();
    let (_, loops) = source.split_once("for (").unwrap();
    assert!(
        source.contains("Index = i32") && loops.contains("divmod(point, by_p") && !loops.contains(" / "),
        "{source}"
    );
}

#[test]
fn top_k_reads_a_long_row_once_and_a_scatter_fills_the_gpu() {
    if ran_in_child() {
        return;
    }
    let top = Traffic::of(Precision::F32, |case| case.input(&[128_000]).top_k(0, 50).1);
    assert_eq!((top.0.len(), top.blocks()), (2, 63));
    assert_eq!(top.0[0]["global_load_bytes"], 4 * 128_000);

    let scatter = Traffic::of(Precision::F32, |case| {
        let at =
            fusegraph::Tensor::from_vec((0..2048_i64).map(|it| it * it % 999).collect(), [2048]).unwrap();
        case.input(&[999]).scatter_add(0, case.given(at), case.input(&[2048]))
    });
    assert_eq!(scatter.0.last().unwrap()["grid"][0], 16, "a warp for each 16 updates");
}

#[test]
fn a_quantised_gemv_reads_its_packed_weights_once() {
    if ran_in_child() {
        return;
    }
    let (depth, columns) = (2048, 1024);
    // Both formats hold these weights exactly, so the reference has the same ones.
    let weight = |at: &[usize]| if (at[0] * at[0] + 7 * at[1]) % 11 < 2 { -127.0 / 1024.0 } else { 0.0_f32 };
    let weights = fusegraph::Tensor::from_fn([depth, columns], weight).unwrap();
    for (quantization, bits) in [(Quantization::Int4, 4.5), (Quantization::Int8, 8.5)] {
        for rows in [1, 4] {
            let options = Options::new().quantize(quantization);
            let gemv = Traffic::with(options, |case| case.input(&[rows, depth]).matmul(&weights));
            let packed = (depth * columns) as f64 * bits / 8.0;
            // Several rows go in tiles, and a second kernel adds up their partial sums.
            assert!(gemv.0[0]["unique_load_bytes"].as_f64().unwrap() <= 1.05 * packed, "{packed} {gemv:#?}");
            // Each block also loads its row, which L2 holds.
            let weights = gemv.sum("global_load_bytes") - (gemv.blocks() as usize * 4 * depth) as f64;
            assert!(rows > 1 || weights <= 1.06 * packed, "{packed} {gemv:#?}");
        }
    }
}

#[test]
fn causal_attention_skips_hidden_tiles() {
    if ran_in_child() {
        return;
    }
    let [full, causal] = [false, true].map(|is_causal| {
        let attention = Traffic::of(Precision::F16, |case| {
            let [query, key, value] = [(); 3].map(|()| halves(case, &[1, 1, 4096, 32]));
            query.attention(key, value, Attention::new().causal(is_causal))
        });
        attention.sum("instructions")
    });
    assert!(causal <= 0.6 * full, "{causal} {full}");
}
