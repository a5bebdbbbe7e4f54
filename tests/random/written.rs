//! Random graphs written as ONNX: read back here, and by ONNX Runtime in `tests/conformance/run`.

use std::path::{Path, PathBuf};

use fusegraph::{DType, Device, Graph, Inputs, Node, Options, Tensor, Tensors};

use crate::generator::Generator;
use crate::{mismatch, name, seeds};

/// NumPy has no such type.
fn portable(dtype: DType) -> DType {
    if dtype == DType::BF16 { DType::F32 } else { dtype }
}

/// Writes a seed's graph, with its states as constants, and returns its inputs, its answers, and their tolerances.
fn write(seed: u64, path: &Path) -> fusegraph::Result<[Tensors; 3]> {
    let (random, graph) = (Graph::new(), Graph::new());
    let mut generator = Generator::new(&random, seed);
    _ = generator.generate();
    generator.outputs.iter().enumerate().for_each(|(number, value)| random.output(&name(number), value.node));
    let ports = random.inputs();
    let input = |port: &fusegraph::Port| {
        graph.input(port.name(), portable(port.dtype()), port.shape()).cast(port.dtype())
    };
    let states = generator.states.iter().map(|state| (state.name.as_str(), graph.constant(&state.data[0])));
    let given: Vec<(&str, Node<'_>)> =
        ports.iter().map(|port| (port.name(), input(port))).chain(states).collect();
    for (number, output) in graph.call(&random, given).into_iter().enumerate() {
        graph.output(&name(number), output.cast(portable(output.dtype())));
    }
    graph.save_onnx(path)?;

    let inputs = generator
        .inputs
        .iter()
        .map(|(name, data)| Ok((name.as_str(), data[0].cast(portable(data[0].dtype()))?)));
    let inputs: Tensors = inputs.collect::<fusegraph::Result<_>>()?;
    let original: Inputs = generator.inputs.iter().map(|(name, data)| (name.as_str(), &data[0])).collect();
    let outputs = random.compile(&Device::reference(), Options::new())?.session()?.run(original)?;
    let answers = outputs.iter().map(|(name, output)| Ok((name, output.cast(portable(output.dtype()))?)));
    let tolerances = outputs
        .iter()
        .zip(&generator.outputs)
        .map(|((name, _), value)| (name, Tensor::scalar(2.0 * value.bounds.error)));
    Ok([inputs, answers.collect::<fusegraph::Result<_>>()?, tolerances.collect()])
}

#[test]
fn written_models_are_read_back_with_the_same_results() {
    let folder = tempfile::tempdir().unwrap();
    let check = |seed: u64| -> fusegraph::Result<Option<String>> {
        let path = folder.path().join("model.onnx");
        let [inputs, answers, tolerances] = write(seed, &path)?;
        let program = Graph::from_onnx(&path)?.compile(&Device::reference(), Options::new())?;
        for (name, got) in program.run(inputs.iter().collect::<Inputs>())?.iter() {
            if let Some(why) = mismatch(got, answers.get(name)?, tolerances.get(name)?.item()?)? {
                return Ok(Some(format!("{name}: {why}")));
            }
        }
        Ok(None)
    };
    let failure =
        |seed| Some(format!("seed {seed}: {}", check(seed).unwrap_or_else(|why| Some(why.to_string()))?));
    let failures = Vec::from_iter(seeds(0..300).filter_map(failure));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "tests/conformance/run names a folder in WRITTEN_CASES, and gives the cases to ONNX Runtime"]
fn write_cases_for_onnx_runtime() {
    for seed in seeds(0..2000) {
        let folder = PathBuf::from(std::env::var_os("WRITTEN_CASES").unwrap()).join(seed.to_string());
        std::fs::create_dir_all(&folder).unwrap();
        let files =
            write(seed, &folder.join("model.onnx")).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
        files
            .iter()
            .zip(["input.npz", "expected.npz", "tolerances.npz"])
            .for_each(|(file, name)| file.save(folder.join(name)).unwrap());
    }
}
