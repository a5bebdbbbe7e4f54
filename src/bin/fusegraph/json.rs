//! An explanation or a profile as JSON.

use fusegraph::{Explanation, KernelInfo, MemoryUse, Totals};
use serde_json::{Map, Value, json};

pub fn explanation(explanation: &Explanation) -> Value {
    let totals =
        |Totals { kernels, bytes, flops, .. }| json!({ "kernels": kernels, "bytes": bytes, "flops": flops });
    let MemoryUse { weights, inputs_and_outputs, workspace, peak, .. } = explanation.memory;
    let sizes: Map<_, _> = explanation.sizes.iter().map(|(name, size)| (name.clone(), json!(size))).collect();
    json!({
        "target": explanation.target,
        "sizes": sizes,
        "kernels": explanation.kernels.iter().map(kernel).collect::<Value>(),
        "before_fusion": totals(explanation.before_fusion),
        "after_fusion": totals(explanation.after_fusion),
        "memory": {
            "weights": weights, "inputs_and_outputs": inputs_and_outputs, "workspace": workspace, "peak": peak,
        },
    })
}

fn kernel(kernel: &KernelInfo) -> Value {
    let KernelInfo { name, kind, ops, places, results, extents, stream, loop_depth, cut, .. } = kernel;
    let mut entry = json!({
        "name": name, "kind": kind, "ops": ops, "places": places, "results": results, "extents": extents,
        "stream": stream, "loop_depth": loop_depth, "cut": cut,
        "launches": kernel.launches, "bytes": kernel.bytes, "flops": kernel.flops,
    });
    if let (Some(registers), Some(spill_bytes)) = (kernel.registers, kernel.spill_bytes) {
        (entry["registers"], entry["spill_bytes"]) = (registers.into(), spill_bytes.into());
    }
    if let Some(seconds) = kernel.time.map(|time| time.as_secs_f64()) {
        entry["time_ms"] = (seconds * 1e3).into();
        // A kernel that took no time has no rate: what is not finite becomes `null`.
        entry["gb_per_s"] = (kernel.bytes as f64 / seconds / 1e9).into();
        entry["gflop_per_s"] = (kernel.flops as f64 / seconds / 1e9).into();
    }
    entry
}
