"""The results' folder. Its four files are brought up to date as each job ends."""

from __future__ import annotations

import csv
import json
import statistics
from collections import Counter
from pathlib import Path

from job import Result

FAILED = ("failed", "timed out")
# The race ended before these did.
CUT_SHORT = ("unfinished", "left out")
TILE_COLUMNS = ["shape", "tile", "us", "estimated_cycles", "cublas_us", "is_default"]


def label(result: Result) -> str:
    return f"{result['stage']}/{result['name']}"


def ratio(result: Result, engine: str) -> float | None:
    """The fastest peer's time over this engine's, on the case's clock."""
    return result.get("engines", {}).get(engine, {}).get(f"{result.get('clock')}_ratio")


def describe(result: Result) -> str:
    """A result in one line."""
    parts = [result["summary"]] if "summary" in result else []
    clock = result.get("clock")
    for engine, measured in result.get("engines", {}).items():
        if f"{clock}_ms" in measured:
            rates = {"tflops": "TFLOP/s", "gb_per_second": "GB/s"}
            rate = "".join(f" ({measured[key]:.0f} {unit})" for key, unit in rates.items() if key in measured)
            speed = f" {times:.2f}x" if (times := ratio(result, engine)) else ""
            parts.append(f"{engine} {measured[f'{clock}_ms']:.4f} ms{rate}{speed}")
    if clock == "call":
        parts.append("whole calls")
    if tiles := result.get("tiles"):
        parts.append(
            f"{len(tiles)} tiles, default {tiles[0]['tile']}, best {min(tiles, key=lambda t: t['us'])['tile']}"
        )
    if result.get("gpu_was_busy"):
        parts.append("THE GPU WAS BUSY")
    parts += [f"{what}: {str(why).strip().partition(chr(10))[0]}" for what, why in result.get("failures", {}).items()]
    return "; ".join(parts)


class Report:
    def __init__(self, folder: Path, header: Result) -> None:
        """`header` describes the machine and the options."""
        self.folder, self.header = folder, header
        # The result that counts for each job, by its label.
        self.results: dict[str, Result] = {}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.jsonl").write_text("")
        (folder / "profiles.jsonl").write_text("")
        self.write_summary()

    def append(self, file: str, line: Result) -> None:
        with (self.folder / file).open("a") as lines:
            lines.write(json.dumps(line) + "\n")

    def note(self, **fields: object) -> None:
        """Adds to the header, and writes it as a line of the results."""
        self.header |= fields
        self.append("results.jsonl", {"stage": "race", **self.header})

    def record(self, result: Result) -> None:
        # A second try that was cut short does not replace the first.
        if result["status"] in CUT_SHORT and label(result) in self.results:
            return
        if "profile" in result:
            self.append("profiles.jsonl", {"name": result["name"], **result.pop("profile")})
        self.append("results.jsonl", result)
        self.results[label(result)] = result
        if result["status"] != "left out":
            print(f"{result['status']:10} {label(result):40} {describe(result)}", flush=True)
            self.write_summary()

    def having(self, *statuses: str) -> list[Result]:
        return [result for result in self.results.values() if result["status"] in statuses]

    def means(self) -> list[str]:
        """Geometric means against cuBLAS. Times on different clocks, or on a busy GPU, are not mixed."""
        lines = []
        for stage, engine, tile in (
            ("shapes", "fusegraph", "default"),
            ("tiles", "fusegraph", "default"),
            ("tiles", "best tile", "best"),
        ):
            timed = [r for r in self.having("ok") if r["stage"] == stage and not r.get("gpu_was_busy")]
            for clock in ("device", "call"):
                if ratios := [times for r in timed if r.get("clock") == clock and (times := ratio(r, engine))]:
                    mean = statistics.geometric_mean(ratios)
                    lines.append(f"{stage}: the {tile} tile has {mean:.1%} of cuBLAS's speed, by {clock} time, "
                                 f"in geometric mean over {len(ratios)} shapes")  # fmt: skip
        return lines

    def totals(self) -> list[str]:
        counts = Counter(result["status"] for result in self.results.values())
        return [", ".join(f"{count} {status}" for status, count in sorted(counts.items())), *self.means()]

    def write_summary(self) -> None:
        lines = ["# The GPU race", "", *(f"- {key}: {value}" for key, value in self.header.items()), ""]
        lines += [f"- {line}" for line in self.totals() if line]
        for result in self.having(*FAILED):
            lines += ["", f"## {label(result)}: {result['status']}", "", describe(result), ""]
            lines += ["````", result["output"].strip(), "````"]
        for stage in dict.fromkeys(result["stage"] for result in self.results.values()):
            lines += ["", f"## {stage}", "", "| name | status | result |", "| --- | --- | --- |"]
            results = [result for result in self.results.values() if result["stage"] == stage]
            lines += [f"| {result['name']} | {result['status']} | {describe(result)} |" for result in results]
        partial = self.folder / "summary.partial"
        partial.write_text("\n".join(lines) + "\n")
        partial.replace(self.folder / "summary.md")

        with partial.open("w", newline="") as file:
            table = csv.DictWriter(file, TILE_COLUMNS)
            table.writeheader()
            for result in self.results.values():
                shape = {"shape": result["name"], "cublas_us": result.get("cublas_us")}
                table.writerows(shape | tile | {"is_default": not n} for n, tile in enumerate(result.get("tiles", [])))
        partial.replace(self.folder / "tiles.csv")
