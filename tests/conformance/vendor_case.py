"""A one-node model of an operator of ONNX Runtime's, and the random values that such models are made of."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def coin() -> bool:
    return random.random() < 0.5


def maybe(array: np.ndarray) -> np.ndarray | None:
    return array if coin() else None


def some(**attributes: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if coin()}


def sizes(count: int, most: int = 4) -> list[int]:
    return [random.randint(1, most) for _ in range(count)]


def floats(*shape: int) -> np.ndarray:
    return np.random.standard_normal(shape).astype(np.float32)


def integers(low: int, high: int, *shape: int) -> np.ndarray:
    return np.random.randint(low, high, shape, np.int32)


@dataclass
class Case:
    op: str
    inputs: list[np.ndarray | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    # Which of the operator's outputs the model uses.
    outputs: list[bool] = field(default_factory=lambda: [True])
    # The answers, if ONNX Runtime cannot run this very model on a CPU.
    expected: list[np.ndarray] | None = None
    # The numbers of the inputs that are initializers.
    constants: tuple[int, ...] = ()
    # The names of sizes, by the number of an input and its axis.
    named: dict[tuple[int, int], str] = field(default_factory=dict)

    def feeds(self) -> dict[str, np.ndarray]:
        given = enumerate(self.inputs)
        return {f"x{n}": array.copy() for n, array in given if array is not None and n not in self.constants}

    def model(self) -> onnx.ModelProto:
        inputs = ["" if array is None else f"x{number}" for number, array in enumerate(self.inputs)]
        outputs = [f"y{number}" if is_used else "" for number, is_used in enumerate(self.outputs)]
        for names in inputs, outputs:
            while not names[-1]:
                names.pop()
        domain = "" if self.op in ("SimplifiedLayerNormalization", "LSTM") else "com.microsoft"
        node = helper.make_node(self.op, inputs, outputs, domain=domain, **self.attributes)
        ports, constants = [], []
        for number, (name, array) in enumerate(zip(inputs, self.inputs)):
            if array is not None and number in self.constants:
                constants.append(numpy_helper.from_array(array, name))
            elif array is not None:
                shape = [self.named.get((number, axis), size) for axis, size in enumerate(array.shape)]
                ports.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
        if "y3" in outputs:
            # The runtime cannot infer the type of attention's scores.
            results[-1] = helper.make_tensor_value_info("y3", onnx.TensorProto.FLOAT, None)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([node], self.op, ports, results, constants)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def answers(self) -> list[np.ndarray]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        return onnxruntime.InferenceSession(self.model().SerializeToString(), options).run(None, self.feeds())

    def write(self, folder: Path) -> None:
        model, answers = self.model(), self.expected or self.answers()
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx")
        np.savez(folder / "input.npz", allow_pickle=False, **self.feeds())
        expected = {port.name: array for port, array in zip(model.graph.output, answers)}
        np.savez(folder / "expected.npz", allow_pickle=False, **expected)
