"""The two clocks that time every engine: CUPTI for its kernels, and CUDA events for its whole call."""

from __future__ import annotations

import ctypes
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Run = Callable[[], object]

# The kernel of `torch.cuda._sleep`, which marks the start of each run in a trace.
MARKER = "spin_kernel"
# A launch takes some microseconds on an idle GPU, and waits out a time slice beside another process's kernel.
IDLE_LAUNCH_SECONDS, DRAIN_SECONDS = 3e-4, 0.3


def spans(trace: list[dict[str, Any]]) -> list[float]:
    """After each marker, the milliseconds from the first kernel's start to the last one's end.

    Copies within the GPU count as kernels. Memsets and copies to or from the host do not.

    >>> def event(name, ts, dur, cat="kernel"): return {"name": name, "ts": ts, "dur": dur, "cat": cat}
    >>> spans([event("at::spin_kernel(long)", 0, 1), event("b", 40, 10), event("a", 10, 90),
    ...        event("Memcpy DtoH", 150, 2, "gpu_memcpy"), event("cudaLaunchKernel", 5, 900, "cuda_runtime"),
    ...        event("at::spin_kernel(long)", 200, 1), event("Memcpy DtoD", 210, 20, "gpu_memcpy")])
    [0.09, 0.02]
    """
    runs: list[list[dict[str, Any]]] = []
    work = [e for e in trace if e.get("cat") == "kernel" or e.get("cat") == "gpu_memcpy" and "DtoD" in e["name"]]
    for event in sorted(work, key=lambda event: event["ts"]):
        if MARKER in event["name"]:
            runs.append([])
        elif runs:
            runs[-1].append(event)
    return [(max(e["ts"] - run[0]["ts"] + e["dur"] for e in run)) / 1e3 for run in runs if run]


class Timer:
    """It calls the driver itself, so that it also works on the simulator, which PyTorch cannot use."""

    def __init__(self, is_simulated: bool) -> None:
        self.is_simulated, self.driver = is_simulated, ctypes.CDLL("libcuda.so.1")
        context, self.start, self.end = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        for event in (self.start, self.end):
            self.call("cuEventCreate", ctypes.byref(event), 0)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} gave CUDA error {status}")

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def spin(self, cycles: int = 1) -> None:
        if not self.is_simulated:
            torch.cuda._sleep(cycles)

    def wait_until_idle(self) -> bool:
        """Whether other processes' kernels leave the GPU soon."""
        give_up = time.perf_counter() + DRAIN_SECONDS
        while time.perf_counter() < give_up:
            latencies = []
            for _ in range(7):
                time.sleep(5e-4)
                start = time.perf_counter()
                self.spin()
                self.synchronize()
                latencies.append(time.perf_counter() - start)
            if statistics.median(latencies) < IDLE_LAUNCH_SECONDS:
                return True
        return False

    def elapsed_ms(self) -> float:
        elapsed = ctypes.c_float()
        self.call("cuEventSynchronize", self.end)
        self.call("cuEventElapsedTime", ctypes.byref(elapsed), self.start, self.end)
        return elapsed.value

    def call_ms(self, run: Run) -> float:
        """A whole call: its launches, its work and the wait for it."""
        self.synchronize()
        self.call("cuEventRecord", self.start, None)
        run()
        # Engines have streams of their own, which an event in the default stream would not wait for.
        self.synchronize()
        self.call("cuEventRecord", self.end, None)
        return self.elapsed_ms()

    def launch_ms(self, run: Run) -> float:
        """Work in the default stream, between two events behind a backlog, as fusegraph's tuning times a tile."""
        self.spin(1_000_000)
        self.call("cuEventRecord", self.start, None)
        run()
        self.call("cuEventRecord", self.end, None)
        return self.elapsed_ms()

    def device_ms(self, runs: list[Run]) -> list[float]:
        """The span of each run's kernels on the GPU, or nothing if CUPTI did not see them all."""
        with profile(activities=[ProfilerActivity.CPU if self.is_simulated else ProfilerActivity.CUDA]) as profiler:
            for run in runs:
                self.spin()
                self.synchronize()
                run()
                self.synchronize()
        trace = Path("trace.json")
        profiler.export_chrome_trace(str(trace))
        times = spans(json.loads(trace.read_text())["traceEvents"])
        trace.unlink()
        return times if len(times) == len(runs) else []
