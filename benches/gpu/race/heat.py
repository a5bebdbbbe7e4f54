"""A heat is one case among several engines: each is compiled, checked against f32, and timed."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from pathlib import Path

import engines
import torch
from cases import Case
from engines import Entrant, Inputs
from job import Gpu, Result, describe, report, step
from settings import Settings
from timing import Timer
from torch import Tensor

# After these runs every engine has compiled, tuned and recorded all that it will.
FIRST_RUNS = 4
# Engines take turns, so that a change in the GPU's clock falls on all alike.
ROUNDS, RUNS_PER_ROUND, TRACED_RUNS_PER_ROUND = 5, 6, 3
# An engine is right if it is this near the f32 answer, or nearly as near as PyTorch's eager mode.
TOLERANCE, TIMES_EAGERS_ERROR = 5e-3, 3
PEERS = ("eager", "torch.compile")


def redrawn(tensor: Tensor) -> Tensor:
    return torch.randn_like(tensor) if tensor.is_floating_point() else torch.randint_like(tensor, int(tensor.max()) + 1)


def link_kernels(source: Path, target: Path) -> None:
    """Gives one of fusegraph's caches the compiled kernels of another, but none of its tuning choices."""
    target.mkdir(exist_ok=True)
    for entry in source.glob("*.kernels"):
        try:
            os.link(entry, target / entry.name)
        except (FileExistsError, FileNotFoundError):
            continue


class Heat:
    def __init__(self, settings: Settings, name: str, build: Callable[[bool], Case], is_model: bool = False) -> None:
        step("export", 150, Gpu.UNUSED)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.settings, self.is_model, self.case = settings, is_model, build(settings.dry_run)
        self.device, self.folder = "cpu" if settings.dry_run else "cuda", settings.folder_for(name)
        self.request = engines.write_request(self.case, self.folder)
        self.inputs = [
            Inputs(self.case.inputs, self.folder / "inputs.safetensors"),
            Inputs([redrawn(x) for x in self.case.inputs], self.folder / "fresh-inputs.safetensors"),
        ]
        self.entrants: dict[str, Entrant] = {}
        # Which of the two sets of inputs each engine has.
        self.fed: dict[str, int] = {}
        self.measured: dict[str, Result] = {}
        self.failures: dict[str, str] = {}

        step("f32 answers", 60)
        self.timer, exact = Timer(settings.dry_run), engines.pytorch(self.case, self.device, exact=True)
        for _ in range(FIRST_RUNS if self.case.training else 1):
            exact.run()
        self.answers = [exact.read()]
        exact.feed(self.inputs[1])
        exact.run()
        self.answers.append(exact.read())
        self.bytes = sum(x.nbytes for x in self.case.inputs) + self.answers[0].numel() * self.case.inputs[0].itemsize
        report(precision=self.case.precision)

    def fail(self, what: str, why: str) -> None:
        self.failures[what] = why
        report(failures=self.failures)

    def enter_eager(self) -> None:
        step("eager: start", 60)
        entrant = engines.pytorch(self.case, self.device)
        if any(weight.ndim == 4 for weight in self.case.module.parameters()):
            step("eager: cuDNN chooses its kernels", 40, Gpu.EXCLUSIVE)
            self.timer.wait_until_idle()
            entrant.run()
            self.timer.synchronize()
        step("eager: first runs", 60)
        self.enter("eager", self.replayed(entrant))

    def enter_torch_compile(self) -> bool:
        """Whether it could. A case is still worth having without it."""
        step("torch.compile: compile and first runs", 300 if self.is_model else 90)
        try:
            mode = "reduce-overhead" if self.is_model else "default"
            self.enter("torch.compile", self.replayed(engines.pytorch(self.case, self.device, mode=mode)))
        except Exception as error:  # noqa: BLE001
            self.fail("torch.compile", describe(error))
        return "torch.compile" in self.entrants

    def replayed(self, entrant: Entrant) -> Entrant:
        """Kernels are replayed from a graph of our own. Models have that of `torch.compile`, or none."""
        return entrant if self.is_model or self.settings.dry_run else engines.replayed(entrant)

    def open_fusegraph(self, **options: object) -> Entrant:
        return engines.fusegraph(self.request | options, self.inputs[0], self.answers[0].shape)

    def enter_fusegraph(self, engine: str = "fusegraph", tune: bool = False, **options: object) -> None:
        if tune:
            # Tuning both compiles and times. The first round is for the compiling, and its choices are forgotten.
            step(f"{engine}: compile for tuning", 400)
            shared, first, second = Path(os.environ["FUSEGRAPH_CACHE_DIR"]), Path("first"), Path("second")
            link_kernels(shared, first)
            os.environ["FUSEGRAPH_CACHE_DIR"] = str(first.resolve())
            self.open_fusegraph(tune=True)
            for cache in (shared, second):
                link_kernels(first, cache)
            os.environ["FUSEGRAPH_CACHE_DIR"] = str(second.resolve())
            step(f"{engine}: tune", 120 if self.is_model else 30, Gpu.EXCLUSIVE)
            self.await_idle_gpu()
        else:
            step(f"{engine}: compile", 150 if self.is_model else 90)
        entrant = self.open_fusegraph(tune=tune, **options)
        step(f"{engine}: first runs", 60 if self.is_model else 15)
        self.enter(engine, entrant)
        if why := entrant.self_check():
            self.fail("self-check", why)

    def enter(self, engine: str, entrant: Entrant) -> None:
        for _ in range(FIRST_RUNS):
            entrant.run()
        self.timer.synchronize()
        step(f"{engine}: check", 60)
        self.entrants[engine], self.fed[engine], self.measured[engine] = entrant, 0, {}
        self.check(engine)
        # The loss depends on the number of steps, so it can be checked only now.
        if self.case.training:
            self.check_fresh_inputs(engine)

    def check(self, engine: str) -> None:
        wanted: Tensor = self.answers[self.fed[engine]]
        error = float((self.entrants[engine].read().to(self.device) - wanted).norm() / wanted.norm())
        most = max(TOLERANCE, TIMES_EAGERS_ERROR * self.measured.get("eager", {}).get("error", 0))
        # Eager mode sets the bar, and need only be finite.
        if not error <= (1 if engine == "eager" else most):
            self.fail(engine, f"its relative error is {error:.1e} on {('the first', 'fresh')[self.fed[engine]]} inputs")
        elif error >= self.measured[engine].get("error", 0):
            self.measured[engine]["error"] = error

    def check_fresh_inputs(self, engine: str) -> None:
        """One run on the other inputs, which fails if it reads anything that an earlier run left."""
        self.fed[engine] ^= 1
        self.entrants[engine].feed(self.inputs[self.fed[engine]])
        self.entrants[engine].run()
        self.check(engine)

    def await_idle_gpu(self) -> None:
        if not self.timer.wait_until_idle():
            report(gpu_was_busy=True)

    def take_turn(self, name: str) -> None:
        step(name, 40 if self.is_model else 10, Gpu.EXCLUSIVE)
        self.await_idle_gpu()

    def time_calls(self) -> None:
        """Times the engines that have entered, and then checks them again."""
        rounds, runs = (1, 1) if self.settings.dry_run else (ROUNDS, RUNS_PER_ROUND)
        self.take_turn("time calls")
        times: dict[str, list[float]] = {engine: [] for engine in self.entrants}
        for _ in range(rounds):
            for engine, entrant in self.entrants.items():
                entrant.run()
                times[engine] += [self.timer.call_ms(entrant.run) for _ in range(runs)]
        self.report_times("call", times)

        if not self.case.training:
            step("check fresh inputs", 90 if self.is_model else 40)
            for engine in self.entrants:
                self.check_fresh_inputs(engine)
            report(engines=self.measured)

    def time_kernels(self) -> None:
        """This must come last, because CUPTI slows every launch once it is loaded."""
        rounds, runs = (1, 1) if self.settings.dry_run else (ROUNDS, TRACED_RUNS_PER_ROUND)
        step("start CUPTI", 60)
        try:
            self.timer.device_ms([lambda: None])
            self.take_turn("time kernels")
            order = [engine for engine in self.entrants for _ in range(runs)] * rounds
            traced = self.timer.device_ms([self.entrants[engine].run for engine in order])
        except RuntimeError as error:
            traced = []
            describe(error)
            # A fault is no failure of CUPTI's.
            self.timer.synchronize()
        step("report", 30, Gpu.UNUSED)
        if traced:
            times = {engine: [ms for ran, ms in zip(order, traced) if ran == engine] for engine in self.entrants}
            self.report_times("device", times)

    def report_times(self, clock: str, times: dict[str, list[float]]) -> None:
        for engine, samples in times.items():
            median, measured = statistics.median(samples), self.measured[engine]
            measured |= {f"{clock}_ms": median, f"{clock}_range_ms": [min(samples), max(samples)]}
            if self.case.flops:
                measured["tflops"] = self.case.flops / median / 1e9
            elif not self.is_model:
                measured["gb_per_second"] = self.bytes / median / 1e6
        best_peer = min(self.measured[engine][f"{clock}_ms"] for engine in times if engine in PEERS)
        for engine in times.keys() - PEERS:
            self.measured[engine][f"{clock}_ratio"] = best_peer / self.measured[engine][f"{clock}_ms"]
        report(clock=clock, engines=self.measured)
