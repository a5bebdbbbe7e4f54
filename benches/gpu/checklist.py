#!/usr/bin/env python3
"""Check what can be known of the CUDA kernels' speed with no GPU. Exits 1 if an item fails.

It needs the packages of benches/gpu/requirements.txt, a built `fusegraph`, and the folder of models
that tests/conformance/make_models.py writes.
"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import main_loops
import numpy as np
import onnx
from probes import ROOT, SIMULATE, Command, Engine, Finding, Unit, run

MEMORY_BOUND = ("pointwise", "rows")
MOST_TRAFFIC = 1.05
SECTOR_BYTES = 32
MOST_SECONDS = {"cold": 10.0, "cached": 1.0}


def triton(_: argparse.Namespace) -> Iterator[Finding]:
    """The simulator passes Triton's cases"""
    for passed, cases in re.findall(r"(\d+) of (\d+) cases pass", run([ROOT / "tests/gpusim/ptx-cases"])):
        yield passed == cases, f"{passed} of {cases} cases pass"


def answers(args: argparse.Namespace) -> Iterator[Finding]:
    """resnet18 and minilm are right on sm_90 in 16 bits, however late asynchronous work ends"""
    check: Command = [sys.executable, ROOT / "tests/conformance/check.py", "--bin", args.bin, "--jobs", "1"]
    for model, precision, completion in itertools.product(("resnet18", "minilm"), ("f16", "bf16"), ("early", "late")):
        flags = ["--", "--device", "cuda", "--precision", precision]
        tally = run([SIMULATE, "--arch", "sm_90", *check, args.models / model, *flags], GPUSIM_ASYNC=completion)
        yield " 0 wrong" in tally, f"{model} in {precision}, {completion}: {tally.strip()}"


def sizes(model: Path) -> list[list[str]]:
    """Flags for the model as it is and, if it has named sizes, for a batch of 1 and of 64."""
    ports = onnx.load(model, load_external_data=False).graph.input
    shapes = [port.type.tensor_type.shape.dim for port in ports]
    names = {size.dim_param: axis for shape in shapes for axis, size in enumerate(shape) if size.dim_param}
    pinned = [[f"--dim={name}={128 if axis else batch}" for name, axis in names.items()] for batch in (1, 64)]
    return [[], *pinned] if names else [[]]


def spills(args: argparse.Namespace) -> Iterator[Finding]:
    """No kernel of any model spills, has its wgmma serialised, or has its setmaxnreg ignored"""
    models = sorted(args.models.glob(f"{args.only}/model.onnx"))
    for model, arch, precision in itertools.product(models, args.arch, args.precision):
        with tempfile.TemporaryDirectory() as cache:
            for flags in sizes(model):
                Engine(args.bin).explain(model, arch, ["--precision", precision, *flags], Path(cache))
            log = "".join(unit.log for unit in Unit.read_all(Path(cache)))
        frames = re.findall(r"Function properties for (\w+)\n.*?(\d+) bytes spill stores", log)
        faults = [f"{kernel} spills {size} bytes" for kernel, size in frames if size != "0"]
        faults += re.findall(r".*(?:wgmma.* serialized|C7508|setmaxnreg.* ignored).*", log)
        registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
        summary = f"{model.parent.name} on {arch} in {precision}: {len(frames)} kernels, at most {registers} registers"
        yield bool(frames) and not faults, "\n      ".join([summary, *faults])


def machine_code(engine: Engine, model: Path, arch: str, flags: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as cache:
        engine.explain(model, arch, flags, Path(cache))
        return {name: code for unit in Unit.read_all(Path(cache)) for name, code in unit.sass().items()}


def sass(args: argparse.Namespace) -> Iterator[Finding]:
    """Products on sm_90 use HGMMA, and pointwise and rows use 128-bit loads and stores"""
    for problem in (main_loops.matmul, main_loops.conv, main_loops.attention):
        with tempfile.TemporaryDirectory() as folder:
            model, _ = problem(main_loops.DEPTHS[0]).save(Path(folder))
            code = machine_code(Engine(args.bin), model, "sm_90", ["--precision", "f16"])
        count = sum(listing.count("HGMMA") for listing in code.values())
        yield count > 0, f"{problem.__name__}: {count} HGMMA"
    for name, arch in itertools.product(MEMORY_BOUND, args.arch):
        code = machine_code(Engine(args.bin), args.models / name / "model.onnx", arch, [])
        accesses = Counter(re.findall(r"\b(?:LDG|STG)\.\S+", "".join(code.values())))
        is_wide = bool(accesses) and all(".128" in access for access in accesses)
        yield is_wide, f"{name} on {arch}: " + ", ".join(f"{count} {access}" for access, count in accesses.items())


def traffic(args: argparse.Namespace) -> Iterator[Finding]:
    """pointwise and rows move little more than their inputs and outputs, in whole sectors"""
    for name, arch in itertools.product(MEMORY_BOUND, args.arch):
        folder = args.models / name
        with tempfile.TemporaryDirectory() as cache:
            kernels = Engine(args.bin).count(folder / "model.onnx", folder / "input.npz", arch, [], Path(cache))
        counts: Counter[str] = sum(kernels.values(), Counter())
        arrays = [array for file in ("input.npz", "expected.npz") for array in np.load(folder / file).values()]
        least = sum(array.nbytes for array in arrays)
        moved = (counts["unique_load_bytes"] + counts["unique_store_bytes"]) / least
        yield moved <= MOST_TRAFFIC, f"{name} on {arch}: launches touch {moved:.3f}x the inputs and outputs"
        # A vector that is broadcast down the rows is asked for in each, and comes from the cache.
        asked = counts["global_load_bytes"] + counts["global_store_bytes"]
        once_per_point = asked / (len(arrays) * max(array.nbytes for array in arrays))
        detail = f"threads ask for {asked / least:.3f}x, or {once_per_point:.3f}x each operand once per point"
        yield once_per_point <= MOST_TRAFFIC, f"{name} on {arch}: {detail}"
        used = asked / (SECTOR_BYTES * counts["global_sectors"])
        yield used == 1, f"{name} on {arch}: requests use {used:.1%} of their sectors"


def loops(args: argparse.Namespace) -> Iterator[Finding]:
    """Main loops have no bank conflicts, and no more instructions than Triton's"""
    for arch in args.arch:
        yield from main_loops.findings(Engine(args.bin), arch)


def compile_time(args: argparse.Namespace) -> Iterator[Finding]:
    """resnet50 compiles for sm_90 in time, on two cores that should be idle"""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    nvrtc = run([SIMULATE, "sh", "-c", 'printf %s "$FUSEGRAPH_NVRTC"'])
    command: Command = [args.bin, "explain", args.models / "resnet50/model.onnx", "--device=cpu", "--target=sm_90"]
    for precision in args.precision:
        with tempfile.TemporaryDirectory() as cache:
            for state, most in MOST_SECONDS.items():
                start = time.perf_counter()
                run([*command, "--precision", precision], FUSEGRAPH_CACHE_DIR=cache, FUSEGRAPH_NVRTC=nvrtc)
                seconds = time.perf_counter() - start
                yield seconds < most, f"{precision}, {state}: {seconds:.2f} s for the whole command, of {most:.0f}"
    os.sched_setaffinity(0, cores)


ITEMS = {item.__name__: item for item in (triton, answers, spills, sass, traffic, loops, compile_time)}


def main() -> None:
    listing = "\n".join(f"  {name:14}{item.__doc__}" for name, item in ITEMS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"items:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=lambda text: Path(text).resolve(), help="a folder with a folder for each model")
    parser.add_argument("items", nargs="*", metavar="item", help="what to check [default: all]")
    parser.add_argument("--bin", type=lambda text: Path(text).resolve(), default=ROOT / "target/release/fusegraph")
    parser.add_argument("--arch", nargs="+", default=["sm_80", "sm_90"], help="for items that name none")
    parser.add_argument("--precision", nargs="+", default=["f32", "f16"], help="for spills and compile_time")
    parser.add_argument("--only", default="*", metavar="GLOB", help="the models to look for spills in")
    args = parser.parse_args()
    if unknown := set(args.items) - set(ITEMS):
        parser.error(f"there is no item {min(unknown)}: choose from {', '.join(ITEMS)}")
    if not args.bin.is_file():
        parser.error(f"there is no {args.bin}: build it, or give --bin")

    failed = []
    for name in args.items or ITEMS:
        print(f"== {ITEMS[name].__doc__}", flush=True)
        verdicts = []
        for holds, measured in ITEMS[name](args):
            print("ok   " if holds else "FAIL ", measured, flush=True)
            verdicts.append(holds)
        if not verdicts:
            print("FAIL  there was nothing to check")
        if not (verdicts and all(verdicts)):
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
