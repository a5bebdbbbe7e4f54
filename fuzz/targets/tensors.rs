//! Reads a tensor file of the format that the input's first byte picks. What is read must survive a round trip.

#![no_main]

use fusegraph::{Tensor, Tensors};
use fusegraph_fuzz::{attempt, file};
use libfuzzer_sys::fuzz_target;

/// Writes the file that the seeds' index of shards names.
fn write_shard() {
    Tensors::from_iter([("a", Tensor::scalar(1_u8))]).save(file("shard.safetensors", &[])).unwrap();
}

fuzz_target!(init: write_shard(), |bytes: &[u8]| {
    let Some((format, contents)) = bytes.split_first() else { return };
    let read = attempt(|| match format % 5 {
        0 => Ok(Tensors::from_iter([("only", Tensor::load(file("input.npy", contents))?)])),
        1 => Tensors::load(file("input.npz", contents)),
        2 => Tensors::load(file("input.json", contents)),
        3 => Tensors::load(file("input.safetensors", contents)),
        // A safetensors file that lacks its header's length, which is set to end at the first zero byte.
        _ => {
            let length = contents.iter().position(|&byte| byte == 0).unwrap_or(contents.len());
            Tensors::load(file("input.safetensors", &[&(length as u64).to_le_bytes(), contents].concat()))
        }
    });
    for (_, tensor) in read.iter().flat_map(Tensors::iter).filter(|(_, tensor)| tensor.elements() < 1 << 12).take(2) {
        let path = file("copy.npy", &[]);
        tensor.save(&path).unwrap();
        let copy = Tensor::load(&path).unwrap();
        let bits = |tensor: &Tensor| {
            let wide = tensor.cast(fusegraph::DType::F64).unwrap().to_vec::<f64>().unwrap();
            (tensor.dtype(), tensor.shape().to_vec(), wide.into_iter().map(f64::to_bits).collect::<Vec<_>>())
        };
        assert_eq!(bits(&copy), bits(tensor));
    }
});
