#!/usr/bin/env python3
"""Check fusegraph on this machine's GPU, and race it against PyTorch. Exits 1 if anything is wrong or fails.

Run it in the folder that benches/gpu/bundle makes. It needs PyTorch, torchvision, transformers, onnx and
onnxscript. Each stage writes OUTPUT/STAGE.json as it goes.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from report import BUNDLE, Stage

STAGES = ("correctness", "kernels", "models")
STAGE_SECONDS = 460


def set_environment(dry_run: bool) -> None:
    """Sets what every process of the race inherits."""
    os.environ.update(PREBUILT_GPUSIM=str(BUNDLE / "simulator"), HF_HUB_OFFLINE="1")
    wheels = [file for entry in sys.path for file in sorted(Path(entry).glob("nvidia/*/lib/libnvrtc.so.*"))]
    if wheels:
        os.environ.setdefault("FUSEGRAPH_NVRTC", str(wheels[0].resolve()))
    if dry_run:
        libraries = filter(None, [str(BUNDLE / "simulator"), os.environ.get("LD_LIBRARY_PATH")])
        os.environ.update(LD_LIBRARY_PATH=os.pathsep.join(libraries))
        os.environ.setdefault("GPUSIM_ARCH", "sm_90")
    else:
        os.environ.pop("GPUSIM_ARCH", None)


def describe_machine() -> dict[str, str]:
    devices = subprocess.run([BUNDLE / "bin/fusegraph", "devices"], capture_output=True, text=True, check=False)
    gpu = next((line for line in devices.stdout.splitlines() if line.startswith("cuda:0")), None)
    if gpu is None:
        sys.exit(f"fusegraph finds no GPU; --dry-run needs none.\n{devices.stdout}{devices.stderr}")
    return {
        "gpu": gpu.removeprefix("cuda:0").strip(),
        "fusegraph": (BUNDLE / "commit").read_text().strip(),
        **{package: version(package) for package in ("torch", "torchvision", "transformers", "onnx", "onnxscript")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"of {', '.join(STAGES)} [default: all]")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder [default: results]")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="run what has this in its name")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, the simulator, and PyTorch on the CPU")
    parser.add_argument("--tune", action="store_true", help="let fusegraph tune its kernels")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each case's model and inputs here")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile at once")
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="when a stage gives up what is left")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}: choose from {', '.join(STAGES)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not (BUNDLE / "bin").is_dir():
        parser.error("this is not in a bundle: make one with benches/gpu/bundle")

    set_environment(args.dry_run)
    machine = describe_machine()
    args.output.mkdir(parents=True, exist_ok=True)
    # PyTorch is imported only now, with the environment set.
    import correctness
    import speed

    results = []
    for name in args.stages or STAGES:
        print(f"== {name} on {machine['gpu']}{'; the times mean nothing' if args.dry_run else ''}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            # Every compile time is a cold one.
            for variable in ("FUSEGRAPH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
                os.environ[variable] = str(Path(scratch) / variable.lower())
            deadline = time.monotonic() + args.seconds
            folders = args.output, Path(scratch), args.keep or Path(scratch)
            stage = Stage(name, *folders, args.dry_run, args.tune, args.jobs, args.only, deadline, machine)
            (correctness if name == "correctness" else speed).run(stage)
        results += stage.results
    failed = [result["name"] for result in results if not result["ok"]]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0 if results else "--only matches nothing")


if __name__ == "__main__":
    main()
