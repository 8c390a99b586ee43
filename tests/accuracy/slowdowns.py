"""Jobs with a planted slowdown or with none, run under `gputrace run` on the simulator."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("BUILD_DIR", HERE.parents[1] / "build"))
PROGRAMS = HERE.parent / "programs/python"

# For each kind: its cause, and whether it is one rank's, any rank's in turn, or may be one's or everybody's.
PLANTED = {
    "loader": ("data", "either"),
    "bursty-loader": ("data", "either"),
    "generator": ("data", "either"),
    "logging": ("host", "one"),
    "collection": ("garbage-collection", "turns"),
    "uneven": ("host", "turns"),
    "compilation": ("compilation", "all"),
    "gpu-before-wait": ("gpu", "one"),
    "gpu-by-cupti": ("gpu", "one"),
}
HEALTHY = ["steady", "hidden-loader", "checkpoint", "evaluation", "warm-up", "many-launches"]


@dataclass
class Plan:
    seed: int
    kind: str
    ranks: int
    culprit: int | None
    steps: int
    onset: int
    base: float  # Seconds, as is the next.
    delay: float
    noise: float  # How often a rank pauses at random.


@dataclass
class Outcome:
    plan: Plan
    warnings: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_right(self) -> bool:
        plan = self.plan
        if plan.kind in HEALTHY or not self.warnings:
            return plan.kind in HEALTHY and not self.warnings
        cause, who = PLANTED[plan.kind]
        is_straggler = plan.ranks > 1 and (who == "turns" or plan.culprit is not None)
        first = self.warnings[0]
        expected = ("straggler" if is_straggler else "slow-step", cause, [] if plan.culprit is None else [plan.culprit])
        return (first["rule"], first["data"].get("cause"), first["culprit_ranks"]) == expected


def plan_for(seed: int) -> Plan:
    dice = random.Random(seed)
    kind = dice.choice(HEALTHY if seed % 3 == 2 else list(PLANTED))
    who = PLANTED[kind][1] if kind in PLANTED else "either"
    ranks = dice.randint(2 if who == "one" or kind == "uneven" else 1, 4)
    is_one = ranks > 1 and (who == "one" or (who == "either" and dice.random() < 0.6))
    base, share, steps = dice.uniform(0.03, 0.06), dice.uniform(0.25, 0.75), dice.randint(30, 50)
    onset = dice.randint(12, 30) if kind in ("loader", "logging") and dice.random() < 0.3 else 0
    culprit = dice.randrange(ranks) if is_one else None
    return Plan(
        seed, kind, ranks, culprit, onset + steps, onset, base, base * share / (1 - share), dice.uniform(0, 0.3)
    )


def run(plan: Plan) -> Outcome:
    machine: list[str] = []
    variables = {"PYTHONPATH": str(PROGRAMS / "site-packages")}
    for gpu in range(plan.ranks):
        is_slow = plan.kind.startswith("gpu-") and gpu == plan.culprit
        machine += ["--kernel", f"forward:slow={round(1000 * (plan.base + plan.delay * is_slow))}:gpu={gpu}"]
    if plan.kind == "gpu-by-cupti":
        variables["GPUTRACE_CUPTI"] = str(BUILD / "simulator/cupti/libcupti.so.13")
    tool = BUILD / "bin/gputrace"
    job = [PROGRAMS / "launch.py", str(plan.ranks), sys.executable, HERE / "programs/paced_job.py"]
    command = [
        BUILD / "simulator/simulate",
        *machine,
        "--",
        tool,
        "run",
        sys.executable,
        *job,
        json.dumps(asdict(plan)),
    ]
    with tempfile.TemporaryDirectory(prefix="gputrace-slowdown-") as folder:
        subprocess.run(list(map(str, command)), cwd=folder, env=os.environ | variables, capture_output=True, check=True)
        report = subprocess.run([tool, "report", "--format", "json"], cwd=folder, capture_output=True, check=False)
    return Outcome(plan, [each for each in json.loads(report.stdout)["findings"] if each["severity"] != "note"])


def measure(first_seed: int, count: int, at_once: int) -> bool:
    with ThreadPoolExecutor(at_once) as pool:
        outcomes = list(pool.map(run, map(plan_for, range(first_seed, first_seed + count))))
    print(f"Accuracy on {count} jobs with a planted slowdown or none, on the simulator")
    runs = Counter(outcome.plan.kind for outcome in outcomes)
    right = Counter(outcome.plan.kind for outcome in outcomes if outcome.is_right)
    for kind in [*PLANTED, *HEALTHY]:
        print(f"  {kind:<16} {right[kind]} of {runs[kind]}")
    for outcome in outcomes:
        if not outcome.is_right:
            print(f"  not right: {outcome.plan}: {[each['summary'] for each in outcome.warnings]}")
    planted, found = (sum(counts[kind] for kind in PLANTED) for counts in (runs, right))
    alarms = sum(runs[kind] - right[kind] for kind in HEALTHY)
    print(f"  rank and cause right: {found} of {planted}; warnings on healthy jobs: {alarms} of {count - planted}")
    return found >= 0.95 * planted and alarms == 0
