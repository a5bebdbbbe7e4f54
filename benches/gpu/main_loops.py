"""Counts what the main loops of matmul, conv and attention do, in fusegraph's kernels and in Triton's.

A problem is run at two depths. The prologue and the epilogue cancel in the difference of the counters.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from probes import ROOT, Command, Engine, Finding, Unit, counters

# Both are deep enough for the widest tile, so both run the same loop.
DEPTHS = (1024, 1536)
# These sizes are enough to be given the largest tiles.
SIDE = 2048
HEADS, QUERIES, FEATURES = 32, 1024, 64
TILE_SIDES = (32, 64, 128, 256)

Shapes = dict[str, tuple[int, ...]]


@dataclass
class Problem:
    """The body of an ONNX graph that gives `y`, in f16."""

    text: str
    inputs: Shapes
    weights: Shapes

    def save(self, folder: Path) -> tuple[Path, Path]:
        def draw(shape: tuple[int, ...]) -> np.ndarray:
            return np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float16)

        ports = ", ".join(f"float16{list(shape)} {name}" for name, shape in self.inputs.items())
        header = '<ir_version: 8, opset_import: ["" : 17]>'
        model = onnx.parser.parse_model(f"{header} main ({ports}) => (float16[] y) {{ {self.text} }}")
        for name, shape in self.weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(draw(shape), name))
        onnx.save(model, folder / "model.onnx")
        np.savez(folder / "input.npz", allow_pickle=False, **{name: draw(shape) for name, shape in self.inputs.items()})
        return folder / "model.onnx", folder / "input.npz"


def matmul(depth: int) -> Problem:
    return Problem("y = MatMul(x, w)", {"x": (SIDE, depth)}, {"w": (depth, SIDE)})


def conv(depth: int) -> Problem:
    text = """planes = Transpose<perm = [0, 3, 1, 2]>(x)
              filtered = Conv<pads = [1, 1, 1, 1]>(planes, w)
              y = Transpose<perm = [0, 2, 3, 1]>(filtered)"""
    return Problem(text, {"x": (24, 28, 28, depth // 8)}, {"w": (128, depth // 8, 3, 3)})


def attention(keys: int) -> Problem:
    text = """turned = Transpose<perm = [0, 1, 3, 2]>(key)
              products = MatMul(query, turned)
              scores = Mul(products, scale)
              weights = Softmax<axis = -1>(scores)
              y = MatMul(weights, value)"""
    memory = (1, HEADS, keys, FEATURES)
    return Problem(text, {"query": (1, HEADS, QUERIES, FEATURES), "key": memory, "value": memory}, {"scale": ()})


@dataclass
class Loop:
    """What the extra depth costs, and the PTX that ran."""

    counts: Counter[str]
    ptx: str

    @staticmethod
    def between(shallow: dict[str, Counter[str]], deep: dict[str, Counter[str]], ptx: str = "") -> Loop:
        return Loop(sum(deep.values(), Counter()) - sum(shallow.values(), Counter()), ptx)

    def instructions_per_product(self) -> float:
        return self.counts["instructions"] / self.counts["tensor_instructions"]

    def generation(self) -> int:
        """The architecture for which Triton uses the same tensor-core instruction."""
        return 90 if self.product_widths() else 80

    def product_widths(self) -> set[int]:
        return set(map(int, re.findall(r"wgmma\.mma_async\S*\.m64n(\d+)k", self.ptx)))


def our_loop(engine: Engine, arch: str, problem: Callable[[int], Problem]) -> Loop:
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), []
        # The first run's checks of the GPU are compiled and counted at both depths, and cancel too.
        for depth in DEPTHS:
            runs.append(engine.count(*problem(depth).save(folder), arch, ["--precision", "f16"], folder / str(depth)))
        engine.explain(folder / "model.onnx", arch, ["--precision", "f16"], folder / "alone")
        return Loop.between(runs[0], runs[1], "".join(unit.ptx for unit in Unit.read_all(folder / "alone")))


def triton_cases() -> Any:
    sys.path.insert(0, str(ROOT / "tests/gpusim"))
    import make_ptx_cases

    return make_ptx_cases


def triton_loop(case_at: Callable[[int], Any]) -> Loop:
    """Runs a kernel of make_ptx_cases.py, which also checks its result."""
    command: Command = ["cargo", "test", "--quiet", "--package=gpusim-harness", "--test=triton", "--", "--ignored"]
    runs = []
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            triton_cases().write(case_at(depth), Path(folder) / "case")
            runs.append(counters(command, PTX_CASES=folder, GPUSIM_ARCH="sm_90"))
    return Loop.between(runs[0], runs[1])


def triton_matmul(ours: Loop) -> tuple[str, Loop]:
    """Triton's matmul with our tile, whose sides follow from the bytes that the loop loads."""
    bytes_per_side = 2 * (DEPTHS[1] - DEPTHS[0]) * SIDE**2
    widths = ours.product_widths()
    rows, columns = min(
        ((rows, columns) for rows in TILE_SIDES for columns in widths or TILE_SIDES),
        key=lambda tile: abs(sum(bytes_per_side / side for side in tile) - ours.counts["global_load_bytes"]),
    )
    step, cases = 64 if widths else 32, triton_cases()

    def case_at(depth: int) -> Any:
        a, b = (
            np.random.default_rng(side).integers(-4, 5, (side, depth)).astype(np.float16) for side in (rows, columns)
        )
        result = cases.output(cases.f64(a) @ cases.f64(b).T, "fp16")
        arguments = [cases.Buf(a), cases.Buf(b), result, rows, columns, depth, depth, 1, 1, depth]
        warps = 8 if rows * columns >= 128 * 128 else 4
        return cases.Case(
            "matmul", cases.matmul, (1,), [*arguments, rows, columns, step, False], ours.generation(), warps
        )

    return f"{rows}x{columns}x{step}", triton_loop(case_at)


def triton_attention(ours: Loop) -> tuple[str, Loop]:
    """Triton's attention with our tile. A block loads each key and value once."""
    bytes_per_block = 2 * 2 * (DEPTHS[1] - DEPTHS[0]) * FEATURES
    rows = min(
        TILE_SIDES, key=lambda side: abs(HEADS * QUERIES / side * bytes_per_block - ours.counts["global_load_bytes"])
    )
    step, cases = max(ours.product_widths(), default=64), triton_cases()

    def case_at(keys: int) -> Any:
        operands = np.random.default_rng(0).normal(size=(3, keys, FEATURES)).astype(np.float16)
        query, key, value = cases.f64(operands)
        wanted = np.full((keys, FEATURES), float(cases.SENTINEL))
        wanted[:rows] = cases.np_softmax(query[:rows] @ key.T / 8) @ value
        arguments = [*map(cases.Buf, operands), cases.output(wanted, "fp16", 2e-3, 1e-3), keys, 1 / 8]
        return cases.Case(
            "attention", cases.attention, (1,), [*arguments, FEATURES, rows, step, False], ours.generation(), rows // 16
        )

    return f"{rows}x{step}", triton_loop(case_at)


def findings(engine: Engine, arch: str) -> Iterator[Finding]:
    for problem, peer in [(matmul, triton_matmul), (conv, None), (attention, triton_attention)]:
        name, ours = f"{problem.__name__} on {arch}", our_loop(engine, arch, problem)
        if not ours.counts["tensor_instructions"]:
            yield False, f"{name}: no tensor-core instructions"
            continue
        conflicts = ours.counts["bank_conflicts"]
        yield conflicts == 0, f"{name}: {conflicts} bank conflicts in {ours.counts['shared_requests']} requests"
        if peer:
            tile, theirs = peer(ours)
            own, other = ours.instructions_per_product(), theirs.instructions_per_product()
            yield own <= other, f"{name}, tile {tile}: {own:.2f} instructions per tensor-core one; Triton {other:.2f}"
