//! An explanation as a web page. This gathers the data; `page.js` lays it out and draws it.

use std::io::Write;
use std::path::Path;

use fusegraph_codegen::cuda::{Candidates, Hardware};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::text::{bytes, flops, speed};
use super::{Explanation, KernelInfo};
use crate::error::{Error, Result, ensure};
use crate::files::{FileKind, replace};
use crate::program::source::PORTABLE_ARCHITECTURE;

impl Explanation {
    /// One web page that needs no other file. It draws the kernels with their ops and streams and the
    /// flow of data between them, and shows a kernel's figures and source when it is clicked. A CPU
    /// runs no generated code, so its page has the CUDA that a GPU would run.
    pub fn to_html(&self) -> String {
        // Equal kernels share their source.
        let (mut sources, mut numbers) = (Vec::new(), FxHashMap::default());
        let kernels = self.kernels.iter().map(|kernel| {
            let source = kernel.source.clone().or_else(|| self.print(kernel)).map(|source| {
                *numbers.entry(source).or_insert_with_key(|source: &String| {
                    sources.push(source.clone());
                    sources.len() - 1
                })
            });
            let KernelInfo { name, ops, places, results, stream, loop_depth, .. } = kernel;
            json!({
                "name": name, "ops": ops, "places": places, "results": results, "stream": stream,
                "loopDepth": loop_depth, "facts": facts(kernel), "source": source,
            })
        });
        let terminals =
            self.formulas.terminals.iter().map(|it| json!({ "name": *it.name, "results": [it.layout] }));
        let nodes: Vec<Value> = kernels.chain(terminals).collect();
        let data = json!({
            "target": self.target, "summary": self.summary(), "nodes": nodes, "edges": self.edges(),
            "sources": sources, "isCuda": self.formulas.cuda.is_some(),
        });
        // The user's names are all in here. With no `<`, none can end the element that holds them.
        let data = data.to_string().replace('<', "\\u003c");
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        format!(include_str!("page.html"), style = style, data = data, script = script)
    }

    /// Writes [the page](Self::to_html) to a file, atomically. A file that is there is replaced only if it
    /// is an HTML page or empty, so a slip of the path cannot destroy a model.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        replace(path, |file| {
            let is_free =
                !path.exists() || matches!(FileKind::of_file(path), Some(FileKind::Html | FileKind::Empty));
            ensure!(is_free, Io, "it is not an HTML page, so it is not replaced by one: choose another name");
            file.write_all(self.to_html().as_bytes()).map_err(Error::io)
        })
    }

    /// The CUDA C++ of the variant that suits the sizes. Printing it needs no NVRTC.
    fn print(&self, kernel: &KernelInfo) -> Option<String> {
        let ((code, params), sizes) = (kernel.code.as_ref()?, self.bound_sizes());
        let params: Vec<i64> = params.iter().map(|&param| sizes.eval(param).ok()).collect::<Option<_>>()?;
        let candidates =
            Candidates::new(code, self.formulas.cuda.unwrap_or(Hardware::flagship(PORTABLE_ARCHITECTURE)));
        Some(candidates.source(candidates.choose(&params), kernel.kind, &kernel.ops))
    }

    /// Which node reads what another wrote, apart from what a scan carries back to an earlier kernel.
    /// The nodes are the kernels and then the terminals.
    fn edges(&self) -> Vec<[usize; 2]> {
        let terminals = || self.formulas.terminals.iter().zip(self.kernels.len()..);
        let mut writers: FxHashMap<usize, Vec<usize>> =
            terminals().filter(|(it, _)| !it.is_output).map(|(it, node)| (it.buffer, vec![node])).collect();
        let kernels = self.kernels.iter().zip(0..);
        let accesses =
            kernels.flat_map(|(kernel, node)| kernel.buffers.iter().map(move |&access| (access, node)));
        let outputs = terminals().filter(|(it, _)| it.is_output).map(|(it, node)| ((it.buffer, false), node));
        let mut edges = Vec::new();
        for ((buffer, is_written), node) in accesses.chain(outputs) {
            let writers = writers.entry(buffer).or_default();
            if is_written {
                writers.push(node);
            } else {
                edges.extend(writers.iter().filter(|&&writer| writer != node).map(|&writer| [writer, node]));
            }
        }
        edges.sort_unstable();
        edges.dedup();
        edges
    }
}

/// What the page lists for a kernel, each with its label.
fn facts(kernel: &KernelInfo) -> Vec<(&'static str, String)> {
    let mut facts = vec![
        ("stores", kernel.results.join(", ")),
        ("loops", kernel.extents.clone()),
        ("work", format!("{} moved, {}", bytes(kernel.bytes), flops(kernel.flops))),
    ];
    facts.extend((kernel.loop_depth > 0).then(|| ("launches", kernel.launches.to_string())));
    facts.extend(kernel.time.map(|time| ("time", speed(time, kernel.bytes, kernel.flops).join(", "))));
    if let Some((registers, spilled)) = kernel.registers.zip(kernel.spill_bytes) {
        facts.push(("registers", format!("{registers}, with {spilled} bytes spilled")));
    }
    facts.push(("fusion stopped", kernel.cut.clone()));
    facts
}
