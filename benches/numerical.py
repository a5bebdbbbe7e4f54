#!/usr/bin/env python3
"""Time numerical work in NumPy, PyTorch and fusegraph, on one thread.

Times are medians, in milliseconds, and the ratio is the faster peer's over fusegraph's.
Exits 1 if the results' mean magnitudes differ by more than 1%.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import torch

# Each case takes NumPy or PyTorch as `lib`, and that library's arrays.
Array = Any


def neighbours(grid: Array) -> Array:
    return grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]


def heat(lib: Any, grid: Array) -> Array:
    grid = grid + 0
    for _ in range(1000):
        grid[1:-1, 1:-1] += (neighbours(grid) - 4 * grid[1:-1, 1:-1]) * 0.2
    return grid


def n_body(lib: Any, x: Array) -> Array:
    apart = x[None] - x[:, None]
    return (apart * ((apart * apart).sum(2)[..., None] + 0.01) ** -1.5).sum(1)


def k_means(lib: Any, points: Array, centres: Array) -> Array:
    for _ in range(10):
        nearest, sums = ((centres * centres).sum(1) - 2 * (points @ centres.T)).argmin(1), centres * 0
        np.add.at(sums, nearest, points) if lib is np else sums.index_add_(0, nearest, points)
        centres = sums / lib.asarray(lib.bincount(nearest), dtype=sums.dtype)[:, None]
    return centres


def monte_carlo(lib: Any, seed: Array) -> Array:
    draws = np.random.default_rng(0).standard_normal(4 << 20, np.float32) if lib is np else torch.randn(4 << 20)
    return (lib.exp(draws * 0.2 + 0.03) * 100 - 100).clip(0).mean()


def logistic(lib: Any, x: Array, y: Array) -> Array:
    weights = x[0] * 0
    for _ in range(50):
        weights = weights - (1 / (1 + lib.exp(-(x @ weights))) - y) @ x / len(x)
    return weights


def jacobi(lib: Any, grid: Array) -> Array:
    grid, change = grid + 0, 1.0
    while change > 1e-5:
        inner = neighbours(grid) * 0.25 + 0.001
        change, grid[1:-1, 1:-1] = abs(inner - grid[1:-1, 1:-1]).max(), inner
    return grid


def fft(lib: Any, x: Array) -> Array:
    return lib.fft.fft(x[0] + 1j * x[1])


def noise(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.random.default_rng(len(shape) + shape[0]).standard_normal(shape).astype(dtype)


PLATE = np.pad(abs(noise(510, 510)), 1)
STENCIL = np.array([[[[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]]]], np.float32)
CASES: dict[str, tuple[Callable[..., Array], list[np.ndarray]]] = {
    "heat": (heat, [PLATE]),
    "heat_f64": (heat, [PLATE.astype(np.float64)]),
    "heat_padded_first": (heat, [PLATE]),
    "heat_conv": (lambda lib, grid, _: heat(lib, grid[0, 0]), [PLATE[None, None], STENCIL]),
    "n_body": (n_body, [noise(2048, 3)]),
    "k_means": (k_means, [noise(100_000, 16), noise(32, 16)]),
    "monte_carlo": (monte_carlo, [np.array(1)]),
    "logistic_f64": (logistic, [noise(20_000, 100, dtype=float), (noise(20_000) > 0).astype(float)]),
    "matmul": (lambda lib, x, y: x @ y, [noise(512, 512)] * 2),
    "matmul_f64": (lambda lib, x, y: x @ y, [noise(512, 512, dtype=float)] * 2),
    "spectrogram": (lambda lib, x, y: x @ y, [noise(4096, 512), noise(512, 514)]),
    "sort": (lambda lib, x: np.sort(x) if lib is np else x.sort()[0], [noise(30_000)]),
    "median": (lambda lib, x: lib.median(x), [noise(1_000_001)]),
    "top_50": (lambda lib, x: np.sort(np.partition(x, -50)[-50:]) if lib is np else x.topk(50)[0], [noise(1 << 20)]),
    "fft": (fft, [noise(2, 65_536)]),
    "sin": (lambda lib, x: lib.sin(x), [noise(1 << 20)]),
    "softplus": (lambda lib, x: np.logaddexp(x, 0) if lib is np else torch.nn.functional.softplus(x), [noise(1 << 20)]),
    "jacobi": (jacobi, [np.zeros((80, 80), np.float32)]),
}


def measure(run: Callable[..., Array], lib: Any, arrays: list[np.ndarray]) -> dict[str, float]:
    given, times = [lib.asarray(array) for array in arrays], list[float]()
    result = np.asarray(run(lib, *given))
    while len(times) < 3 or sum(times) < 200:
        start = time.perf_counter()
        run(lib, *given)
        times.append((time.perf_counter() - start) * 1e3)
    parts = result.view(result.real.dtype) if np.iscomplexobj(result) else result
    return {"magnitude": float(abs(parts).mean()), "median_ms": statistics.median(times), "runs": len(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--bin", help="the built benchmark [default: run it through cargo]")
    args = parser.parse_args()
    command = [args.bin] if args.bin else ["cargo", "bench", "--quiet", "--bench", "numerical", "--"]
    print("| case | NumPy | PyTorch | fusegraph | ratio |\n| --- | ---: | ---: | ---: | ---: |")
    wrong = []
    for name in args.cases:
        run, arrays = CASES[name]
        peers = [measure(run, lib, arrays) for lib in (np, torch)]
        with tempfile.NamedTemporaryFile(suffix=".npz") as file:
            np.savez(file.name, *arrays)
            own = json.loads(subprocess.check_output([*command, name, file.name, str(peers[0]["runs"])]))
        times = [engine["median_ms"] for engine in [*peers, own]]
        print(f"| {name} |", *(f"{figure:.2f} |" for figure in [*times, min(times[:2]) / times[2]]), flush=True)
        wrong += [name] if not abs(own["magnitude"] / peers[0]["magnitude"] - 1) <= 0.01 else []
    sys.exit(f"the results differ: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
