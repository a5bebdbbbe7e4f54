#!/usr/bin/env python3
"""Time loading and compiling a model, and read the peak memory of a process that then runs it, beside ONNX Runtime.

Each figure is the median over several fresh processes. ONNX Runtime's memory is that of its Python process less
that of one which has only imported it and read the inputs.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

PEER = """
import json, sys, time, numpy, onnxruntime
feed, options = dict(numpy.load(sys.argv[1])), onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 2, 3
start = time.perf_counter()
sessions = [onnxruntime.InferenceSession(model, options) for model in sys.argv[2:]]
print(json.dumps({"load_ms": 0, "compile_ms": (time.perf_counter() - start) * 1e3}))
for session in sessions * 4:
    session.run(None, feed)
"""


def once(command: list[str]) -> tuple[float, float]:
    """The milliseconds to load and compile, and the most megabytes that were resident."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    times = json.loads(process.communicate()[0])
    return times["load_ms"] + times["compile_ms"], usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="one folder per model")
    parser.add_argument("--bin", default="target/release/fusegraph")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print(f"{'':16}{'ms':>8}{'peer':>8}{'MB':>8}{'peer':>8}")
    for folder in args.folders:
        model, feed = str(folder / "model.onnx"), str(folder / "input.npz")
        ours = [args.bin, "bench", model, "--input", feed, "--device=cpu", "--threads=2", "--runs=1", "--json"]
        idle = [sys.executable, "-c", PEER, feed]
        rounds = [(*once(ours), *once([*idle, model]), once(idle)[1]) for _ in range(args.rounds)]
        ms, megabytes, peer_ms, peer_megabytes, python = map(statistics.median, zip(*rounds))
        print(f"{folder.name:16}{ms:8.0f}{peer_ms:8.0f}{megabytes:8.0f}{peer_megabytes - python:8.0f}", flush=True)


if __name__ == "__main__":
    main()
