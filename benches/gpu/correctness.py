"""The stage `correctness`: the CUDA tests, some again under compute-sanitizer, Triton's cases, and exports."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import cases
import engines
from report import BUNDLE, Result, Stage

Command = list[str | Path]

# The tests that each of compute-sanitizer's tools watches, and those that stand for all in a dry run.
SANITIZED = {
    "memcheck": ["pointwise::views", "pointwise::transposes", "reduce::", "gemm::", "attention::", "tma::"],
    "racecheck": ["pointwise::transposes", "reduce::rows_of_a_fixed", "gemm::convs", "attention::attention_is"],
    "synccheck": ["reduce::rows_of_a_fixed", "tma::", "gemm::convs", "attention::attention_is"],
}
DRY_RUN_TESTS = ["pointwise::views", "reduce::rows_of_a_fixed"]


class Failure(Exception):
    """A command's own account of what went wrong."""


def call(stage: Stage, command: Command, **variables: str) -> str:
    """Runs a command within the stage's time, and returns what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables, start_new_session=True)
        try:
            ending = f"exit status {status}" if (status := process.wait(stage.seconds_left())) else ""
        except subprocess.TimeoutExpired:
            ending = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if ending or "self-check failed" in output:
        raise Failure(f"{output[-20_000:]}\n{Path(command[0]).name}: {ending or 'a self-check failed'}")
    return output


def run_tests(stage: Stage, command: Command, **variables: str) -> str:
    passed = re.findall(r"test result: ok\. ([1-9]\d*) passed", call(stage, command, **variables))
    if not passed:
        raise Failure("no test ran")
    return f"{passed[-1]} passed"


def cuda_tests(stage: Stage, filters: list[str], wrapper: Command) -> str:
    tests: Command = [BUNDLE / "bin/cuda", "--test-threads=4"]
    listed = call(stage, [*tests, "--list"])
    if stale := [name for name in filters if name not in listed]:
        raise Failure(f"no test is named {stale[0]}")
    return run_tests(stage, [*wrapper, *tests, *(DRY_RUN_TESTS if stage.dry_run else filters)])


def sanitized(stage: Stage, tool: str) -> str:
    if stage.dry_run:
        return f"{cuda_tests(stage, SANITIZED[tool], [])}, without the sanitizer"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None:
        raise Failure("compute-sanitizer is not installed")
    # The tests provoke errors of the driver on purpose, and their children run on the simulator.
    flags = ["--tool", tool, "--error-exitcode=1", "--report-api-errors=no", "--target-processes=application-only"]
    return cuda_tests(stage, SANITIZED[tool], [sanitizer, *flags])


def architecture(stage: Stage) -> str:
    return re.findall(r"\bsm_\d+", stage.machine["gpu"])[0]


def triton_cases(stage: Stage) -> str:
    """On hardware, these show that the simulator's tests expect what a GPU gives."""
    folder, own = stage.scratch / "triton", int(architecture(stage).removeprefix("sm_"))
    with tarfile.open(BUNDLE / "triton-cases.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    for case in list(folder.glob("*/*/case.json")):
        target = json.loads(case.read_text())["target"].removeprefix("sm_")
        if not (target == f"{own}a" or target.isdigit() and int(target) <= own):
            shutil.rmtree(case.parent)
    folders = os.pathsep.join(map(str, folder.iterdir()))
    output = call(stage, [BUNDLE / "bin/triton", "--ignored", "--nocapture"], PTX_CASES=folders)
    return re.findall(r"\d+ of \d+ cases pass", output)[0]


def exports(stage: Stage) -> str:
    """Exports a model and a fused kernel, builds each with CMake, and runs its self-test."""
    outcomes = []
    for name, case in cases.exported(stage.dry_run).items():
        model, folder = stage.scratch / f"{name}.onnx", stage.scratch / name
        engines.export(case, model)
        flags = ["--target", architecture(stage), "--precision", "f16", "--prefix", name]
        call(stage, [BUNDLE / "bin/fusegraph", "export", model, *flags, "--output", folder])
        call(stage, ["cmake", "-S", folder, "-B", folder / "build"])
        call(stage, ["cmake", "--build", folder / "build"])
        outcomes.append(call(stage, [folder / f"build/{name}_test", folder]).splitlines()[-1])
    return "; ".join(outcomes)


def attempt(name: str, step: Callable[[], str]) -> Result:
    start = time.perf_counter()
    try:
        is_ok, output = True, step()
    except Exception as failure:  # noqa: BLE001
        is_ok, output = False, str(failure) if isinstance(failure, Failure) else repr(failure)
    return {"name": name, "ok": is_ok, "seconds": time.perf_counter() - start, "output": output}


def run(stage: Stage) -> None:
    steps: dict[str, Callable[[], str]] = {
        "cuda_tests": partial(cuda_tests, stage, [], []),
        "random_graphs": partial(
            run_tests, stage, [BUNDLE / "bin/random", "cuda"], RANDOM_SEEDS="0..3" if stage.dry_run else "0..200"
        ),
        "triton_cases": partial(triton_cases, stage),
        "exports": partial(exports, stage),
        **{tool: partial(sanitized, stage, tool) for tool in SANITIZED},
    }
    with ThreadPoolExecutor(stage.jobs) as pool:
        for done in as_completed(pool.submit(attempt, *step) for step in steps.items() if stage.wants(step[0])):
            result = done.result()
            stage.record(result, f"{result['seconds']:.0f} s, {result['output'].splitlines()[-1]}")
