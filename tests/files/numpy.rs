//! Unusual files that NumPy reads.

use std::io::{Cursor, Write};

use fusegraph::{DType, ErrorKind, Result, Tensor, Tensors};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::{Folder, all_contents, assert_fails, contents, npy, npz};

#[test]
fn a_type_may_be_spelled_by_its_letter_or_its_name() -> Result<()> {
    let folder = Folder::new();
    let cases: [(_, &[u8], _, _); 8] = [
        ("'<f'", &1.5_f32.to_le_bytes(), DType::F32, 1.5),
        ("'>d'", &1.5_f64.to_be_bytes(), DType::F64, 1.5),
        ("'float32'", &1.5_f32.to_le_bytes(), DType::F32, 1.5),
        ("u'<f4'", &1.5_f32.to_le_bytes(), DType::F32, 1.5),
        ("'?'", &[1], DType::Bool, 1.0),
        ("'b'", &[0xff], DType::I8, -1.0),
        ("'B'", &[0xff], DType::U8, 255.0),
        ("'uint16'", &[1, 1], DType::U16, 257.0),
    ];
    for (descr, data, dtype, value) in cases {
        let tensor = Tensor::load(folder.with("x.npy", npy(descr, "False", "(1,)", data)))?;
        assert_eq!(contents(&tensor), (dtype, vec![1], vec![value]), "{descr}");
    }
    Ok(())
}

#[test]
fn of_several_arrays_in_an_npy_file_the_first_is_read() -> Result<()> {
    let folder = Folder::new();
    let [first, second] = [[1, 2], [3, 4]].map(|data| npy("'|u1'", "False", "(2,)", &data));
    assert_eq!(Tensor::load(folder.with("x.npy", [&first[..], &second].concat()))?.to_vec::<u8>()?, [1, 2]);
    let longer = folder.with("x.npy", [&first[..], &[0; 100]].concat());
    assert_fails(Tensor::load(longer), ErrorKind::Format, "102 bytes of data do not match");
    Ok(())
}

#[test]
fn an_archive_s_folders_strings_and_objects_are_left_out() -> Result<()> {
    let (mut archive, options) = (ZipWriter::new(Cursor::new(Vec::new())), SimpleFileOptions::default());
    archive.add_directory("inputs", options).unwrap();
    for (name, descr) in [("labels.npy", "'<U1'"), ("notes.npy", "'|O'"), ("inputs/x.npy", "'<i4'")] {
        archive.start_file(name, options).unwrap();
        archive.write_all(&npy(descr, "False", "(1,)", &[7, 0, 0, 0])).unwrap();
    }
    let folder = Folder::new();
    let tensors = Tensors::load(folder.with("x.npz", archive.finish().unwrap().into_inner()))?;
    assert_eq!(all_contents(&tensors), [("inputs/x", (DType::I32, vec![1], vec![7.0]))]);
    Ok(())
}

#[test]
fn an_archive_in_bzip2_or_lzma_is_refused_with_what_to_do() {
    let folder = Folder::new();
    for method in [12, 14] {
        let mut archive = npz(SimpleFileOptions::default(), &npy("'|u1'", "False", "(1,)", &[7]));
        let directory = archive.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
        (archive[8], archive[directory + 10]) = (method, method);
        assert_fails(Tensors::load(folder.with("x.npz", archive)), ErrorKind::Format, "np.savez_compressed");
    }
}
