"""The stage `check`: `fusegraph devices --check`, and the switches that keep later stages off what it fails."""

from __future__ import annotations

import json
import os
import subprocess
from functools import partial

from job import Failure, Job, Priority, Result, report, step
from settings import FUSEGRAPH, Settings

DISABLE = "FUSEGRAPH_CUDA_DISABLE"
FEATURE_SECONDS, STAGE_SECONDS = 20, 150


def check(settings: Settings) -> None:
    # The simulator takes longer than a GPU that works.
    slowness = 6 if settings.dry_run else 1
    step("devices --check", STAGE_SECONDS * slowness)
    command = [str(FUSEGRAPH), "devices", "--check", "--json", f"--seconds={FEATURE_SECONDS * slowness}"]
    features: list[Result] = []
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            print(line, end="", flush=True)
            features.append(json.loads(line))
            failures = {each["feature"]: each["error"] for each in features if each["status"] == "failed"}
            report(features=features, failures=failures, summary=f"{len(features)} features")
    if not features or process.returncode and not failures:
        raise Failure(f"fusegraph ended with status {process.returncode}")


def job(settings: Settings) -> Job:
    return Job("check", "features", Priority.MODEL, partial(check, settings))


def disabled() -> set[str]:
    return {word.strip() for word in os.environ.get(DISABLE, "").split(",")} - {""}


def disable_failed(result: Result) -> None:
    """Turns off, for every later job, what the check's result says has failed."""
    failed = {each["switch"] for each in result.get("features", []) if each["status"] == "failed" and each["switch"]}
    if failed:
        os.environ[DISABLE] = ",".join(sorted(disabled() | failed))
