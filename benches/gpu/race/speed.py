"""The stages `models`, `kernels` and `shapes`: fusegraph's time beside PyTorch's."""

from __future__ import annotations

import json
from functools import partial

from cases import CASES
from heat import Heat
from job import Command, Gpu, Job, Priority, call, report, step
from settings import FUSEGRAPH, Settings

PROFILED_RUNS = 5


def profile(heat: Heat) -> None:
    model = heat.request.get("model", heat.folder / "step.fgp")
    command: Command = [FUSEGRAPH, "bench", str(model), "--input", heat.inputs[0].path, "--device=cuda"]
    command += ["--precision", heat.case.precision, *(["--tune"] if heat.settings.tune else [])]
    runs = 1 if heat.settings.dry_run else PROFILED_RUNS
    step("profile", 60, Gpu.EXCLUSIVE)
    report(profile=json.loads(call([*command, f"--runs={runs}", "--profile", "--json"])))


def race_model(settings: Settings, name: str) -> None:
    heat = Heat(settings, name, CASES["models"][name], is_model=True)
    heat.enter_eager()
    heat.enter_fusegraph(tune=settings.tune, save=str(heat.folder / "step.fgp") if heat.case.training else None)
    # `torch.compile` may outlast the race, and these figures are then all that there is.
    heat.time_calls()
    profile(heat)
    if heat.enter_torch_compile():
        heat.time_calls()
    heat.time_kernels()


def race_kernel(settings: Settings, stage: str, name: str) -> None:
    heat = Heat(settings, name, CASES[stage][name])
    heat.enter_eager()
    heat.enter_fusegraph(tune=settings.tune)
    if heat.case.is_fusible:
        heat.enter_torch_compile()
    heat.time_calls()
    heat.time_kernels()


def jobs(settings: Settings) -> list[Job]:
    models = [
        Job("models", name, Priority.MODEL, partial(race_model, settings, name), uses_torch=True)
        for name in CASES["models"]
    ]
    return models + [
        Job(stage, name, priority, partial(race_kernel, settings, stage, name), uses_torch=True)
        for stage, priority in (("kernels", Priority.KERNEL), ("shapes", Priority.SHAPE))
        for name in CASES[stage]
    ]
