"""The stages that time nothing: `tests`, `targets`, `exports` and `sanitizer`."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import engines
import features
import torch
from cases import CASES, Case
from job import Command, Failure, Gpu, Job, Priority, call, report, step
from settings import BUNDLE, FUSEGRAPH, Settings

# These run on the simulator even beside a GPU.
SIMULATED = ("cache::", "containment::", "environment::", "faults::", "tiles::", "traffic::")
# The tests that each of compute-sanitizer's tools watches.
SANITIZED = {
    "memcheck": ("pointwise::views", "pointwise::transposes", "reduce::", "gemm::", "attention::", "tma::"),
    "racecheck": ("pointwise::transposes", "reduce::rows_of_a_fixed", "gemm::convs", "attention::attention_is"),
    "synccheck": ("reduce::rows_of_a_fixed", "tma::", "gemm::convs", "attention::attention_is"),
}
RANDOM_SEEDS, SEEDS_PER_JOB = 200, 25
OLDER_TARGETS = (80, 75)


def run_test(command: Command, seconds: float, gpu: Gpu = Gpu.SHARED, **variables: str) -> None:
    step("test", seconds, gpu)
    # With one thread, a test would run on `main`, and some take their own name from their thread's.
    output = call([*command, "--nocapture", "--test-threads=2"], **variables)
    if not re.search(r"test result: ok\. [1-9]", output):
        raise Failure("no test ran")


def cuda_test(name: str) -> None:
    if name.startswith(SIMULATED):
        # The overrides are meant for the GPU, and these tests assert what the defaults do.
        for variable in [variable for variable in os.environ if variable.startswith("FUSEGRAPH_CUDA_")]:
            del os.environ[variable]
        run_test([BUNDLE / "bin/cuda", "--exact", name], 400, Gpu.UNUSED)
    else:
        run_test([BUNDLE / "bin/cuda", "--exact", name], 150)


def random_graphs(settings: Settings, first: int) -> None:
    count = 2 if settings.dry_run else SEEDS_PER_JOB
    run_test([BUNDLE / "bin/random", "cuda"], 150, RANDOM_SEEDS=f"{first}..{first + count}")


def sanitized(settings: Settings, tool: str, name: str) -> None:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    # The tests provoke errors of the driver on purpose, and their children run on the simulator.
    flags = ["--tool", tool, "--error-exitcode=1", "--report-api-errors=no", "--target-processes=application-only"]
    wrapper: Command = []
    if settings.dry_run:
        report(summary="without the sanitizer")
    elif sanitizer:
        wrapper = [sanitizer, *flags]
    else:
        raise Failure("compute-sanitizer is not installed")
    run_test([*wrapper, BUNDLE / "bin/cuda", "--exact", name], 240)


def generation(settings: Settings) -> int:
    return int(settings.architecture.removeprefix("sm_"))


def triton_cases(settings: Settings) -> None:
    """On hardware, these show that the simulator's tests expect what a GPU gives."""
    folder, own = Path("triton").resolve(), generation(settings)
    with tarfile.open(BUNDLE / "triton-cases.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    for case in list(folder.glob("*/*/case.json")):
        target = json.loads(case.read_text())["target"].removeprefix("sm_")
        if not (target == f"{own}a" or target.isdigit() and int(target) <= own):
            shutil.rmtree(case.parent)
    run_test([BUNDLE / "bin/triton", "--ignored"], 150, PTX_CASES=os.pathsep.join(map(str, folder.iterdir())))


def export(settings: Settings, stage: str, name: str, folder: Path) -> Case:
    step("export", 150, Gpu.UNUSED)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    case = CASES[stage][name](settings.dry_run)
    engines.export(case, folder / "model.onnx")
    return case


def older_target(settings: Settings, name: str, target: str) -> None:
    """Saves a program for an older GPU, and verifies it on this one, whose driver compiles its PTX."""
    folder = settings.folder_for(f"{name}_{target}")
    case = export(settings, "targets", name, folder)
    inputs, program = engines.Inputs(case.inputs, folder / "inputs.safetensors"), folder / "model.fgp"
    step("compile", 150, Gpu.UNUSED)
    flags = ["--target", target, "--precision", case.precision]
    call([FUSEGRAPH, "compile", folder / "model.onnx", *flags, "--output", program])
    step("verify", 150)
    # With no NVRTC, only the saved code can run.
    call([FUSEGRAPH, "verify", program, "--device=cuda", "--input", inputs.path], FUSEGRAPH_NVRTC=str(folder / "none"))


def exported(settings: Settings, name: str) -> None:
    """Exports a model, builds it with CMake, and runs its self-test."""
    folder, source = settings.folder_for(f"{name}_export"), Path("source").resolve()
    export(settings, "exports", name, folder)
    step("build", 150, Gpu.UNUSED)
    flags = ["--target", settings.architecture, "--precision", "f16", "--prefix", name]
    call([FUSEGRAPH, "export", folder / "model.onnx", *flags, "--output", source])
    call(["cmake", "-S", source, "-B", "build"])
    call(["cmake", "--build", "build"])
    step("self-test", 30)
    report(summary=call([f"build/{name}_test", source]).splitlines()[-1])


def test_names() -> list[str]:
    def listed(*flags: str) -> list[str]:
        output = subprocess.run([BUNDLE / "bin/cuda", "--list", *flags], capture_output=True, text=True, check=True)
        return re.findall(r"^(\S+): test$", output.stdout, re.MULTILINE)

    ignored = listed("--ignored")
    return [name for name in listed() if name not in ignored]


def needs_disabled_feature(job: Job) -> bool:
    """Whether it is a test of a feature that is turned off."""
    return bool(re.search(r"\btma::", job.name) and features.disabled() & {"tma", "wgmma", "mma"})


def jobs(settings: Settings) -> list[Job]:
    tests, later = test_names(), Priority.SECOND_TIER
    found = [
        Job("tests", name, Priority.LAST if name.startswith(SIMULATED) else Priority.TEST, partial(cuda_test, name))
        for name in tests
    ]
    for first in range(0, RANDOM_SEEDS, SEEDS_PER_JOB):
        found.append(Job("tests", f"random_graphs_from_{first}", later, partial(random_graphs, settings, first)))
    found.append(Job("tests", "triton_cases", Priority.LAST, partial(triton_cases, settings)))
    for target in (f"sm_{number}" for number in OLDER_TARGETS if number < generation(settings)):
        for name in CASES["targets"]:
            work = partial(older_target, settings, name, target)
            found.append(Job("targets", f"{name}_{target}", later, work, uses_torch=True))
    for name in CASES["exports"]:
        found.append(Job("exports", name, later, partial(exported, settings, name), uses_torch=True))
    for tool, prefixes in SANITIZED.items():
        for name in (name for name in tests if name.startswith(prefixes)):
            found.append(Job("sanitizer", f"{tool}/{name}", Priority.SPARE, partial(sanitized, settings, tool, name)))
    return found
