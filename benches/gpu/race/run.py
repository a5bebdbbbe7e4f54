#!/usr/bin/env python3
"""Check fusegraph on this machine's GPU, and race it against PyTorch. Exits 1 if anything is wrong or fails.

Run it in the folder that benches/gpu/bundle makes. It needs PyTorch, torchvision, transformers, onnx and
onnxscript. docs/gpu-race.md describes the stages, the method and the results.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import features
from job import Job
from report import CUT_SHORT, FAILED, Report, label
from settings import ARCHIVE, BUNDLE, FUSEGRAPH, Settings
from supervisor import Supervisor

STAGES = ("check", "models", "kernels", "tests", "shapes", "targets", "exports", "tiles", "sanitizer")
RACE_SECONDS, DRY_RUN_SECONDS = 520, 1800
# Each job is forked from this process, and so starts with these imported.
PRELOADED = (
    "correctness",
    "speed",
    "tiles",
    "torchvision.models",
    "onnxscript.optimizer",
    "onnxscript.function_libs.torch_lib.ops",
    "transformers.modeling_utils",
)


def parse_arguments() -> argparse.Namespace:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="stage", help=f"of {', '.join(STAGES)} [default: all]")
    add("--output", type=folder, default="results", metavar="FOLDER", help="for the results [default: results]")
    add("--only", action="append", default=[], metavar="TEXT", help="run the jobs with this in their STAGE/NAME")
    add("--list", action="store_true", help="print the jobs in the order that they start, and run none")
    add("--no-check", action="store_true", help="leave out the stage `check`, which otherwise comes before any other")
    add("--templates", type=folder, metavar="FOLDER", help="use these .cuh files, such as the bundle's `templates`")
    add("--tile", metavar="NAME", help="make each kernel that can use this tile use it, such as tma-128x256")
    add("--tune", action="store_true", help="let fusegraph tune its kernels")
    add("--keep", type=folder, metavar="FOLDER", help="keep each case's model and inputs here")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many run at once [default: the cores]")
    add("--seconds", type=float, help=f"when the race gives up what is left [default: {RACE_SECONDS}]")
    add("--patience", type=float, help="multiplies each step's time limit [default: 1, and 2 in a dry run]")
    add("--dry-run", action="store_true", help="a sample at tiny sizes on the simulator, with planted failures")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}: choose from {', '.join(STAGES)}")
    for option in ("jobs", "seconds", "patience"):
        if (value := getattr(args, option)) is not None and not value > 0:
            parser.error(f"--{option} must be more than 0")
    if args.templates and not any(args.templates.glob("*/*.cuh")):
        parser.error(f"{args.templates} has no template, such as mma/tma.cuh")
    if not ARCHIVE.is_file():
        parser.error("this is not in a bundle: make one with benches/gpu/bundle")
    return args


def set_environment(args: argparse.Namespace, scratch: Path) -> None:
    """Sets what every process of the race inherits."""
    os.environ.update(PREBUILT_GPUSIM=str(BUNDLE / "simulator"), HF_HUB_OFFLINE="1")
    # Asking PyTorch whether there is a GPU would otherwise start CUDA, which a forked child then cannot use.
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1")
    # The cores are already shared out among jobs.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    for variable in ("FUSEGRAPH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(scratch / variable.lower())
    overrides = {"FUSEGRAPH_CUDA_TEMPLATES": args.templates, "FUSEGRAPH_CUDA_TILE": args.tile}
    os.environ.update({variable: str(value) for variable, value in overrides.items() if value})
    wheels = [file for entry in sys.path for file in sorted(Path(entry).glob("nvidia/*/lib/libnvrtc.so.*"))]
    if wheels:
        os.environ.setdefault("FUSEGRAPH_NVRTC", str(wheels[0].resolve()))
    if not args.dry_run:
        os.environ.pop("GPUSIM_ARCH", None)


def enter_simulator() -> None:
    """The loader reads its path only as a process starts, so this starts the script again."""
    libraries, simulator = os.environ.get("LD_LIBRARY_PATH", ""), str(BUNDLE / "simulator")
    os.environ.setdefault("GPUSIM_ARCH", "sm_90")
    if libraries.split(os.pathsep)[0] != simulator:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [simulator, libraries]))
        os.execv(sys.executable, sys.orig_argv)


def describe_machine() -> dict[str, str]:
    devices = subprocess.run([FUSEGRAPH, "devices"], capture_output=True, text=True, check=False, timeout=60)
    gpu = next((line for line in devices.stdout.splitlines() if line.startswith("cuda:0")), None)
    if gpu is None:
        sys.exit(f"fusegraph finds no GPU; --dry-run needs none.\n{devices.stdout}{devices.stderr}")
    return {
        "gpu": gpu.removeprefix("cuda:0").strip(),
        "fusegraph": (BUNDLE / "commit").read_text().strip(),
        **{package: version(package) for package in ("torch", "torchvision", "transformers", "onnx", "onnxscript")},
    }


def start_cuda(settings: Settings) -> None:
    import timing

    timer = timing.Timer(settings.dry_run)
    timer.spin()
    timer.synchronize()


def may_fork(settings: Settings) -> bool:
    """Whether a forked child can use CUDA, which it cannot if an import has started it here."""
    child = multiprocessing.get_context("fork").Process(target=start_cuda, args=(settings,))
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def choose_jobs(args: argparse.Namespace, settings: Settings, scratch: Path) -> list[Job]:
    # PyTorch is imported only now, with the environment set.
    import correctness
    import dry_run
    import speed
    import tiles

    jobs = [*speed.jobs(settings), *correctness.jobs(settings), *tiles.jobs(settings)]
    if is_rehearsal(args):
        return dry_run.sample(jobs, scratch)
    jobs = [job for job in jobs if job.stage in (args.stages or STAGES)]
    jobs = [job for job in jobs if any(text in job.label for text in args.only or [""])]
    if not jobs and args.stages != ["check"]:
        sys.exit("--only matches nothing")
    return jobs


def is_rehearsal(args: argparse.Namespace) -> bool:
    """Whether this is the whole dry run, with its planted failures."""
    return args.dry_run and not args.stages and not args.only


def race(args: argparse.Namespace, settings: Settings, supervisor: Supervisor, report: Report) -> None:
    if not args.no_check:
        supervisor.submit([features.job(settings)])
        supervisor.launch()
    # The check runs meanwhile.
    for module in PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    jobs = choose_jobs(args, settings, supervisor.scratch)
    supervisor.may_fork = may_fork(settings)
    supervisor.drain()

    import correctness

    features.disable_failed(report.results.get("check/features", {}))
    report.note(disabled=sorted(features.disabled()), forks=supervisor.may_fork)
    if features.disabled():
        print(f"{features.DISABLE}={os.environ[features.DISABLE]}", flush=True)
    for job in jobs:
        if correctness.needs_disabled_feature(job):
            report.record({"stage": job.stage, "name": job.name, "status": "disabled"})
        else:
            supervisor.submit([job])
    supervisor.drain()


def conclude(args: argparse.Namespace, report: Report) -> None:
    """Prints the totals last, where they are seen if only the end of the output is kept, and exits."""
    report.write_summary()
    print("", *report.totals(), sep="\n")
    for status in (*CUT_SHORT, *FAILED):
        if names := [label(result) for result in report.having(status)]:
            print(f"{status}: {', '.join(names[:20])}{f' and {len(names) - 20} more' if names[20:] else ''}")
    print(f"See {args.output / 'summary.md'}", flush=True)
    if not is_rehearsal(args):
        sys.exit(1 if report.having(*FAILED) or not report.having("ok") else 0)
    import dry_run

    if faults := dry_run.faults(report):
        sys.exit("The dry run failed:\n" + "\n".join(faults))
    print("The dry run passed: each planted failure lost one case, and was named. Its times mean nothing.")


def main() -> None:
    start, args = time.monotonic(), parse_arguments()
    if not FUSEGRAPH.is_file():
        shutil.unpack_archive(ARCHIVE, BUNDLE)
    if args.dry_run:
        enter_simulator()
    # Jobs have process groups of their own, so only this process can end them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        set_environment(args, scratch)
        machine = describe_machine()
        settings = Settings(re.findall(r"\bsm_\d+", machine["gpu"])[0], args.dry_run, args.tune, args.keep)
        if args.list:
            jobs = sorted(choose_jobs(args, settings, scratch), key=lambda job: job.priority)
            print(*(job.label for job in jobs), sep="\n")
            return
        report = Report(args.output, machine | {"arguments": " ".join(sys.argv[1:])})
        deadline = start + (args.seconds or (DRY_RUN_SECONDS if args.dry_run else RACE_SECONDS))
        patience = args.patience or (2 if args.dry_run else 1)
        with contextlib.closing(Supervisor(scratch, args.jobs, deadline, patience, report.record)) as supervisor:
            race(args, settings, supervisor, report)
        report.note(seconds=round(time.monotonic() - start))
    conclude(args, report)


if __name__ == "__main__":
    main()
