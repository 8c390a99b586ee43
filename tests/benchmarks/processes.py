"""What the shim adds to whole programs."""

from __future__ import annotations

import os
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness import (
    BUILD,
    CACHE,
    PROGRAMS,
    bytes_in,
    default_environment,
    heading,
    json_report,
    measure,
    require,
    scratch,
    show,
    traced,
)

# What is timed, in order: a name, the worker's work, and its number of batches. A batch of operations is 5,000
# launches, so the ring's first lap, which pays for a page fault every 4 KiB, ends among those that are not shown.
STAGES = (
    ("start", "start", 1),
    ("first lap", "operation", 21),
    ("not shown", "operation", 50),
    ("operation", "operation", 61),
    ("step", "step", 61),
)


def without_cuda(rounds: int) -> None:
    heading("A process that never uses CUDA")
    with scratch() as folder:
        pairs = [(measure(["true"]), measure(["true"], traced(folder))) for _ in range(40 * rounds)]
        threads = len(measure(["ls", "/proc/self/task"], traced(folder)).output.split()) - 1
        files = len(list(folder.iterdir()))
    added_ms = statistics.median(shimmed.wall_s - bare.wall_s for bare, shimmed in pairs) * 1e3
    show("true", f"{added_ms:+.2f} ms")
    show("files and threads added", f"{files} and {threads}")


def caught_exceptions(rounds: int) -> None:
    heading("A caught exception in a rank, on Python 3.12 (CPU time)")

    def nanoseconds(variables: dict[str, str]) -> float:
        settings = [f"{name}={value}" for name, value in {"RANK": "0", "WORLD_SIZE": "2", **variables}.items()]
        program = [CACHE / "python3.12/bin/python", PROGRAMS / "caught_exceptions.py"]
        return float(measure([BUILD / "simulator/simulate", "--", "env", *settings, *program]).output)

    with scratch() as folder:
        pairs = [(nanoseconds({}), nanoseconds(traced(folder))) for _ in range(rounds)]
        require(bytes_in(folder) != 0, "nothing was recorded")
    added, ratio = statistics.median(b - a for a, b in pairs), statistics.median(b / a for a, b in pairs)
    show("a KeyError from a dictionary", f"{added:+.0f} ns, {ratio:.2f} x the time without the shim")


class Worker:
    """A running programs/torch_steps.py."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.requests, self.answers = process.stdin, process.stdout

    def seconds(self, work: str) -> float:
        if work != "start":
            print(work, file=self.requests, flush=True)
        answer = self.answers.readline()
        require(bool(answer), f"PyTorch ended before it timed its {work}")
        return float(answer)


@contextmanager
def worker(variables: dict[str, str]) -> Iterator[Worker]:
    core = max(os.sched_getaffinity(0))
    # Set after the simulator's launcher, which is no part of the job.
    settings = [f"{name}={value}" for name, value in {"PYTHONHASHSEED": "0", **variables}.items()]
    with scratch() as state:
        command = ["taskset", "-c", core, BUILD / "simulator/simulate", "--state", state, "--", "env", *settings]
        words = [str(word) for word in (*command, CACHE / "torch13/bin/python", PROGRAMS / "torch_steps.py")]
        with subprocess.Popen(
            words, env=default_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            yield Worker(process)


def time_pair() -> dict[str, tuple[float, float]]:
    """Seconds without the shim, and the ratio with it. The two take turns on one core, so they meet the same noise."""
    figures = {}
    with scratch() as folder:
        with worker({}) as bare, worker(traced(folder)) as shimmed:
            for name, work, batches in STAGES:
                turns = [(bare.seconds(work), shimmed.seconds(work)) for _ in range(batches)]
                figures[name] = statistics.median(a for a, _ in turns), statistics.median(b / a for a, b in turns)
        require(any(process["launches"] for process in json_report(folder)["processes"]), "no launch was recorded")
    return figures


def show_differences(title: str, differences: Sequence[float], unit: str, base: str) -> None:
    """Whole processes vary by about as much as the shim adds, so the spread is part of the figure."""
    median = statistics.median(differences)
    figure = f"{median:+.1f} {unit} on {base} (pairs {min(differences):+.1f} to {max(differences):+.1f})"
    show(title, figure)


def pytorch(rounds: int) -> None:
    heading("PyTorch (simulated GPUs; CPU time)")
    pairs = [time_pair() for _ in range(rounds)]
    base = {work: statistics.median(pair[work][0] for pair in pairs) for work in pairs[0]}

    def percent_slower(work: str) -> list[float]:
        return [100 * (pair[work][1] - 1) for pair in pairs]

    show_differences("x.add_(x)", percent_slower("operation"), "%", f"{base['operation'] * 1e6:.2f} us")
    show_differences(
        "the same in the ring's first lap", percent_slower("first lap"), "%", f"{base['first lap'] * 1e6:.2f} us"
    )
    show_differences("a Transformer's training step", percent_slower("step"), "%", f"{base['step'] * 1e3:.2f} ms")
    added_ms = [seconds * (ratio - 1) * 1e3 for seconds, ratio in (pair["start"] for pair in pairs)]
    show_differences("import torch through its first launch", added_ms, "ms", f"{base['start']:.2f} s")
