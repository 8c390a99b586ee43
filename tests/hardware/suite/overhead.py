"""Measures the host's time per launch with and without the shim. These are figures, never verdicts."""

import contextlib
import shutil
from functools import partial
from statistics import median

from .compiler import RUNTIMES, build
from .frameworks import torch_work
from .live import cupti_library
from .processes import Finished
from .trial import Check, Skipped, Trial, require, succeeded


def measure(trial: Trial, program: list[str], rounds: int) -> None:
    plain, traced = [], []
    # Alternating, so that a drifting clock rate falls on both alike.
    for _ in range(rounds):
        shutil.rmtree(trial.traces, ignore_errors=True)
        plain.append(succeeded(trial.run(program)).answer())
        traced.append(succeeded(trial.run(program, traced=True)).answer())
    # A shim that recorded nothing would look free.
    seen = sum(process["launches"] for process in trial.report()["processes"])
    require(seen >= traced[-1]["launches"], f"the shim saw only {seen} of {traced[-1]['launches']} launches")
    shutil.rmtree(trial.traces)  # Too large and too dull for a fixture.
    without, under = (median(run["launch_ns"] for run in runs) for runs in (plain, traced))
    trial.observed |= {"plain_ns": without, "traced_ns": under, "added_ns": round(under - without, 1)}
    trial.observed["runs"] = {"plain": plain, "traced": traced}
    trial.remark = f"{without:.0f} ns per launch, {under:.0f} ns under the shim"


def compare(trial: Trial, name: str, run: Finished) -> None:
    """A rival that does not work here is no fault of ours."""
    trial.observed[name] = run.answer() if run.status == 0 else run.describe()


def native(trial: Trial, runtime: str) -> None:
    program = build(trial, runtime)
    measure(trial, [program, "time"], rounds=3)
    with contextlib.suppress(Skipped):
        cupti = cupti_library(trial)
        compare(trial, "empty_cupti_callbacks", trial.run([program, "time-callbacks"], False, {"CUPTI_LIBRARY": cupti}))
        compare(trial, "shim_with_cupti", trial.run([program, "time"], True, {"GPUTRACE_CUPTI": cupti}))
        shutil.rmtree(trial.traces)


def torch(trial: Trial) -> None:
    measure(trial, torch_work(trial, "time"), rounds=2)
    compare(trial, "torch_profiler", trial.run(torch_work(trial, "time-profiled")))


CHECKS = [
    *(Check(f"overhead-{name}", partial(native, runtime=name), 45, alone=True, judges=False) for name in RUNTIMES),
    Check("overhead-torch", torch, 120, alone=True, judges=False),
]
