"""The engines, each behind the same three functions: run a case, read its output, and change its inputs."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cases import DTYPES, Case
from job import Failure
from safetensors.torch import save_file
from settings import BUNDLE
from torch import Tensor

Request = dict[str, object]


@dataclasses.dataclass
class Inputs:
    """One set of a case's inputs, in memory and in a file."""

    tensors: list[Tensor]
    path: Path

    def __post_init__(self) -> None:
        save_file({f"x{number}": tensor for number, tensor in enumerate(self.tensors)}, self.path)


@dataclasses.dataclass
class Entrant:
    run: Callable[[], object]
    # The last run's output, in f32.
    read: Callable[[], Tensor]
    feed: Callable[[Inputs], object]
    # Why a family of fusegraph's kernels gave way to a slower one, if any did.
    self_check: Callable[[], str] = str


def export(case: Case, path: Path) -> None:
    names: dict[str, Any] = {"input_names": [f"x{number}" for number in range(len(case.inputs))], "output_names": ["y"]}
    with torch.no_grad():
        torch.onnx.export(case.module.eval(), tuple(case.inputs), path, verbose=False, **names, **case.onnx_options)


def write_request(case: Case, folder: Path) -> Request:
    """Writes the files through which fusegraph runs a case, and describes them for `engine.rs`."""
    if case.training:
        save_file(case.module.state_dict(), folder / "weights.safetensors")
        return {"precision": case.precision, "weights": str(folder / "weights.safetensors"), **case.training}
    export(case, folder / "model.onnx")
    return {"precision": case.precision, "model": str(folder / "model.onnx"), "bits": case.bits}


def fusegraph(request: Request, inputs: Inputs, shape: torch.Size) -> Entrant:
    """`shape` is the output's."""
    library = ctypes.CDLL(str(BUNDLE / "bin/librace.so"))
    library.race_open.restype, library.race_error.restype = ctypes.c_void_p, ctypes.c_char_p
    for function in (library.race_run, library.race_read, library.race_feed, library.race_self_check):
        function.restype = ctypes.c_bool

    def checked(result: Any) -> Any:
        if not result:
            raise Failure(library.race_error().decode())
        return result

    handle = ctypes.c_void_p(checked(library.race_open(json.dumps(request | {"inputs": str(inputs.path)}).encode())))

    def read() -> Tensor:
        output = torch.empty(shape)
        checked(library.race_read(handle, ctypes.c_void_p(output.data_ptr()), ctypes.c_size_t(output.numel())))
        return output

    return Entrant(
        lambda: checked(library.race_run(handle)),
        read,
        lambda inputs: checked(library.race_feed(handle, bytes(inputs.path))),
        lambda: "" if library.race_self_check(handle) else library.race_error().decode(),
    )


def pytorch(case: Case, device: str, *, exact: bool = False, mode: str | None = None) -> Entrant:
    """The case in its precision or, if `exact`, in f32. With a `mode`, through `torch.compile`.

    PyTorch's flags are global, so an exact entrant is of no use once another has been made.
    """
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.precision == "tf32" and not exact
    torch.backends.cudnn.benchmark = not exact
    module = copy.deepcopy(case.module).to(device).train(bool(case.training))
    if not case.training:
        module = module.to(torch.float32 if exact else DTYPES[case.precision])
    for weight in module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    inputs = [
        x.to(device, torch.float32 if exact and x.is_floating_point() else x.dtype, copy=True) for x in case.inputs
    ]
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
        with torch.autocast(device, DTYPES[case.precision], enabled=not exact):
            loss = forward(*inputs)
        last[0] = loss.detach().clone()
        loss.backward()
        optimizer.step()

    def feed(fresh: Inputs) -> None:
        for x, tensor in zip(inputs, fresh.tensors):
            x.copy_(tensor)

    return Entrant(train if optimizer else infer, lambda: last[0].to(torch.float32, copy=True), feed)


def replayed(entrant: Entrant) -> Entrant:
    """The entrant's kernels as a CUDA graph, so that Python's time is no part of theirs."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            entrant.run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        entrant.run()
    # The graph holds addresses alone: the tensors there live as long as `read` and `feed`.
    return dataclasses.replace(entrant, run=graph.replay)
