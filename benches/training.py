#!/usr/bin/env python3
"""Train three small models with AdamW in PyTorch eager and in fusegraph, from the same start.

Prints the largest difference between the first 20 losses, and the median time of a step on the CPU.
The ratio is PyTorch's time over fusegraph's. Exits 1 if the losses differ by more than 1e-3.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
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


MODELS: dict[str, tuple[type[nn.Module], tuple[int, ...]]] = {
    "conv_net": (ConvNet, (32, 1, 8, 8)),
    "lstm": (Lstm, (16, 32, 64)),
    "transformer": (Transformer, (8, 64, 256)),
}


def train(model: nn.Module, x: Tensor, labels: Tensor, steps: int) -> tuple[list[float], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    losses, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append((time.perf_counter() - start) * 1e3)
    return losses, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--bin", help="the built benchmark [default: run it through cargo]")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    command = [args.bin] if args.bin else ["cargo", "bench", "--quiet", "--bench", "training", "--"]

    print(f"{'model':12} {'loss apart':>10} {'PyTorch ms':>11} {'fusegraph ms':>13}")
    worst = 0.0
    for name, (make, shape) in MODELS.items():
        torch.manual_seed(0)
        model, x, labels = make(), torch.randn(shape), torch.randint(10, shape[:1])
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "start.npz"
            tensors = {"x": x, "labels": labels, **dict(model.named_parameters())}
            np.savez(file, allow_pickle=False, **{key: value.detach().numpy() for key, value in tensors.items()})
            ours = json.loads(subprocess.check_output([*command, name, file, str(args.steps), str(args.threads)]))
        losses, median_ms = train(model, x, labels, args.steps)
        apart = max(abs(a - b) for a, b in zip(losses[:COMPARED_STEPS], ours["losses"]))
        worst = max(worst, apart)
        print(f"{name:12} {apart:10.1e} {median_ms:11.2f} {ours['median_ms']:13.2f}  {median_ms / ours['median_ms']:.2f}x")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
