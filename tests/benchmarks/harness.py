"""Where things are, how a command is measured, and how a figure is printed."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE / "programs"
BUILD = Path(os.environ.get("BUILD_DIR", HERE.parents[1] / "build")).resolve()
CACHE = Path(os.environ.get("GPUTRACE_CACHE", Path.home() / ".cache/gputrace")).resolve()
GPUTRACE = BUILD / "bin/gputrace"
SHIM = BUILD / "lib/libgputrace.so"
MIB = 1 << 20


class InvalidRun(Exception):
    """The measured program did not do the work, so its time means nothing."""


@dataclass(frozen=True)
class Run:
    wall_s: float
    cpu_s: float
    peak_bytes: int
    output: str
    errors: str


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidRun(problem)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gputrace-bench-") as folder:
        yield Path(folder)


def default_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(("GPUTRACE_", "LD_PRELOAD"))}


def measure(command: Sequence[object], variables: Mapping[str, str] | None = None, status: int | None = 0) -> Run:
    """The peak is never below this process's own, which the child inherits."""
    words = [str(word) for word in command]
    environment = {**default_environment(), **(variables or {})}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        _, ending, usage = os.wait4(child.pid, 0)
        wall_s = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(ending)
        output.seek(0)
        errors.seek(0)
        run = Run(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output.read(), errors.read())
    problem = f"{' '.join(words)} gave status {child.returncode}:\n{run.errors[-2000:]}"
    require(status in (None, child.returncode), problem)
    return run


def median_run(runs: Sequence[Run]) -> Run:
    return Run(
        statistics.median(run.wall_s for run in runs),
        statistics.median(run.cpu_s for run in runs),
        max(run.peak_bytes for run in runs),
        runs[-1].output,
        runs[-1].errors,
    )


def traced(folder: Path) -> dict[str, str]:
    return {"LD_PRELOAD": str(SHIM), "GPUTRACE_OUTPUT": f"{folder}/"}


def json_report(path: Path, status: int | None = 0) -> Any:
    return json.loads(
        measure([GPUTRACE, "report", "--format", "json", "--fail-on", "error", path], status=status).output
    )


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def cost(run: Run) -> str:
    return f"{run.wall_s:.3f} s, {run.cpu_s:.3f} s of CPU, {run.peak_bytes / 1e6:.0f} MB"


def heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def show(name: str, figure: str) -> None:
    print(f"  {name:<50} {figure}", flush=True)
