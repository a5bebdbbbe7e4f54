//! Elementwise and scatter kernels: every op and type at its awkward values, views, and indices from data.

use fusegraph::{DType, ErrorKind, Graph, Node, Options, Tensor};

use crate::{Case, Pair, data, gpu};

const INTEGERS: [DType; 8] =
    [DType::U8, DType::U16, DType::U32, DType::U64, DType::I8, DType::I16, DType::I32, DType::I64];

fn awkward_floats(dtype: DType) -> Tensor {
    let finite =
        [0.0, -0.0, 0.5, -1.5, 2.5, 1.0, -1.0, 3.0, 0.1, 1e-40, -100.0, 255.9, 7e4, -3e9, 1e19, 1e38];
    let values = [&finite[..], &[f64::INFINITY, f64::NEG_INFINITY, f64::NAN]].concat();
    Tensor::from_vec(values, [19]).unwrap().cast(dtype).unwrap()
}

fn awkward_integers(dtype: DType) -> Tensor {
    let lowest = -1_i64 << (8 * dtype.size() - 1);
    let values = vec![0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 64, lowest, !lowest];
    Tensor::from_vec(values, [14]).unwrap().cast(dtype).unwrap()
}

#[test]
fn float_ops_agree_on_infinities_and_nan() {
    for dtype in [DType::F32, DType::F64] {
        let case = Case::default();
        let a = case.given(awkward_floats(dtype));
        let unary = [
            Node::abs,
            Node::sign,
            Node::floor,
            Node::ceil,
            Node::round,
            Node::sqrt,
            Node::exp,
            Node::expm1,
            Node::log,
            Node::log1p,
            Node::sigmoid,
            Node::erf,
            Node::sin,
            Node::cos,
            Node::tan,
            Node::asin,
            Node::acos,
            Node::atan,
            Node::sinh,
            Node::cosh,
            Node::tanh,
            Node::asinh,
            Node::acosh,
            Node::atanh,
        ];
        unary.into_iter().for_each(|op| case.output(op(a)));
        let b = a.unsqueeze(1);
        for node in [-a, a + b, a - b, a * b, a / b, a % b, a.pow(b), a.maximum(b), a.minimum(b)] {
            case.output(node);
        }
        for node in [a.equal(b), a.not_equal(b), a.less(b), a.less_equal(b), a.less(b).select(a, b)] {
            case.output(node);
        }
        case.check_with(Options::new(), if dtype == DType::F64 { 1e-13 } else { 2e-6 });
    }
}

#[test]
fn a_divisor_that_a_vector_shares_gives_the_same_quotients() {
    let ordinary = (1..=600).map(|at| (at as f32).sin() * 1.1_f32.powi(at % 97 - 48));
    let extreme = [0.0, -0.0, 1e-40, 1e-45, 3e38, -1e38, f32::INFINITY, f32::NAN];
    let values: Vec<f32> = ordinary.chain(extreme).collect();
    let case = Case::default();
    let x = case.given(Tensor::from_vec(values.clone(), [values.len()]).unwrap());
    case.output(x / x.unsqueeze(1));
    let program = case.graph.compile(&gpu(), Options::new()).unwrap();
    let outputs = program.run([("x0", &case.inputs.borrow()[0])]).unwrap();
    let quotients = outputs.iter().next().unwrap().1.to_vec::<f32>().unwrap();
    for (at, got) in quotients.into_iter().enumerate() {
        let (a, b) = (values[at % values.len()], values[at / values.len()]);
        let wanted = a / b;
        // Near underflow the remainder is not exact.
        let slack = u32::from(wanted.is_subnormal() || a.is_subnormal());
        let is_right = got.to_bits().abs_diff(wanted.to_bits()) <= slack || got.is_nan() && wanted.is_nan();
        assert!(is_right, "{a:e} / {b:e} gives {got:e}, not {wanted:e}");
    }
}

#[test]
fn integer_ops_wrap_and_never_trap() {
    for dtype in INTEGERS {
        let case = Case::default();
        let a = case.given(awkward_integers(dtype));
        let b = a.unsqueeze(1);
        for node in [-a, !a, a.abs(), a.sign(), a + b, a - b, a * b, a / b, a % b, a.pow(b), a << b, a >> b] {
            case.output(node);
        }
        for node in [a & b, a | b, a ^ b, a.maximum(b), a.minimum(b), a.less(b), !a.less(b) ^ a.equal(b)] {
            case.output(node);
        }
        case.check();
    }
}

#[test]
fn casts_saturate_wrap_and_round() {
    let floats = [DType::F16, DType::BF16, DType::F32, DType::F64];
    let case = Case::default();
    for source in floats.map(awkward_floats).into_iter().chain(INTEGERS.map(awkward_integers)) {
        let source = case.given(source);
        for target in INTEGERS.into_iter().chain(floats).chain([DType::Bool]) {
            case.output(source.cast(target));
        }
    }
    case.check_with(Options::new(), 0.0);
}

#[test]
fn views_are_right_whether_or_not_they_are_aligned() {
    let case = Case::default();
    let x = case.input(&[6, 5, 16]);
    case.output(x.slice(2, 1..13) + x.slice(2, 4..16));
    case.output(x.exp().pad(1, 2, 1, 7.0_f32));
    case.output(x.exp().pad(2, 3, 1, 7.0_f32));
    case.output(x.permute([2, 0, 1]).reshape([12, 40]) * 2.0);
    case.output(x.flip(2).step_by(1, 2));
    case.output(case.graph.concat(2, [x.relu(), x.slice(2, ..3), -x]));
    case.output(x.cast(DType::F16) * case.given(data(&[5, 16]).cast(DType::F16).unwrap()));
    case.output(x + case.graph.iota(16).cast(DType::F32));
    case.check();
}

#[test]
fn the_last_vector_and_the_last_item_may_be_partial() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [graph.dim("length")]);
    graph.output("flat", x.exp());
    graph.output("shifted", x.pad(0, 1, 2, 7.0_f32).unsqueeze(1) * data(&[3]));
    let pair = Pair::new(&graph);
    for length in [0, 1, 3, 4, 1027, 2048, 2050] {
        pair.check(&[data(&[length])]);
    }
}

#[test]
fn transposes_of_any_shape_and_type_take_their_neighbours_along() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (2, graph.dim("rows"), graph.dim("columns")));
    graph.output("y", x.pad(1, 1, 0, 7.0_f32).transpose(1, 2).exp());
    let pair = Pair::new(&graph);
    for shape in [[2, 3, 70], [2, 70, 15], [2, 15, 16], [2, 130, 67]] {
        pair.check(&[data(&shape)]);
    }
    for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
        let case = Case::default();
        let whole_numbers = |shape: [usize; 2], step| {
            let counting = (0..shape[0] * shape[1]).map(|at| (at * step % 61) as i64).collect();
            case.given(Tensor::from_vec(counting, shape).unwrap().cast(dtype).unwrap())
        };
        let turned = [1, 2, 3].map(|step| whole_numbers([40, 72], step).transpose(0, 1));
        case.output(turned.into_iter().fold(whole_numbers([72, 40], 5), |sum, x| sum + x));
        case.check();
    }
}

#[test]
fn scatters_that_collide_take_effect_in_order() {
    let case = Case::default();
    let positions =
        Tensor::from_vec((0..27).map(|at| at * at % 5 - 2).collect::<Vec<i64>>(), [9, 3]).unwrap();
    let (x, positions, updates) = (case.input(&[4, 3]), case.given(positions), case.input(&[9, 3]));
    case.output(x.scatter(0, positions, updates));
    case.output(x.scatter_add(0, positions, updates * 2.0));
    case.check();
}

#[test]
fn a_parallel_scatter_gives_the_bits_of_one_in_order() {
    // Sums of these round differently in any other order.
    let values = |count: usize| {
        (0..count).map(|at| (at as f32).sin() * 3.0_f32.powi(at as i32 % 19)).collect::<Vec<_>>()
    };
    let graph = Graph::new();
    let (updates, width) = (graph.dim("updates"), graph.dim("width"));
    let x = graph.input("x", DType::F32, (graph.dim("slots"), width));
    let at = graph.input("at", DType::I64, (updates, width));
    let new = graph.input("new", DType::F32, (updates, width));
    let rows = at.slice(1, ..1).expand((updates, width));
    graph.output("elements added", x.scatter_add(0, at, new));
    graph.output("elements replaced", x.scatter(0, at, new));
    graph.output("rows added", x.scatter_add(0, rows, new));
    graph.output("rows replaced", x.scatter(0, rows, new));
    let program = graph.compile(&gpu(), Options::new()).unwrap();

    for (slots, updates, width) in [(5, 16, 3), (1, 17, 1), (7, 1000, 1), (900, 2000, 2), (40, 300, 70)] {
        let at: Vec<usize> = (0..updates * width).map(|it| it * it / 3 % slots).collect();
        let (x, new) = (values(slots * width), values(updates * width));
        let signed = at.iter().map(|&slot| slot as i64 - (slot % 2 * slots) as i64).collect();
        let inputs = [
            ("x", Tensor::from_vec(x.clone(), [slots, width]).unwrap()),
            ("at", Tensor::from_vec(signed, [updates, width]).unwrap()),
            ("new", Tensor::from_vec(new.clone(), [updates, width]).unwrap()),
        ];
        for (name, got) in program.run(inputs).unwrap().iter() {
            let mut wanted = x.clone();
            for (update, &value) in new.iter().enumerate() {
                let slot = at[if name.starts_with("rows") { update - update % width } else { update }];
                let element = &mut wanted[slot * width + update % width];
                *element = if name.ends_with("added") { *element + value } else { value };
            }
            assert_eq!(got.to_vec::<f32>().unwrap(), wanted, "{name}: {updates} updates of width {width}");
        }
    }
}

#[test]
fn an_index_out_of_range_fails_only_its_own_run() {
    let graph = Graph::new();
    graph.output("y", graph.input("ids", DType::I64, [3]).embedding(data(&[10, 8])).exp());
    let pair = Pair::new(&graph);
    let ids = |ids: [i64; 3]| Tensor::from_vec(ids.to_vec(), [3]).unwrap();
    for bad in [10, -11, 1 << 32, i64::MIN] {
        let error = pair.program.run([("ids", ids([0, bad, 1]))]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::IndexOutOfRange);
        pair.check(&[ids([9, -10, 3])]);
    }
}
