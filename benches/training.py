#!/usr/bin/env python3
"""Train five models with AdamW in PyTorch and in fusegraph, from the same start.

Prints the median time of a step on the CPU, the peak memory, and the largest difference between the first 20 losses.
The ratio is PyTorch's time over fusegraph's. Exits 1 if the losses differ by more than 1e-3.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional

COMPARED_STEPS = 20
TOLERANCE = 1e-3


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv0, self.norm0 = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.conv1, self.norm1 = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.head = nn.Linear(512, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(self.conv1(self.norm0(self.conv0(x)).relu())).relu()
        return self.head(functional.max_pool2d(x, 2).flatten(1))


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 64, bias=False, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm0, self.norm1 = nn.LayerNorm(256), nn.LayerNorm(256)
        self.query, self.key, self.value, self.mix = (nn.Linear(256, 256) for _ in range(4))
        self.widen, self.narrow, self.head = nn.Linear(256, 1024), nn.Linear(1024, 256), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm0(x)
        q, k, v = (layer(normed).unflatten(2, (4, 64)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return self.head((x + self.narrow(functional.gelu(self.widen(self.norm1(x))))).mean(1))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        parts = dict(torchvision.models.resnet18().named_children())
        for name, part in (parts | {"fc": nn.Flatten(), "head": nn.Linear(512, 10)}).items():
            self.add_module(name, part)

    def forward(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda value, part: part(value), self.children(), x)


class MiniLm(nn.Module):
    """MiniLM's architecture with random weights, and no dropout. fusegraph imports its encoder from ONNX."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        self.encoder, self.head = transformers.BertModel(config, add_pooling_layer=False), nn.Linear(384, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x).last_hidden_state.mean(1))


MODELS: dict[str, tuple[type[nn.Module], tuple[int, ...]]] = {
    "conv_net": (ConvNet, (32, 1, 8, 8)),
    "lstm": (Lstm, (16, 32, 64)),
    "transformer": (Transformer, (8, 64, 256)),
    "resnet18": (ResNet18, (8, 3, 128, 128)),
    "minilm": (MiniLm, (16, 32)),
}


def start(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, the batch and the labels, the same at each call."""
    torch.manual_seed(0)
    make, shape = MODELS[name]
    x = torch.randint(1000, 30000, shape) if name == "minilm" else torch.randn(shape)
    return make(), x, torch.randint(10, shape[:1])


def write(name: str, folder: Path) -> list[str]:
    """Writes what fusegraph starts from, and returns the arguments that name it."""
    model, x, labels = start(name)
    weights = dict(model.named_parameters())
    if isinstance(model, MiniLm):
        name, weights = str(folder / "encoder.onnx"), dict(model.head.named_parameters("head"))
        torch.onnx.export(model.encoder, (x,), name, input_names=["x"], optimize=False, verbose=False)
    tensors = {key: value.detach().numpy() for key, value in {"x": x, "labels": labels, **weights}.items()}
    np.savez(folder / "start.npz", allow_pickle=False, **tensors)
    return [name, str(folder / "start.npz")]


def train(name: str, steps: int, mode: str) -> None:
    """PyTorch's half, in a process of its own. It prints what fusegraph's does."""
    (model, x, labels), rank = start(name), int(os.environ.get("PMI_RANK", "0"))
    if "PMI_SIZE" in os.environ:
        size = int(os.environ["PMI_SIZE"])
        torch.distributed.init_process_group("gloo", f"file://{os.environ['MEETING']}", rank=rank, world_size=size)
        model = nn.parallel.DistributedDataParallel(model)
    forward = torch.compile(model) if mode == "compile" else model
    optimizer, losses, times = torch.optim.AdamW(model.parameters(), 1e-4), [], []
    for _ in range(steps):
        begin = time.perf_counter()
        optimizer.zero_grad()
        loss = functional.cross_entropy(forward(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append((time.perf_counter() - begin) * 1e3)
    if rank == 0:
        status = Path("/proc/self/status").read_text()
        print(json.dumps({"losses": losses, "median_ms": statistics.median(times), "status": status}))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def measure(command: list[str]) -> dict[str, Any]:
    """The figures that a command prints, and its peak resident memory."""
    figures = json.loads(subprocess.check_output(command).splitlines()[-1])
    return figures | {"peak_mib": int(figures["status"].split("VmHWM:")[1].split()[0]) / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--ranks", type=int, help="run so many ranks under mpiexec, each on the whole batch; needs --bin")
    parser.add_argument("--bin", help="the built benchmark [default: run it through cargo]")
    parser.add_argument("--peer", choices=["eager", "compile"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.peer:
        return train(args.models[0], args.steps, args.peer)
    own = [args.bin] if args.bin else ["cargo", "bench", "--quiet", "--bench", "training", "--"]
    launcher = ["mpiexec", "-n", str(args.ranks)] if args.ranks else []

    worst = 0.0
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MEETING"] = f"{folder}/meeting"
            engines = {"fusegraph": [*own, *write(name, Path(folder)), str(args.steps), str(args.threads)]}
            for mode in ["eager", "compile"][: 1 + args.compile]:
                options = [f"--peer={mode}", f"--steps={args.steps}", f"--threads={args.threads}"]
                engines[f"PyTorch {mode}"] = [sys.executable, __file__, name, *options]
            rounds = [[measure(launcher + command) for command in engines.values()] for _ in range(args.rounds)]
        medians = [sorted(runs, key=lambda run: run["median_ms"])[len(runs) // 2] for runs in zip(*rounds)]
        for engine, run in zip(engines, medians):
            apart = max(abs(a - b) for a, b in zip(run["losses"][:COMPARED_STEPS], medians[0]["losses"]))
            worst, ratio = max(worst, apart), run["median_ms"] / medians[0]["median_ms"]
            figures = f"{run['median_ms']:8.2f} ms  {ratio:.2f}x  {run['peak_mib']:5.0f} MiB  losses {apart:.1e} apart"
            print(f"{name:12} {engine:16} {figures}", flush=True)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
