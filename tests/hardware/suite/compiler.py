"""Builds the CUDA programs with this machine's nvcc, each once for all checks."""

import threading
from collections.abc import Sequence
from pathlib import Path

from .machine import PROGRAMS
from .processes import Command, run_together
from .trial import Skipped, Trial, require

RUNTIMES = ("shared", "static")
locks: dict[Path, threading.Lock] = {}


def nvcc(trial: Trial, name: str, arguments: Sequence[str]) -> str:
    machine = trial.machine
    if not machine.setup.nvcc.is_file():
        raise Skipped("nvcc is not installed")
    target = machine.folder / name
    with locks.setdefault(target, threading.Lock()):
        if not target.exists():
            unfinished = trial.folder / name
            command = [str(machine.setup.nvcc), *arguments, "-o", str(unfinished)]
            (run,) = run_together([Command(command, machine.environment, trial.log("nvcc"))], trial.deadline)
            require(run.status == 0, f"nvcc failed with {run.describe()}")
            unfinished.rename(target)
    return str(target)


def target_flags(sm: int) -> list[str]:
    # No PTX, which the driver would compile for whatever GPU it has.
    return ["-gencode", f"arch=compute_{sm},code=sm_{sm}"]


def build(trial: Trial, runtime: str, wrong_architecture: bool = False, sources: Sequence[str] = ("native",)) -> str:
    sm = trial.machine.gpu["sm"]
    if wrong_architecture:
        sm = 90 if sm // 10 == 8 else 80
    flags = [*target_flags(sm), "-std=c++17", "-g", "-O1"]
    objects = [nvcc(trial, f"{name}-{sm}.o", [*flags, "-c", str(PROGRAMS / f"{name}.cu")]) for name in sources]
    link = [*flags, "--no-device-link", *objects, *trial.machine.link_flags(runtime), "-ldl"]
    return nvcc(trial, f"{sources[-1]}-{sm}-{runtime}", link)
