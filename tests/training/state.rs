//! Sessions: state between runs, in files and in place; submitted runs; the caller's buffers.

use fusegraph::ndarray::{Array2, array};
use fusegraph::{Attention, Buffers, DType, Device, ErrorKind, Graph, Inputs, Options, Program, Tensor};

use crate::support::{devices, input, noise};

/// Adds `table[at]` to the state `total`, and returns the total before.
fn accumulator(device: &Device) -> Program {
    let graph = Graph::new();
    let total = graph.state("total", array![0.0_f32, 0.0]);
    let at = graph.input("at", DType::I64, ());
    graph.assign(total, total + graph.constant(array![1.0_f32, 10.0]).take(0, at));
    graph.output("before", total);
    graph.compile(device, Options::new()).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

#[test]
fn state_is_kept_set_saved_and_reset() {
    for device in devices() {
        let (program, folder) = (accumulator(&device), tempfile::tempdir().unwrap());
        assert!(program.run([("at", 0)]).unwrap_err().to_string().contains("Session"));
        let (mut session, path) = (program.session().unwrap(), folder.path().join("state.safetensors"));
        session.run([("at", 1)]).unwrap();
        let snapshot = session.state("total").unwrap();
        session.save(&path).unwrap();
        assert_eq!(values(session.run([("at", 0)]).unwrap().get("before").unwrap()), [10.0, 10.0]);
        assert_eq!(session.run([("at", 2)]).unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        assert_eq!(values(&session.state("total").unwrap()), [11.0, 11.0]);
        assert_eq!((values(&snapshot), snapshot.device()), (vec![10.0, 10.0], device));

        assert_eq!(session.set_state("total", array![1.0_f32]).unwrap_err().kind(), ErrorKind::Input);
        session.reset();
        assert_eq!(values(&session.state("total").unwrap()), [0.0, 0.0]);
        session.load(&path).unwrap();
        let mut before = [0.0_f32; 2];
        session.run_into([("at", 0)], Buffers::new().with("before", &mut before)).unwrap();
        assert_eq!(before, [10.0, 10.0]);
        assert!(session.run_into([("at", 0)], Buffers::new().with("before", &mut before[..1])).is_err());
    }
}

#[test]
fn submitted_runs_take_effect_in_order() {
    for device in devices() {
        let mut session = accumulator(&device).session().unwrap();
        let runs = [0_i64, 1, 7, 0].map(|at| session.submit([("at", (&[at][..], []))]).unwrap());
        device.synchronize();
        assert!(runs.iter().all(|run| run.is_ready()));
        let totals = runs.map(|run| run.wait().ok().map(|outputs| values(outputs.get("before").unwrap())[0]));
        assert_eq!(totals, [Some(0.0), Some(1.0), None, Some(11.0)]);
    }
}

#[test]
fn decoding_with_a_cache_equals_recomputing_the_prefix() {
    const LENGTH: usize = 6;
    let [query, key, value] = [1, 2, 3].map(|seed| noise([8, 8], seed));
    let tokens = noise([LENGTH, 8], 4);
    let whole = Graph::new();
    let x = input(&whole, "x", (LENGTH, 8));
    whole.output(
        "y",
        x.matmul(&query).attention(x.matmul(&key), x.matmul(&value), Attention::new().causal(true)),
    );
    let wanted = whole.compile(&Device::reference(), Options::new()).unwrap().run([("x", &tokens)]).unwrap();

    let step = Graph::new();
    let (x, position) = (input(&step, "x", (1, 8)), step.input("position", DType::I64, ()));
    let [keys, values_so_far] = [("keys", &key), ("values", &value)].map(|(name, weight)| {
        let cache = step.state(name, Array2::<f32>::zeros((LENGTH, 8)));
        let updated = cache.scatter(0, position.reshape((1, 1)), x.matmul(weight));
        step.assign(cache, updated);
        updated
    });
    let seen = step.iota(LENGTH).less_equal(position);
    step.output("y", x.matmul(&query).attention(keys, values_so_far, Attention::new().mask(seen)));
    for device in devices() {
        let program = step.compile(&device, Options::new()).unwrap();
        assert!(program.explain().kernels.iter().all(|kernel| kernel.kind != "map"), "the caches are copied");
        let (mut session, mut compilations, rows) = (program.session().unwrap(), None, values(&tokens));
        let empty = session.state("keys").unwrap();
        for (position, wanted) in values(wanted.get("y").unwrap()).chunks(8).enumerate() {
            let inputs = Inputs::new()
                .with("x", (&rows[position * 8..][..8], [1, 8]))
                .with("position", position as i64);
            let got = values(session.run(inputs).unwrap().get("y").unwrap());
            assert!(
                got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-5),
                "{got:?} at {position} on {device}"
            );
            assert_eq!(*compilations.get_or_insert(program.compilations()), program.compilations());
        }
        assert_eq!(values(&empty), [0.0; LENGTH * 8]);
        let error = session.run(Inputs::new().with("x", noise([1, 8], 1)).with("position", 99)).unwrap_err();
        assert!(error.to_string().contains("may have changed"), "{error}");
        assert_eq!(session.state("keys").unwrap().shape(), [LENGTH, 8]);
    }
}

#[test]
fn a_failed_step_leaves_the_states_that_are_updated_in_place() {
    const SHAPE: [usize; 2] = [130, 128];
    let graph = Graph::new();
    let (weight, moment) = (graph.state("weight", noise(SHAPE, 1)), graph.state("moment", noise(SHAPE, 2)));
    let next = moment * 0.5 + input(&graph, "x", (130, 2)).matmul(noise([2, 128], 3));
    graph.assign(moment, next);
    graph.assign(weight, weight - next * moment);
    // This reads an old value, and can fail, after the update in the user's order.
    graph.output("row", weight.cumsum(0).take(0, graph.input("at", DType::I64, ())));
    let inputs = |at: i64| Inputs::new().with("x", noise([130, 2], 4)).with("at", at);
    let states =
        |session: &fusegraph::Session| ["weight", "moment"].map(|name| values(&session.state(name).unwrap()));

    let mut reference = graph.compile(&Device::reference(), Options::new()).unwrap().session().unwrap();
    let rows = [0, 1, 2].map(|at| values(reference.run(inputs(at)).unwrap().get("row").unwrap()));
    let is_close = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4);
    for device in devices() {
        let compiled = graph.compile(&device, Options::new()).unwrap();
        assert!(compiled.explain().kernels.iter().any(|kernel| kernel.cut.contains("in place")));
        for program in [Program::load_bytes(compiled.to_bytes().unwrap(), &device).unwrap(), compiled] {
            let mut session = program.session().unwrap();
            for (at, row) in (0..).zip(&rows) {
                let (before, snapshot) = (states(&session), session.state("weight").unwrap());
                let error = session.run(inputs(999)).unwrap_err();
                assert!(
                    error.kind() == ErrorKind::IndexOutOfRange && !error.to_string().contains("may have")
                );
                assert_eq!(states(&session), before, "on {device}");
                assert!(is_close(&values(session.run(inputs(at)).unwrap().get("row").unwrap()), row));
                assert_eq!(values(&snapshot), before[0]);
            }
            assert!(states(&session).iter().zip(states(&reference)).all(|(a, b)| is_close(a, &b)));
        }
    }
}
