//! Tensor files: what is written comes back, other writers' variants are read, and damage is an error.

mod numpy;
mod writes;

use std::fs;
use std::io::{Cursor, Write};
use std::path::PathBuf;

use fusegraph::{DType, ErrorKind, Result, Tensor, Tensors};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

const TYPES: [DType; 13] = {
    use DType::*;
    [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64]
};

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn with(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }
}

fn counting(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i64).collect(), shape)
        .unwrap()
        .cast(dtype)
        .unwrap()
}

type Contents = (DType, Vec<usize>, Vec<f64>);

fn contents(tensor: &Tensor) -> Contents {
    (tensor.dtype(), tensor.shape().into(), tensor.cast(DType::F64).unwrap().to_vec().unwrap())
}

fn all_contents(tensors: &Tensors) -> Vec<(&str, Contents)> {
    tensors.iter().map(|(name, tensor)| (name, contents(tensor))).collect()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn npz(options: SimpleFileOptions, entry: &[u8]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file("x.npy", options).unwrap();
    archive.write_all(entry).unwrap();
    archive.finish().unwrap().into_inner()
}

fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn every_type_and_shape_comes_back() -> Result<()> {
    let folder = Folder::new();
    let shapes: [&[usize]; 5] = [&[], &[0], &[3], &[2, 0, 5], &[2, 3, 5]];
    let cases = TYPES
        .iter()
        .flat_map(|&dtype| shapes.map(|shape| (format!("{dtype}{shape:?}"), counting(dtype, shape))));
    let tensors: Tensors = cases.collect();
    for path in ["all.npz", "all.safetensors"].map(|name| folder.path(name)) {
        tensors.save(&path)?;
        assert_eq!(all_contents(&Tensors::load(&path)?), all_contents(&tensors));
    }
    for (_, tensor) in tensors.iter() {
        tensor.save(folder.path("one.npy"))?;
        assert_eq!(contents(&Tensor::load(folder.path("one.npy"))?), contents(tensor));
    }
    Ok(())
}

#[test]
fn names_are_only_text() -> Result<()> {
    let folder = Folder::new();
    let names = ["", "/a/b:0", "../up", "a\\b", "dir/", "x.npy", "x", "名前 é", "\"quoted\"\n"];
    let tensors: Tensors =
        (0..).zip(names).map(|(number, name)| (name, Tensor::scalar::<i32>(number))).collect();
    for path in ["names.npz", "names.safetensors"].map(|name| folder.path(name)) {
        tensors.save(&path)?;
        assert_eq!(all_contents(&Tensors::load(&path)?), all_contents(&tensors));
    }
    assert_fails(tensors.get("y"), ErrorKind::Input, "no tensor is named \"y\"");
    Ok(())
}

#[test]
fn npy_is_written_as_its_specification_says() -> Result<()> {
    let folder = Folder::new();
    Tensor::from_vec(vec![1_i16, -2], [2])?.save(folder.path("x.npy"))?;
    let header = format!("{:117}\n", "{'descr': '<i2', 'fortran_order': False, 'shape': (2,)}");
    let wanted = [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &[1, 0, 0xfe, 0xff]].concat();
    assert_eq!(fs::read(folder.path("x.npy")).unwrap(), wanted);
    Ok(())
}

#[test]
fn npy_in_fortran_order_and_big_endian_is_read_from_every_kind_of_archive() -> Result<()> {
    let folder = Folder::new();
    let data = [0_i32, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11].map(i32::to_be_bytes).concat();
    let (file, wanted) =
        (npy("'>i4'", "True", "(2, 3, 2)", &data), contents(&counting(DType::I32, &[2, 3, 2])));
    assert_eq!(contents(&Tensor::load(folder.with("x.npy", &file))?), wanted);
    for method in [CompressionMethod::Stored, CompressionMethod::Deflated] {
        for is_zip64 in [false, true] {
            let archive =
                npz(SimpleFileOptions::default().compression_method(method).large_file(is_zip64), &file);
            assert_eq!(contents(Tensors::load(folder.with("x.npz", archive))?.get("x")?), wanted);
        }
    }
    Ok(())
}

#[test]
fn any_byte_but_zero_is_true() -> Result<()> {
    let folder = Folder::new();
    let tensor = Tensor::load(folder.with("x.npy", npy("'|b1'", "False", "(3,)", &[0, 1, 255])))?;
    assert_eq!(tensor.to_vec::<bool>()?, [false, true, true]);
    Ok(())
}

#[test]
fn unaligned_safetensors_are_read() -> Result<()> {
    let header = r#"{"b":{"dtype":"F64","shape":[],"data_offsets":[1,9]},"__metadata__":{"format":"pt"},
        "a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    let folder = Folder::new();
    let file = safetensors(header, &[&[7][..], &2.5_f64.to_le_bytes()].concat());
    let tensors = Tensors::load(folder.with("x.safetensors", file))?;
    assert_eq!((tensors.get("a")?.item::<u8>()?, tensors.get("b")?.item::<f64>()?), (7, 2.5));
    Ok(())
}

#[test]
fn shards_are_read_through_their_index() -> Result<()> {
    let folder = Folder::new();
    for (name, value) in [("a", 1), ("b", 2)] {
        Tensors::from_iter([(name, Tensor::scalar::<i32>(value))])
            .save(folder.path(&format!("{name}.safetensors")))?;
    }
    let load = |file_of_b: &str| {
        let index =
            format!(r#"{{"metadata": {{}}, "weight_map": {{"a": "a.safetensors", "b": "{file_of_b}"}}}}"#);
        Tensors::load(folder.with("model.safetensors.index.json", index))
    };
    let tensors = load("b.safetensors")?;
    assert_eq!((tensors.get("a")?.item::<i32>()?, tensors.get("b")?.item::<i32>()?), (1, 2));
    assert_eq!(all_contents(&load("./b.safetensors")?), all_contents(&tensors));
    let files =
        ["a.safetensors", "b.safetensors", "model.safetensors.index.json"].map(|name| folder.path(name));
    assert_eq!(Tensors::files(&files[2])?, files);
    folder.with("pointer", "version https://git-lfs.github.com/spec/v1\n");
    assert_fails(
        load("pointer"),
        ErrorKind::Format,
        "pointer: not a safetensors file: it is a Git LFS pointer",
    );
    assert_fails(load("a.safetensors"), ErrorKind::Format, "does not hold \"b\"");
    assert_fails(load("c.safetensors"), ErrorKind::Io, "c.safetensors");
    assert_fails(load("../b.safetensors"), ErrorKind::Format, "outside");
    assert_fails(load("/b.safetensors"), ErrorKind::Format, "outside");
    assert_fails(Tensors::load(folder.with("config.json", "[]")), ErrorKind::Format, "weight_map");
    Ok(())
}

#[test]
fn headers_that_do_not_fit_their_data_are_refused() {
    let folder = Folder::new();
    for (descr, shape, complaint) in [
        ("'<f4'", "(1000000000000,)", "do not match"),
        ("'<f4'", "(4294967296, 4294967296, 2)", "do not match"),
        ("'<f4'", "(1,)", "do not match"),
        ("'<f4'", "(-2,)", "header"),
        ("'<c8'", "(1,)", "\"<c8\""),
        ("[('a', '<f4')]", "(2,)", "header"),
    ] {
        let file = npy(descr, "False", shape, &[0; 8]);
        assert_fails(Tensor::load(folder.with("x.npy", &file)), ErrorKind::Format, complaint);
        let archive = folder.with("x.npz", npz(SimpleFileOptions::default(), &file));
        assert_fails(Tensors::load(archive), ErrorKind::Format, complaint);
    }
    let header = r#"{"a":{"dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000]}}"#;
    let huge = folder.with("x.safetensors", safetensors(header, &[0]));
    assert_fails(Tensors::load(huge), ErrorKind::Format, "1000000000000 bytes");
}

#[test]
fn a_tensor_in_a_file_has_64_axes_at_most() -> Result<()> {
    let folder = Folder::new();
    let tensors = |rank: usize| Tensors::from_iter([("x", counting(DType::U8, &vec![1; rank]))]);
    for path in ["x.npz", "x.safetensors"].map(|name| folder.path(name)) {
        tensors(64).save(&path)?;
        assert_eq!(Tensors::load(&path)?.get("x")?.shape(), [1; 64]);
        assert_fails(tensors(65).save(&path), ErrorKind::Unsupported, "65 axes");
    }
    let file = npy("'|u1'", "True", &format!("({})", "1,".repeat(65)), &[0]);
    assert_fails(Tensor::load(folder.with("x.npy", file)), ErrorKind::Unsupported, "65 axes");
    Ok(())
}

#[test]
fn entries_of_an_archive_cannot_share_their_data() {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    archive
        .start_file("x.npy", SimpleFileOptions::default().compression_method(CompressionMethod::Stored))
        .unwrap();
    archive.write_all(&npy("'|u1'", "False", "(1000,)", &[0; 1000])).unwrap();
    archive.shallow_copy_file("x.npy", "y.npy").unwrap();
    let (folder, archive) = (Folder::new(), archive.finish().unwrap().into_inner());
    assert_fails(Tensors::load(folder.with("x.npz", archive)), ErrorKind::Format, "the file cannot hold");
}

#[cfg(unix)]
#[test]
fn a_pipe_is_refused_without_waiting_for_its_writer() {
    let folder = Folder::new();
    assert!(std::process::Command::new("mkfifo").arg(folder.path("x.npy")).status().unwrap().success());
    assert_fails(Tensor::load(folder.path("x.npy")), ErrorKind::Io, "not a regular file");
}

#[test]
fn damage_anywhere_is_a_format_error_or_harmless() -> Result<()> {
    let (folder, tensor) = (Folder::new(), counting(DType::F32, &[2, 3]));
    let tensors = Tensors::from_iter([("x", tensor.clone())]);
    tensor.save(folder.path("x.npy"))?;
    tensors.save(folder.path("x.npz"))?;
    tensors.save(folder.path("x.safetensors"))?;
    let deflated = SimpleFileOptions::default().compression_method(CompressionMethod::Deflated);
    folder.with("deflated.npz", npz(deflated, &fs::read(folder.path("x.npy")).unwrap()));

    for name in ["x.npy", "x.npz", "deflated.npz", "x.safetensors"] {
        let whole = fs::read(folder.path(name)).unwrap();
        let load = |bytes: &[u8]| match folder.with(name, bytes) {
            path if name.ends_with("npy") => Ok(Tensors::from_iter([("x", Tensor::load(path)?)])),
            path => Tensors::load(path),
        };
        for at in 0..whole.len() {
            assert_fails(load(&whole[..at]), ErrorKind::Format, name);
            for flipped in [0x01, 0x80, 0xff] {
                let mut damaged = whole.clone();
                damaged[at] ^= flipped;
                match load(&damaged) {
                    Err(error) => assert_eq!(error.kind(), ErrorKind::Format, "byte {at}: {error}"),
                    // Only npz has checksums.
                    Ok(read) if name.ends_with("npz") => {
                        read.iter().for_each(|(_, read)| assert_eq!(contents(read), contents(&tensor)));
                    }
                    Ok(_) => {}
                }
            }
        }
    }
    Ok(())
}

#[test]
fn paths_that_are_not_tensor_files_are_named() {
    let folder = Folder::new();
    assert_fails(Tensors::load(folder.path("absent.npz")), ErrorKind::Io, "absent.npz");
    assert_fails(Tensors::load(folder.with("x.bin", "")), ErrorKind::Input, ".safetensors");
    assert_fails(Tensor::load(folder.path("")), ErrorKind::Io, "not a regular file");
    assert_fails(Tensor::scalar(1_u8).save(folder.path("")), ErrorKind::Io, "not a regular file");
    assert_fails(Tensors::default().save(folder.path("absent/x.npz")), ErrorKind::Io, "absent");
}
