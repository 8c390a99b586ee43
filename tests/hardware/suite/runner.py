"""Runs the checks within the time limit, and names each one's outcome."""

import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from .machine import Machine
from .processes import Failed, stopping
from .trial import Check, Skipped, Trial

ON_SIMULATOR = {"passed": "simulated", "observed": "simulated", "failed": "simulated-failure"}


@dataclass
class Result:
    name: str
    outcome: str
    reason: str = ""
    seconds: float = 0
    observed: dict[str, Any] = field(default_factory=dict)

    def line(self) -> str:
        return f"{self.outcome:<18}{self.name:<28}{self.seconds:5.1f} s  {self.reason}".rstrip()


def attempt(check: Check, machine: Machine, deadline: float) -> Result:
    if not machine.gpu:
        return Result(check.name, "skipped", machine.facts["problem"])
    start = time.monotonic()
    if start > deadline or stopping.is_set():
        return Result(check.name, "failed", "not started: the suite ran out of time or was interrupted")
    trial = Trial(check.name, machine, min(deadline, start + check.timeout))
    try:
        check.body(trial)
        outcome, reason = "passed" if check.judges else "observed", trial.remark
    except Skipped as skip:
        outcome, reason = "skipped", str(skip)
    except Failed as failure:
        outcome, reason = "failed", str(failure)
    except Exception:
        # Time on a GPU is scarce, so a slip in one check must not end the others.
        outcome, reason = "failed", traceback.format_exc(limit=-2)
    try:
        trial.pack()
    except Failed as failure:
        outcome, reason = "failed", f"{reason} (its trace could not be packed: {failure})".lstrip()
    shutil.rmtree(trial.traces, ignore_errors=True)
    return Result(check.name, outcome, reason, round(time.monotonic() - start, 1), trial.observed)


def run_checks(checks: list[Check], machine: Machine, jobs: int, deadline: float) -> list[Result]:
    def run(check: Check) -> Result:
        result = attempt(check, machine, deadline)
        if machine.simulated:
            result.outcome = ON_SIMULATOR.get(result.outcome, result.outcome)
        print(result.line() + "\n", end="", flush=True)
        return result

    results = [run(check) for check in checks if check.first]
    with ThreadPoolExecutor(jobs) as pool:
        results += pool.map(run, [check for check in checks if not check.alone and not check.first])
    return results + [run(check) for check in checks if check.alone]
