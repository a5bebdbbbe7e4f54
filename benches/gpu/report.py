"""A stage's settings, and its results as a JSON file that is whole at every moment."""

from __future__ import annotations

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent

Result = dict[str, Any]


@dataclass
class Stage:
    name: str
    output: Path
    scratch: Path
    # Where each case's model and inputs are written.
    models: Path
    dry_run: bool
    tune: bool
    jobs: int
    # Only what has one of these in its name is run.
    only: list[str]
    # On the clock of `time.monotonic`.
    deadline: float
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)

    def wants(self, name: str) -> bool:
        return any(part in name for part in self.only or [""])

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    @contextmanager
    def gpu_turn(self) -> Iterator[None]:
        """Keeps the stage's other processes off the GPU, while a library times kernels to choose among them."""
        with (self.scratch / "gpu.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def record(self, result: Result, summary: str) -> None:
        """Adds a result, which has a `name` and says whether it is `ok`."""
        print(f"{'ok  ' if result['ok'] else 'FAIL'}  {result['name']:30} {summary}", flush=True)
        self.results.append(result)
        report = {
            "stage": self.name,
            "dry_run": self.dry_run,
            "tune": self.tune,
            "machine": self.machine,
            "results": self.results,
        }
        partial = self.output / f"{self.name}.partial"
        partial.write_text(json.dumps(report, indent=1) + "\n")
        partial.replace(self.output / f"{self.name}.json")
