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
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def operators(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from operators(attribute.g)


def disagreement(folder: Path) -> str | None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        outputs = session.run(None, dict(np.load(folder / "input.npz")))
    except Exception as error:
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
    why = disagreement(folder)
    if why is None:
        return "agrees"
    if missing := re.search(r"Could not find an implementation for (\w+)", why):
        return f"listed: it lacks {missing[1]} for some type"
    return f"wrong: {folder.name}: {why[:300]}"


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
