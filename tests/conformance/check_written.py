#!/usr/bin/env python3
"""Run the models that the random-graph test has written with ONNX Runtime, and compare with the reference's answers.

    check_written.py CASES

Each folder has model.onnx, input.npz, expected.npz, and tolerances.npz with the rounding error that each output may have.
It exits 1 if a model is not valid ONNX, or if ONNX Runtime disagrees for a reason that is not listed here.
"""

from __future__ import annotations

import multiprocessing
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

EXTREMES = ("ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "MaxPool")
IN_DOUBLES = ("ReduceSum", "ReduceProd", "Pow")


def session_of(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def known_fault(model: onnx.ModelProto, folder: Path) -> str | None:
    """A fault of ONNX Runtime's that the data at one of the model's nodes brings out."""
    nodes = [node for node in model.graph.node if node.op_type in EXTREMES + IN_DOUBLES]
    names = list({name for node in nodes for name in [*node.input, node.output[0]]})
    model.graph.ClearField("output")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    values = dict(zip(names, session_of(model).run(names, dict(np.load(folder / "input.npz"))))) if names else {}
    for node in nodes:
        inputs, got = [values[name] for name in node.input], values[node.output[0]]
        if node.op_type in EXTREMES and not np.isfinite(inputs[0]).all():
            return "its maxima and minima pass over NaN, and its MaxPool over -inf"
        if node.op_type in IN_DOUBLES and got.dtype.kind == "i":
            x, other = inputs
            if node.op_type == "Pow":
                exact = x ** np.maximum(other, 0)
            else:
                exact = (np.sum if node.op_type == "ReduceSum" else np.prod)(x, tuple(other), x.dtype, keepdims=True)
            if (got != exact).any():
                return "it takes integer sums, products and powers in f64"
    return None


def disagreement(model: onnx.ModelProto, folder: Path) -> str | None:
    try:
        session = session_of(model)
        outputs = session.run(None, dict(np.load(folder / "input.npz")))
    except Exception as error:  # noqa: BLE001, as its errors have no base class of their own
        return str(error)
    expected, tolerances = np.load(folder / "expected.npz"), np.load(folder / "tolerances.npz")
    for port, got in zip(session.get_outputs(), outputs):
        want = expected[port.name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{port.name} is {got.dtype}{got.shape}"
        is_close = got == want
        if want.dtype.kind == "f":
            is_close = np.isclose(got.astype(float), want.astype(float), 0, tolerances[port.name], equal_nan=True)
        if not is_close.all():
            return f"{port.name} has {got[~is_close][0]} for {want[~is_close][0]}"
    return None


def judge(folder: Path) -> str:
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    why = disagreement(model, folder)
    if why is None:
        return "agrees"
    if missing := re.search(r"Could not find an implementation for (\w+)", why):
        return f"listed: it lacks {missing[1]} for some type"
    has_empty_output = any(output.size == 0 for output in np.load(folder / "expected.npz").values())
    if has_empty_output and re.search(r"while running (Conv|\w+Pool) node", why):
        return "listed: its convs and pools refuse empty tensors"
    fault = None if "ONNXRuntimeError" in why else known_fault(model, folder)
    return f"listed: {fault}" if fault else f"wrong: {folder.name}: {why[:300]}"


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with multiprocessing.Pool() as pool:
        verdicts = Counter(pool.map(judge, sorted(Path(sys.argv[1]).iterdir())))
    for verdict, count in sorted(verdicts.items()):
        print(f"{count:5} {verdict}")
    sys.exit(not verdicts["agrees"] or any(verdict.startswith("wrong") for verdict in verdicts))


if __name__ == "__main__":
    main()
