"""The dry run: a sample of each stage, and planted failures that must each lose one case and no more."""

from __future__ import annotations

import doctest
from dataclasses import dataclass, field
from pathlib import Path

import timing
from job import Job
from report import Report, label
from settings import BUNDLE

# What runs when no `--only` is given, beside the cases of `PLANTS`.
SAMPLE = (
    "models/minilm_batch_1",
    "models/llama_1b_decode",
    "kernels/int4_1_rows",
    "kernels/matmul_4096_bf16",
    "kernels/matmul_4096_tf32",
    "kernels/matmul_bias_residual",
    "kernels/layer_norm_768",
    "tests/pointwise::views_are_right_whether_or_not_they_are_aligned",
    "tests/random_graphs_from_0",
    "shapes/1024x768x3072",
    "tiles/4096x4096x4096",
    "targets/matmul_f16_sm_80",
    "targets/matmul_f16_sm_75",
    "exports/block",
    "sanitizer/memcheck/pointwise::views_are_right_whether_or_not_they_are_aligned",
)
# Every reduction among threads calls `__shfl_xor_sync`, in this template.
TEMPLATE = "reduce/group.cuh"
HANG = """
template <class T> DEVICE T hang(T value) {
    while (true) asm volatile("nanosleep.u32 1000;");
    return value;
}
#define __shfl_xor_sync(mask, value, distance) hang(value)
"""


@dataclass
class Plant:
    # The job that it loses.
    label: str
    # How that must end, the step that must be named, and words that the captured output must have.
    status: str
    step: str
    words: str
    # What goes before the template's own text.
    prelude: str = ""
    variables: dict[str, str] = field(default_factory=dict)


PLANTS = (
    # The simulator would otherwise stop the hang itself.
    Plant("kernels/softmax_1024", "timed out", "fusegraph: first runs", "", HANG, {"GPUSIM_STEP_LIMIT": str(2**62)}),
    # The four first runs pass, so the fault comes while every other job is suspended.
    Plant("kernels/bias_gelu", "failed", "time calls", "LAUNCH_FAILED", variables={"GPUSIM_FAIL_LAUNCH": "5"}),
    Plant("kernels/column_sum", "failed", "fusegraph: compile", "a planted error", '#error "a planted error"\n'),
)


def sample(jobs: list[Job], scratch: Path) -> list[Job]:
    """The dry run's jobs, with the failures planted in those that come first."""
    by_label = {job.label: job for job in jobs}
    for number, plant in enumerate(PLANTS):
        by_label[plant.label].variables |= plant.variables
        if plant.prelude:
            templates = scratch / f"planted-{number}"
            (templates / TEMPLATE).parent.mkdir(parents=True)
            (templates / TEMPLATE).write_text(plant.prelude + (BUNDLE / "templates" / TEMPLATE).read_text())
            by_label[plant.label].variables["FUSEGRAPH_CUDA_TEMPLATES"] = str(templates)
    return [by_label[name] for name in (*(plant.label for plant in PLANTS), *SAMPLE)]


def faults(report: Report) -> list[str]:
    """What is wrong with the results of `sample`."""
    found, summary = [], (report.folder / "summary.md").read_text()
    for plant in PLANTS:
        result = report.results[plant.label]
        is_named = list(result.get("failures", {})) == [plant.step] and f"## {plant.label}: {plant.status}" in summary
        if not (result["status"] == plant.status and is_named and plant.words in result["output"]):
            found.append(f"{plant.label} should have {plant.status} in the step `{plant.step}`")
    planted = {plant.label for plant in PLANTS}
    for result in report.results.values():
        if label(result) not in planted and result["status"] != "ok":
            found.append(f"{label(result)} should have passed")
    for file, words in (
        ("profiles.jsonl", "time_ms"),
        ("tiles.csv", "4096x4096x4096"),
        ("summary.md", "the best tile"),
    ):
        if words not in (report.folder / file).read_text():
            found.append(f"{file} lacks `{words}`")
    # The simulator has no CUPTI, so only a made-up trace reaches the code that reads one.
    if doctest.testmod(timing).failed:
        found.append("a trace is misread")
    return found
