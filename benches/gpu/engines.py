"""The engines, each as a function that runs a case once, and the one timer of them all."""

from __future__ import annotations

import copy
import ctypes
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cases import Case
from report import BUNDLE
from safetensors.torch import save_file
from torch import Tensor


class Timer:
    """Times a whole call between two events of the GPU: its launches, its work and the wait for it."""

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, self.start, self.end = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        for event in (self.start, self.end):
            self.call("cuEventCreate", ctypes.byref(event), 0)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} gave CUDA error {status}")

    def milliseconds(self, run: Callable[[], object]) -> float:
        elapsed = ctypes.c_float()
        self.call("cuCtxSynchronize")
        self.call("cuEventRecord", self.start, None)
        run()
        # Engines have streams of their own, which an event in the default stream would not wait for.
        self.call("cuCtxSynchronize")
        self.call("cuEventRecord", self.end, None)
        self.call("cuEventSynchronize", self.end)
        self.call("cuEventElapsedTime", ctypes.byref(elapsed), self.start, self.end)
        return elapsed.value


@dataclass
class Entrant:
    run: Callable[[], object]
    # The last run's output.
    read: Callable[[], Tensor]
    # What it took to compile, apart from the first runs.
    compile_seconds: float = 0.0


def export(case: Case, path: Path) -> None:
    names: dict[str, Any] = {"input_names": [f"x{number}" for number in range(len(case.inputs))], "output_names": ["y"]}
    with torch.no_grad():
        torch.onnx.export(case.module.eval(), tuple(case.inputs), path, verbose=False, **names, **case.onnx_options)


def write_request(case: Case, folder: Path) -> dict[str, object]:
    """Writes the files through which fusegraph runs a case in f16, or trains it in bf16."""
    tensors = {f"x{number}": tensor for number, tensor in enumerate(case.inputs)}
    request: dict[str, object] = {"tensors": str(folder / "tensors.safetensors")}
    if case.training:
        tensors |= case.module.state_dict()
        request |= {"precision": "bf16", **case.training}
    else:
        export(case, folder / "model.onnx")
        request |= {"precision": "f16", "model": str(folder / "model.onnx")}
    save_file(tensors, folder / "tensors.safetensors")
    return request


def fusegraph(request: dict[str, object], shape: torch.Size) -> Entrant:
    """`shape` is the output's."""
    library = ctypes.CDLL(str(BUNDLE / "bin/librace.so"))
    library.race_open.restype, library.race_error.restype = ctypes.c_void_p, ctypes.c_char_p
    library.race_run.restype = library.race_read.restype = ctypes.c_bool

    def checked(result: Any) -> Any:
        if not result:
            raise RuntimeError(library.race_error().decode())
        return result

    start = time.perf_counter()
    handle = ctypes.c_void_p(checked(library.race_open(json.dumps(request).encode())))
    seconds = time.perf_counter() - start

    def read() -> Tensor:
        output = torch.empty(shape)
        checked(library.race_read(handle, ctypes.c_void_p(output.data_ptr()), ctypes.c_size_t(output.numel())))
        return output

    return Entrant(lambda: checked(library.race_run(handle)), read, seconds)


def pytorch(case: Case, device: str, *, exact: bool = False, mode: str | None = None) -> Entrant:
    """The case in f16, or trained in bf16; if `exact`, in f32. With a `mode`, through `torch.compile`."""
    module = copy.deepcopy(case.module).to(device).train(bool(case.training))
    if not case.training:
        module = module.float() if exact else module.half()
    for weight in module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    inputs = [x.to(device, torch.float32 if exact and x.is_floating_point() else x.dtype) for x in case.inputs]
    forward: Callable[..., Tensor] = module
    if mode:
        # Otherwise each replay of a CUDA graph would begin by copying the inputs.
        for x in inputs:
            torch._dynamo.mark_static_address(x)
        # The CPU's compiler would only slow the dry run.
        backend: dict[str, Any] = {"mode": mode} if device == "cuda" else {"backend": "aot_eager"}
        forward = torch.compile(module, dynamic=False, **backend)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3, fused=True) if case.training else None
    last = [torch.empty(0)]

    def infer() -> None:
        with torch.no_grad():
            last[0] = forward(*inputs)

    def train() -> None:
        assert optimizer
        optimizer.zero_grad()
        if mode:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.bfloat16, enabled=not exact):
            loss = forward(*inputs)
        last[0] = loss.detach().clone()
        loss.backward()
        optimizer.step()

    return Entrant(train if optimizer else infer, lambda: last[0].to("cpu", copy=True).float())


def replayed(entrant: Entrant) -> Entrant:
    """The entrant's kernels as a CUDA graph, so that Python's time is no part of theirs."""
    start, stream, graph = time.perf_counter(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            entrant.run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        entrant.run()
    # The graph holds addresses alone: the tensors there live as long as `entrant`.
    return Entrant(graph.replay, lambda: entrant.read(), time.perf_counter() - start)
