"""The stages `kernels` and `models`.

Compiling takes far longer than timing. So several processes compile side by side, each its share of the
cases, and when all have finished they take turns at the idle GPU.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import engines
import torch
from cases import CASES
from engines import Entrant, Timer
from report import Result, Stage
from torch import Tensor

# After these runs every engine has compiled, tuned and recorded all that it will.
FIRST_RUNS = 4
# Engines take turns, so that a change in the GPU's clock falls on all alike.
ROUNDS, RUNS_PER_ROUND = 5, 10
# An engine is right if it is this near the f32 answer, or nearly as near as PyTorch's eager mode.
TOLERANCE, TIMES_EAGERS_ERROR = 5e-3, 3
# The share of a stage's time that compiling may take.
COMPILING = 0.85


@dataclass
class Heat:
    """A case that is ready to be timed."""

    result: Result
    entrants: dict[str, Entrant] = field(default_factory=dict)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Notes a failure, and lets the rest of the race go on."""
        try:
            yield
        except Exception:  # noqa: BLE001
            self.result["failures"][what] = traceback.format_exc()[-2000:]
            self.entrants.pop(what, None)


def answer(entrant: Entrant) -> tuple[Tensor, float]:
    """The output after the first runs, and the seconds that those took."""
    start = time.perf_counter()
    for _ in range(FIRST_RUNS):
        entrant.run()
    seconds = time.perf_counter() - start
    return entrant.read(), seconds


def prepare(stage: Stage, name: str) -> Heat:
    heat = Heat({"name": name, "engines": {}, "failures": {}})
    with heat.attempt("case"):
        torch.manual_seed(0)
        case, folder = CASES[stage.name][name](stage.dry_run), stage.models / name
        folder.mkdir(parents=True, exist_ok=True)
        request = engines.write_request(case, folder) | {"tune": stage.tune}
        device = "cpu" if stage.dry_run else "cuda"
        with stage.gpu_turn():
            wanted, _ = answer(engines.pytorch(case, device, exact=True))
        if stage.name == "kernels":
            heat.result |= {"flops": case.flops, "bytes": 2 * sum(x.numel() for x in [*case.inputs, wanted])}

        # Kernels are replayed from a graph of our own; models use that of `torch.compile`.
        is_replayed = stage.name == "kernels" and not stage.dry_run
        wrap = engines.replayed if is_replayed else lambda entrant: entrant
        mode = "default" if stage.name == "kernels" else "reduce-overhead"
        makers: dict[str, Callable[[], Entrant]] = {
            "eager": lambda: wrap(engines.pytorch(case, device)),
            "fusegraph": lambda: engines.fusegraph(request, wanted.shape),
        }
        # For a product alone, `torch.compile` calls the same library as eager mode.
        if not case.flops:
            makers["torch.compile"] = lambda: wrap(engines.pytorch(case, device, mode=mode))
        for engine, make in makers.items():
            # Taking turns at `torch.compile` would use up the stage's time.
            with heat.attempt(engine), contextlib.nullcontext() if engine == "torch.compile" else stage.gpu_turn():
                entrant = heat.entrants[engine] = make()
                got, seconds = answer(entrant)
                error = float((got - wanted).norm() / wanted.norm())
                if not math.isfinite(error):
                    raise ValueError("the output, or the f32 answer, is not finite")
                heat.result["engines"][engine] = {"compile_seconds": entrant.compile_seconds + seconds, "error": error}
    torch.cuda.empty_cache()
    return heat


def race(heat: Heat, timer: Timer, rounds: int, runs: int) -> Result:
    times: dict[str, list[float]] = {engine: [] for engine in heat.entrants}
    for _ in range(rounds):
        for engine, entrant in list(heat.entrants.items()):
            with heat.attempt(engine):
                entrant.run()
                times[engine] += [timer.milliseconds(entrant.run) for _ in range(runs)]
    result, measured = heat.result, heat.result["engines"]
    most_error = max(TOLERANCE, TIMES_EAGERS_ERROR * measured.get("eager", {}).get("error", 0))
    for engine in heat.entrants:
        median = statistics.median(times[engine])
        measured[engine] |= {"median_ms": median, "min_ms": min(times[engine]), "max_ms": max(times[engine])}
        if result.get("flops"):
            measured[engine]["tflops"] = result["flops"] / median / 1e9
        elif result.get("bytes"):
            measured[engine]["gb_per_second"] = result["bytes"] / median / 1e6
        if measured[engine]["error"] > most_error:
            result["failures"][engine] = f"its relative error is {measured[engine]['error']:.1e}"
    peers = [measured[engine]["median_ms"] for engine in heat.entrants if engine != "fusegraph"]
    if peers and "fusegraph" in heat.entrants:
        result["ratio"] = min(peers) / measured["fusegraph"]["median_ms"]
    return result


def work(stage: Stage, names: list[str], log: Path, pipe: Connection) -> None:
    """A process that prepares its cases, says so, and then times each that it is asked for."""
    os.setsid()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1 if stage.dry_run else 2)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    # Cases share the code of their modules, and past this limit they would silently run uncompiled.
    torch._dynamo.config.recompile_limit = 256
    timer, heats = Timer(), {name: prepare(stage, name) for name in names}
    pipe.send(None)
    while True:
        pipe.send(race(heats[pipe.recv()], timer, *((1, 1) if stage.dry_run else (ROUNDS, RUNS_PER_ROUND))))


class Worker:
    def __init__(self, stage: Stage, names: list[str]) -> None:
        context, self.log = multiprocessing.get_context("spawn"), stage.scratch / f"{names[0]}.log"
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(stage, names, self.log, theirs))
        self.process.start()
        theirs.close()
        self.failure = ""

    def ask(self, name: str | None, seconds: float) -> Result:
        """The result of timing a case; with no name, it only waits for the worker to be ready."""
        try:
            if not self.failure:
                if name:
                    self.pipe.send(name)
                if self.pipe.poll(seconds):
                    return self.pipe.recv()
                self.failure = "out of time"
        except (EOFError, OSError):
            self.failure = f"{self.log.read_text(errors='replace')[-2000:]}\nthe process died"
        self.stop()
        return {"name": name, "engines": {}, "failures": {"case": self.failure}}

    def stop(self) -> None:
        """Ends the process, and the compilers that it has started."""
        if self.process.pid and not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.pipe.close()


def summary(result: Result) -> str:
    parts = []
    for engine, measured in result["engines"].items():
        if "median_ms" in measured:
            rates = {"tflops": "TFLOP/s", "gb_per_second": "GB/s"}
            rate = "".join(f" ({measured[key]:.0f} {unit})" for key, unit in rates.items() if key in measured)
            parts.append(f"{engine} {measured['median_ms']:.3f} ms{rate}")
    if "ratio" in result:
        parts.insert(0, f"{result['ratio']:.2f}x")
    return "  ".join(parts + [f"{what}: {why.strip().splitlines()[-1]}" for what, why in result["failures"].items()])


def run(stage: Stage) -> None:
    names = list(filter(stage.wants, CASES[stage.name]))
    jobs, reserve = min(stage.jobs, len(names)), stage.seconds_left() * (1 - COMPILING)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    workers = [Worker(stage, names[job::jobs]) for job in range(jobs)]
    try:
        for worker in workers:
            worker.ask(None, max(stage.seconds_left() - reserve, 0))
        for number, name in enumerate(names):
            result = workers[number % jobs].ask(name, stage.seconds_left())
            stage.record(result | {"ok": not result["failures"]}, summary(result))
    finally:
        for worker in workers:
            worker.stop()
