//! GGUF files. `tests/conformance/run` compares every type's values with the `gguf` package's.

use fusegraph::{DType, Device, ErrorKind, Gguf, Graph, Inputs, Metadata, Options, Tensors, half::f16};

use crate::seeded::noise;
use crate::{check, programs};

const Q4_0: u32 = 2;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A file with the key `sizes`, a list of two `u16`, and the tensor `w`.
fn file(kind: u32, [rows, columns]: [u64; 2], data: &[u8]) -> Vec<u8> {
    let (word, long) = (|value: u32| value.to_le_bytes().to_vec(), |value: u64| value.to_le_bytes().to_vec());
    let key = [text("sizes"), word(9), word(2), long(2), vec![7, 0, 0, 1]].concat();
    let entry = [text("w"), word(2), long(columns), long(rows), word(kind), long(0)].concat();
    let mut bytes = [b"GGUF".to_vec(), word(3), long(1), long(1), key, entry].concat();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    [&bytes, data].concat()
}

fn open(bytes: &[u8]) -> fusegraph::Result<Gguf> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Gguf::open(&file)
}

fn q4_0_block() -> Vec<u8> {
    f16::from_f32(0.5).to_le_bytes().into_iter().chain((0..16).map(|code| code | (15 - code) << 4)).collect()
}

#[test]
fn a_block_has_its_low_nibbles_first() {
    let (gguf, graph) = (open(&file(Q4_0, [1, 32], &q4_0_block())).unwrap(), Graph::new());
    assert_eq!(
        gguf.metadata("sizes"),
        Some(&Metadata::List(vec![Metadata::Integer(7), Metadata::Integer(256)]))
    );
    assert_eq!(Vec::from_iter(gguf.types()), [("w", "Q4_0")]);
    graph.output("w", gguf.tensor(&graph, "w"));
    let wanted = Vec::from_iter((0..16).chain((0..16).rev()).map(|code| (code - 8) as f32 / 2.0));
    for program in programs(&graph, Options::new()) {
        assert_eq!(program.run(()).unwrap().get("w").unwrap().to_vec::<f32>().unwrap(), wanted);
    }
}

#[test]
fn a_file_that_is_cut_short_or_damaged_gives_an_error() {
    let whole = file(Q4_0, [1, 32], &q4_0_block());
    for length in 0..whole.len() {
        assert_eq!(open(&whole[..length]).unwrap_err().kind(), ErrorKind::Format, "{length} bytes");
    }
    let with = |at: usize, byte: u8| open(&[&whole[..at], &[byte], &whole[at + 1..]].concat());
    for (at, kind, cause) in [
        (4, ErrorKind::Unsupported, "GGUF version 255"),
        (15, ErrorKind::Limit, "tensors, and the most is"),
        (23, ErrorKind::Limit, "the metadata has more than"),
        (31, ErrorKind::Limit, "a text has"),
        (37, ErrorKind::Format, "the key \"sizes\": a value has the unknown type 255"),
        (70, ErrorKind::Format, "are not whole blocks of Q4_0"),
        (85, ErrorKind::Format, "cannot have the shape"),
    ] {
        let error = with(at, 255).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "byte {at}: {error}");
    }
}

#[test]
fn a_type_that_is_not_read_is_refused_by_name_where_it_is_used() {
    let gguf = open(&file(11, [1, 256], &[0; 110])).unwrap();
    for (name, kind, cause) in [("w", ErrorKind::Unsupported, "Q3_K"), ("v", ErrorKind::Input, "\"v\"")] {
        let graph = Graph::new();
        _ = gguf.tensor(&graph, name);
        let error = graph.check().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
    }
}

#[test]
#[ignore = "tests/conformance/run writes its files, and names their folder in GGUF_CASES"]
fn every_type_has_the_values_of_the_gguf_package() {
    let folder = std::path::PathBuf::from(std::env::var_os("GGUF_CASES").unwrap());
    let gguf = Gguf::open(folder.join("types.gguf")).unwrap();
    let expected = Tensors::load(folder.join("expected.npz")).unwrap();
    assert_eq!((gguf.types().len(), expected.iter().count()), (10, 10));
    for (name, wanted) in expected.iter() {
        let graph = Graph::new();
        graph.output("w", gguf.tensor(&graph, name));
        let bits = |values: Vec<f32>| Vec::from_iter(values.into_iter().map(f32::to_bits));
        for device in [Device::cpu(), Device::reference()] {
            let got = graph.compile(&device, Options::new()).unwrap().run(()).unwrap();
            assert!(
                bits(got.get("w").unwrap().to_vec().unwrap()) == bits(wanted.to_vec().unwrap()),
                "{name} on {device}"
            );
        }

        let (graph, depth) = (Graph::new(), wanted.shape()[1]);
        let x = graph.input("x", DType::F32, (graph.dim("rows"), depth));
        graph.output("y", x.matmul(gguf.tensor(&graph, name).transpose(0, 1)));
        check(
            &graph,
            Options::new(),
            &[1, 9].map(|rows| Inputs::new().with("x", noise([rows, depth], 1))),
            2e-6,
        );
    }
}
