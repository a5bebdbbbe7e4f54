//! An export's manifest: its tensors, sizes and kernels as JSON, under the user's own names.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Contents, Exposed};
use crate::Precision;
use crate::backend::cuda::plan::Function;

pub(super) const NAME: &str = "manifest.json";
pub(super) const FORMAT: &str = "fusegraph export";
/// Keys may be added under one version, but none may go or change its meaning.
const VERSION: u32 = 1;

pub(super) fn of(contents: &Contents<'_>, target: &str, precision: Precision) -> Value {
    let Contents { prefix, signature, lowered, kernels, .. } = contents;
    let sizes = signature.env.0.iter().map(|(name, range)| {
        json!({ "name": **name, "min": range.start(), "max": Some(range.end()).filter(|&&max| max < i64::MAX) })
    });
    let mut inputs: Vec<Value> = contents.inputs.iter().map(tensor).collect();
    let mut offset = 0;
    for state in &signature.states {
        inputs[state.input]["initial_offset"] = offset.into();
        offset += state.initial.byte_len();
    }
    let outputs = contents.outputs.iter().map(|output| {
        let mut entry = tensor(output);
        if let Some(input) = output.state {
            (entry["new_value_of"], entry["in_place"]) = (input.into(), output.is_in_place.into());
        }
        entry
    });
    let kernels = kernels.iter().map(|kernel| {
        let calls = lowered.plan.variants[kernel.launch].iter().flat_map(|variant| &variant.calls);
        let functions =
            calls.map(|call| call.function).collect::<BTreeSet<_>>().into_iter().map(|function| {
                let Function { name, threads, shared_bytes, .. } = &lowered.plan.functions[function];
                json!({ "name": name, "threads": threads, "shared_bytes": shared_bytes })
            });
        json!({
            "name": kernel.name, "ops": kernel.ops, "results": kernel.results,
            "functions": functions.collect::<Value>(),
        })
    });
    json!({
        "format": FORMAT, "version": VERSION,
        "prefix": prefix, "target": target, "precision": precision.to_string(),
        "sizes": sizes.collect::<Value>(), "inputs": inputs, "outputs": outputs.collect::<Value>(),
        "weight_bytes": contents.weight_bytes, "kernels": kernels.collect::<Value>(),
    })
}

fn tensor(Exposed { port, .. }: &Exposed<'_>) -> Value {
    let shape =
        port.shape.iter().map(|size| size.known().map_or_else(|| size.to_string().into(), Value::from));
    json!({ "name": port.name(), "type": port.dtype.to_string(), "shape": shape.collect::<Value>() })
}
