"""What can be seen of fusegraph's CUDA kernels with no GPU: the compiler's output and the simulator's counters."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIMULATE = ROOT / "tests/gpusim/run"

Command = list[str | Path]
# Whether a part of an item holds, and what was measured.
Finding = tuple[bool, str]


def run(command: Command, **variables: str | Path) -> str:
    """The command's standard output. If it fails, so does the checklist."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT, check=False)
    if done.returncode != 0 or "self-check failed" in done.stderr:
        sys.exit(f"FAIL  {' '.join(map(str, command))}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def tool(name: str) -> Path:
    """A program of the CUDA toolkit, from NVIDIA's wheels or from PATH."""
    folders = [*(Path(entry) / "nvidia/cu13/bin" for entry in sys.path), *map(Path, os.get_exec_path())]
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    sys.exit(f"{name} was not found: pip install --requirement benches/gpu/requirements.txt")


@dataclass
class Unit:
    """A translation unit as NVRTC compiled it."""

    cubin: bytes
    ptx: str
    log: str

    @staticmethod
    def read_all(cache: Path) -> list[Unit]:
        """The entries of a kernel cache: each is a checksum, and three parts after their lengths."""
        units = []
        for entry in sorted(cache.glob("*.kernels")):
            rest, parts = entry.read_bytes()[32:], []
            for _ in range(3):
                end = 8 + int.from_bytes(rest[:8], "little")
                parts.append(rest[8:end])
                rest = rest[end:]
            units.append(Unit(parts[0], parts[1].decode(), parts[2].decode()))
        if not units:
            sys.exit(f"nothing was compiled into {cache}")
        return units

    def sass(self) -> dict[str, str]:
        """The machine code of each kernel, by its name."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            listing = run([tool("cuobjdump"), "--dump-sass", file.name], NVDISASM_PATH=tool("nvdisasm").parent)
        _, *pieces = re.split(r"Function : (\w+)", listing)
        return dict(zip(pieces[::2], pieces[1::2]))


def counters(command: Command, **variables: str | Path) -> dict[str, Counter[str]]:
    """The simulator's counters for a command, summed over the launches of each kernel."""
    totals: dict[str, Counter[str]] = {}
    with tempfile.NamedTemporaryFile("r") as file:
        run(command, GPUSIM_COUNTERS=file.name, **variables)
        for launch in map(json.loads, file):
            counts = {name: value for name, value in launch.items() if isinstance(value, int)}
            totals.setdefault(launch["kernel"], Counter()).update(counts)
    return totals


@dataclass
class Engine:
    """The `fusegraph` command."""

    path: Path

    def explain(self, model: Path, arch: str, flags: list[str], cache: Path) -> list[dict[str, object]]:
        """Compiles a model's kernels into `cache`, and describes them."""
        command: Command = [self.path, "explain", model, "--device", "cpu", "--target", arch, "--json", *flags]
        return json.loads(run([SIMULATE, *command], FUSEGRAPH_CACHE_DIR=cache))["kernels"]

    def count(self, model: Path, inputs: Path, arch: str, flags: list[str], cache: Path) -> dict[str, Counter[str]]:
        """Runs a model once on the simulator."""
        command: Command = [self.path, "run", model, "--input", inputs, "--device", "cuda", *flags]
        return counters([SIMULATE, "--arch", arch, *command], FUSEGRAPH_CACHE_DIR=cache)
