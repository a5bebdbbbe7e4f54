"""A job is one test or case, in a process of its own. This is its side of the pipe to the supervisor."""

from __future__ import annotations

import enum
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Result = dict[str, Any]
Command = list[str | Path]


class Priority(enum.IntEnum):
    """The order in which jobs start. It is also each one's niceness."""

    MODEL = 0
    KERNEL = 1
    TEST = 2
    SHAPE = 3
    SECOND_TIER = 4
    RETRY = 5
    SPARE = 6
    # What says nothing new about the GPU.
    LAST = 7


class Gpu(enum.Enum):
    """How a step uses the GPU."""

    UNUSED = enum.auto()
    SHARED = enum.auto()
    # Every job in a shared step is suspended meanwhile.
    EXCLUSIVE = enum.auto()


@dataclass
class Step:
    name: str
    # Its time limit, which does not count time spent suspended.
    seconds: float
    gpu: Gpu


@dataclass
class Job:
    stage: str
    name: str
    priority: Priority
    # It fails by raising, or by reporting `failures`.
    work: Callable[[], None]
    variables: dict[str, str] = field(default_factory=dict)
    uses_torch: bool = False

    @property
    def label(self) -> str:
        return f"{self.stage}/{self.name}"


class Failure(Exception):
    """What went wrong, where a traceback would add nothing."""


_pipe: Connection


def step(name: str, seconds: float, gpu: Gpu = Gpu.SHARED) -> None:
    """Ends the job's last step, and returns when the next may begin."""
    _pipe.send(Step(name, seconds, gpu))
    _pipe.recv()


def report(**fields: object) -> None:
    """Adds to the job's result. What was reported survives a later hang or crash."""
    _pipe.send(fields)


def log_path() -> Path:
    """The file that holds all that the job has printed."""
    return Path("output.log")


def call(command: Command, **variables: str) -> str:
    """Runs a command, and returns its standard output. Both streams reach the log as they are written."""
    program, lines = Path(command[0]).name, []
    environment = os.environ | variables
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment, text=True, errors="replace"
    ) as process:
        assert process.stdout
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise Failure(f"{program} ended with status {process.returncode}")
    return "".join(lines)


def describe(error: Exception) -> str:
    """Logs an error in full, and gives its first line."""
    if isinstance(error, Failure):
        print(error, file=sys.stderr, flush=True)
    else:
        traceback.print_exception(error)
    text = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0][:300]


def main(job: Job, folder: Path, pipe: Connection) -> None:
    """The job's process. Its last message is why it failed, or an empty string."""
    global _pipe
    _pipe = pipe
    os.setpgid(0, 0)
    os.nice(job.priority)
    os.chdir(folder)
    os.environ.update(job.variables)
    with log_path().open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        job.work()
        failure = ""
    except Exception as error:  # noqa: BLE001
        failure = describe(error) or "it failed"
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(failure)
    # A library's exit handlers could wait for a GPU that has faulted.
    os._exit(0)
