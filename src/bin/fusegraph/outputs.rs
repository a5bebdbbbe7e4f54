//! Where a command's results go: never over a file that it reads, and for tensors, a file or a summary.

use std::path::{Path, PathBuf};

use fusegraph::{Graph, Onnx, Tensor, Tensors};
use same_file::is_same_file;

use crate::arguments::{InputFile, Model, has_extension};
use crate::{Result, numbers};

/// How many of an output's elements its summary shows.
const SHOWN_ELEMENTS: usize = 8;

/// Refuses to go on if one of `written` is a file that the command reads, under any name or link.
pub fn check_unread(model: &Model, written: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
    // Only regular files are ever replaced, and comparing a pipe would wait for its writer.
    let written: Vec<_> = written.into_iter().filter(|path| path.as_ref().is_file()).collect();
    if written.is_empty() {
        return Ok(());
    }
    for read in files_read(model)?.iter().filter(|path| path.is_file()) {
        // A file that cannot be opened is not read either.
        if let Some(same) = written.iter().find(|path| is_same_file(path, read).unwrap_or(false)) {
            let (same, read) = (same.as_ref().display(), read.display());
            return Err(format!("writing {same} would destroy {read}, which this command reads").into());
        }
    }
    Ok(())
}

fn files_read(model: &Model) -> Result<Vec<PathBuf>> {
    let mut files = if model.is_saved() { vec![model.path.clone()] } else { Onnx::files(&model.path)? };
    for input in &model.inputs {
        match input {
            InputFile::Many(path) => files.extend(Tensors::files(path)?),
            InputFile::One(_, path) | InputFile::Unnamed(path) => files.push(path.clone()),
        }
    }
    Ok(files)
}

/// Refuses an npy file for a graph that has several outputs.
pub fn check_holds(path: &Path, graph: &Graph) -> Result<()> {
    let ports = graph.outputs();
    if has_extension(path, &["npy"]) && ports.len() != 1 {
        let names: Vec<_> = ports.iter().map(|port| port.name()).collect();
        let message = format!("{} can hold one output, but the model has {names:?}", path.display());
        return Err(format!("{message}: write FILE.npz or FILE.safetensors").into());
    }
    Ok(())
}

pub fn save(outputs: Vec<(String, Tensor)>, path: &Path) -> Result<()> {
    Ok(match &outputs[..] {
        [(_, tensor)] if has_extension(path, &["npy"]) => tensor.save(path),
        _ => Tensors::from_iter(outputs).save(path),
    }?)
}

/// A tensor's type, shape and first elements, and if those are not all, its range and mean.
pub fn summary(name: &str, tensor: &Tensor) -> Result<String> {
    let shown: Vec<_> = numbers::of(tensor)?.take(SHOWN_ELEMENTS).map(|it| it.to_string()).collect();
    let start = format!("{name:?}: {}{:?} = [{}", tensor.dtype(), tensor.shape(), shown.join(", "));
    if tensor.elements() <= SHOWN_ELEMENTS {
        return Ok(format!("{start}]"));
    }
    let (mut min, mut max, mut sum, mut count) = (f64::NAN, f64::NAN, 0.0, 0);
    for number in numbers::of(tensor)?.map(|it| it.float()).filter(|it| !it.is_nan()) {
        (min, max, sum, count) = (min.min(number), max.max(number), sum + number, count + 1);
    }
    let (mean, nans) = (sum / count as f64, tensor.elements() - count);
    let nans = if nans == 0 { String::new() } else { format!(", {nans} NaN") };
    Ok(format!("{start}, ...]\n  min {min:.4e}, max {max:.4e}, mean {mean:.4e}{nans}"))
}
