"""Runs jobs side by side, holds each to its time limits, and gives them turns alone on the GPU.

No job holds a lock. For an exclusive step the supervisor suspends the others with SIGSTOP, and it resumes
them when that step ends, however it ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path

from job import Gpu, Job, Priority, Result, Step, log_path, main

POLL_SECONDS = 0.2
# No job starts with less than this left.
LEAST_SECONDS = 5
# Of a failed job's output, the first and the last this many characters are kept.
OUTPUT_CHARACTERS = 6000


class Running:
    """A job's process group, and what it has reported."""

    def __init__(self, job: Job, scratch: Path, may_fork: bool) -> None:
        self.job, self.folder = job, Path(tempfile.mkdtemp(dir=scratch))
        self.step, self.step_began = Step("start", 120, Gpu.UNUSED), time.monotonic()
        self.is_waiting, self.is_suspended = False, False
        # The seconds that it has run in this step, and in each before it.
        self.used = 0.0
        self.steps: dict[str, float] = {}
        self.fields: Result = {}
        (self.folder / log_path()).touch()
        context = multiprocessing.get_context("fork") if may_fork else multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=main, args=(job, self.folder, theirs))
        self.process.start()
        theirs.close()

    def send_signal(self, number: signal.Signals) -> None:
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def suspend(self, is_suspended: bool) -> None:
        if is_suspended != self.is_suspended:
            self.send_signal(signal.SIGSTOP if is_suspended else signal.SIGCONT)
            self.is_suspended = is_suspended

    def end_step(self) -> None:
        self.steps[self.step.name] = round(self.steps.get(self.step.name, 0) + self.used, 3)
        self.used = 0.0

    def receive(self) -> str | None:
        """Takes one message. If the job has ended, gives why it failed, or an empty string."""
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            return f"its process died with status {self.process.exitcode}"
        if isinstance(message, str):
            return message
        if isinstance(message, Step):
            self.end_step()
            self.step, self.step_began, self.is_waiting = message, time.monotonic(), True
        else:
            self.fields |= message
        return None

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        # It may not have made its group yet.
        self.process.kill()
        self.pipe.close()

    def result(self, status: str, reason: str) -> Result:
        self.end_step()
        result: Result = {"stage": self.job.stage, "name": self.job.name, "status": status, **self.fields}
        failures = result.pop("failures", {}) | ({self.step.name: reason} if reason else {})
        if failures:
            output = (self.folder / log_path()).read_text(errors="replace")
            if len(output) > 2 * OUTPUT_CHARACTERS:
                output = f"{output[:OUTPUT_CHARACTERS]}\n...\n{output[-OUTPUT_CHARACTERS:]}"
            result |= {"failures": failures, "output": output}
        if self.fields.get("failures"):
            result["status"] = "failed"
        return result | {"seconds": round(sum(self.steps.values()), 1), "steps": self.steps}


class Supervisor:
    def __init__(
        self, scratch: Path, slots: int, deadline: float, patience: float, record: Callable[[Result], None]
    ) -> None:
        """`deadline` is on the clock of `time.monotonic`, and `patience` multiplies each step's time limit."""
        self.scratch, self.slots, self.deadline, self.patience, self.record = scratch, slots, deadline, patience, record
        # Whether a forked child can use CUDA. If not, jobs that use PyTorch import it anew.
        self.may_fork = True
        self.queue: list[Job] = []
        self.running: list[Running] = []
        self.exclusive: Running | None = None
        self.last_tick = time.monotonic()

    def submit(self, jobs: list[Job]) -> None:
        self.queue = sorted(self.queue + jobs, key=lambda job: job.priority)

    def advance(self) -> None:
        """Starts what there is room for, and waits a moment for news."""
        while self.queue and len(self.running) < self.slots and self.seconds_left() > LEAST_SECONDS:
            job = self.queue.pop(0)
            self.running.append(Running(job, self.scratch, self.may_fork or not job.uses_torch))
        self.share_gpu()
        # A suspended job may be halfway through a message.
        active = [running for running in self.running if not running.is_suspended]
        ready = wait([running.pipe for running in active], POLL_SECONDS)
        now = time.monotonic()
        elapsed, self.last_tick = now - self.last_tick, now
        for running in active:
            running.used += min(elapsed, now - running.step_began)
            limit = running.step.seconds * self.patience
            if running.pipe in ready:
                if (failure := running.receive()) is not None:
                    self.end(running, "failed" if failure else "ok", failure)
            elif running.used > limit:
                self.end(running, "timed out", f"it did not end in {limit:.0f} s")

    def launch(self) -> None:
        """Lets the jobs that there is room for begin their first steps, and returns while they run."""
        self.advance()
        while any(not running.steps for running in self.running) and self.seconds_left() > 0:
            self.advance()
        self.share_gpu()

    def share_gpu(self) -> None:
        if self.exclusive not in self.running or self.exclusive and self.exclusive.step.gpu is not Gpu.EXCLUSIVE:
            askers = [running for running in self.running if running.step.gpu is Gpu.EXCLUSIVE]
            self.exclusive = min(askers, key=lambda running: running.step_began, default=None)
        for running in self.running:
            running.suspend(self.exclusive not in (None, running) and running.step.gpu is not Gpu.UNUSED)
        for running in self.running:
            if running.is_waiting and not running.is_suspended:
                running.is_waiting = False
                with contextlib.suppress(OSError):
                    running.pipe.send(None)

    def end(self, running: Running, status: str, reason: str) -> None:
        running.kill()
        self.running.remove(running)
        result = running.result(status, reason)
        self.record(result)
        shutil.rmtree(running.folder, ignore_errors=True)
        # Suspending a process does not stop a kernel that it has launched, such as one that hangs.
        if result["status"] == "ok" and result.get("gpu_was_busy") and running.job.priority < Priority.RETRY:
            self.submit([dataclasses.replace(running.job, priority=Priority.RETRY)])

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def drain(self) -> None:
        """Runs until every job has ended, or the deadline."""
        while self.running and self.seconds_left() > 0 or self.queue and self.seconds_left() > LEAST_SECONDS:
            self.advance()

    def close(self) -> None:
        """Ends what still runs, and records what never began."""
        for running in self.running:
            running.kill()
        for running in list(self.running):
            self.end(running, "unfinished", "the race ended")
        for job in self.queue:
            self.record({"stage": job.stage, "name": job.name, "status": "left out"})
        self.queue = []
