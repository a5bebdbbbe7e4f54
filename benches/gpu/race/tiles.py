"""The stage `tiles`: every legal tile of each matmul shape, beside cuBLAS."""

from __future__ import annotations

import os
import re
from functools import partial

import engines
from cases import CASES
from heat import Heat
from job import Failure, Job, Priority, Result, log_path, report
from settings import Settings

TILE = "FUSEGRAPH_CUDA_TILE"
# Tuning takes the best of this many.
TIMED_RUNS = 5
# One shape in this many comes before the spare work.
SAMPLE_STEP = 5


def timed_tiles(log: str) -> list[Result]:
    """The tiles of the last tuning in a log, the default first."""
    lines = re.findall(r"tile (\S+) takes ([\d.]+) us(?:, estimated at (\d+) cycles)?", log)
    # Each tile is timed once while it is compiled, and then again on an idle GPU.
    latest = {tile: (float(us), int(cycles) if cycles else None) for tile, us, cycles in lines}
    return [{"tile": tile, "us": us, "estimated_cycles": cycles} for tile, (us, cycles) in latest.items()]


def sweep(settings: Settings, name: str) -> None:
    os.environ[TILE] = "all"
    heat = Heat(settings, name, CASES["shapes"][name])
    heat.enter_eager()
    heat.enter_fusegraph()
    heat.enter_fusegraph("best tile", tune=True)
    tiles = timed_tiles(log_path().read_text(errors="replace"))
    if not tiles:
        raise Failure("tuning timed no tile")
    report(tiles=tiles)
    cublas = engines.pytorch(heat.case, heat.device)
    cublas.run()
    heat.take_turn("time cuBLAS as a tile")
    report(cublas_us=1e3 * min(heat.timer.launch_ms(cublas.run) for _ in range(TIMED_RUNS)))
    heat.time_calls()
    heat.time_kernels()


def jobs(settings: Settings) -> list[Job]:
    priorities = [Priority.SECOND_TIER] + [Priority.SPARE] * (SAMPLE_STEP - 1)
    return [
        Job("tiles", name, priorities[number % SAMPLE_STEP], partial(sweep, settings, name), uses_torch=True)
        for number, name in enumerate(CASES["shapes"])
    ]
