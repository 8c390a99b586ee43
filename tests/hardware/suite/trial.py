"""What a check works with: its folder and deadline, runs with and without the shim, and their reports."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

from .machine import PROGRAMS, Machine
from .processes import Command, Failed, Finished, run_together

UNAVAILABLE = 77  # A program's status when this machine lacks what it needs.


class Skipped(Exception):
    """This machine cannot decide the check."""


@dataclass
class Check:
    name: str
    body: Callable[["Trial"], None]
    timeout: float = 90
    alone: bool = False  # It fills the GPU or measures time.
    first: bool = False  # It is short, says much, and needs a quiet GPU.
    judges: bool = True  # Otherwise it only records what it sees.


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def succeeded(run: Finished) -> Finished:
    if run.status == UNAVAILABLE:
        raise Skipped(run.errors.strip()[-200:])
    require(run.status == 0, f"the program failed with {run.describe()}")
    return run


class Trial:
    def __init__(self, name: str, machine: Machine, deadline: float) -> None:
        self.name = name
        self.machine = machine
        self.deadline = deadline
        self.folder = machine.folder / "checks" / name
        self.folder.mkdir(parents=True)
        self.traces = self.folder / "traces"
        self.observed: dict[str, Any] = {}
        self.remark = ""  # Printed beside the outcome.
        self.steps = 0

    def needs_hardware(self, what: str) -> None:
        if self.machine.simulated:
            raise Skipped(f"the simulator has no {what}")

    def python(self, program: str, *arguments: str, needs: Sequence[str] = ()) -> list[str]:
        for module in needs:
            if module not in self.machine.facts["modules"]:
                raise Skipped(f"{module} is not installed")
        return [self.machine.setup.python, str(PROGRAMS / program), *arguments]

    def log(self, label: str) -> Path:
        self.steps += 1
        return self.folder / f"{self.steps:02}-{label}"

    def command(
        self,
        arguments: Sequence[str],
        traced: bool,
        variables: Optional[Mapping[str, str]] = None,
        simulate: Sequence[str] = (),
    ) -> Command:
        settings = dict(variables or {})
        if traced:
            self.traces.mkdir(exist_ok=True)
            recording = {"GPUTRACE_OUTPUT": str(self.traces), "GPUTRACE_RUN_ID": self.name}
            settings = self.machine.shim_variables() | recording | settings
        return self.machine.job(arguments, self.log("traced" if traced else "plain"), settings, simulate)

    def run(
        self,
        arguments: Sequence[str],
        traced: bool = False,
        variables: Optional[Mapping[str, str]] = None,
        simulate: Sequence[str] = (),
    ) -> Finished:
        return run_together([self.command(arguments, traced, variables, simulate)], self.deadline)[0]

    def tool(self, *arguments: str, deadline: Optional[float] = None) -> Finished:
        environment = self.machine.environment | self.machine.tool_variables()
        command = Command([str(self.machine.setup.tool), *arguments], environment, self.log(arguments[0]))
        return run_together([command], deadline or self.deadline)[0]

    def report(self) -> Any:
        run = self.tool("report", "--format", "json", str(self.traces))
        require(run.status in (0, 1, 3), f"gputrace report failed with {run.describe()}")
        report = json.loads(run.output)
        findings = report["findings"]
        self.observed["findings"] = [f"{each['severity']}[{each['rule']}]: {each['summary']}" for each in findings]
        self.observed["gaps"] = [f"{gap['kind']}: {gap['message']}" for gap in report["gaps"]]
        return report

    def events(self, kind: str) -> list[Any]:
        run = succeeded(self.tool("dump", "--format", "jsonl", "--kind", kind, str(self.traces)))
        return [json.loads(line) for line in run.output.splitlines()]

    def expect_clean(self) -> Any:
        report = self.report()
        require(report["verdict"] == "clean", f"a healthy job is {report['verdict']}: {self.observed['findings']}")
        return report

    def expect_rule(self, rule: str) -> Any:
        """Requires this error as the root cause, and as the only error."""
        findings = self.report()["findings"]
        errors = [finding["rule"] for finding in findings if finding["severity"] == "error"]
        require(errors == [rule], f"expected error[{rule}], got {self.observed['findings']}")
        return findings[0]

    def expect_fault(self, arguments: Sequence[str], rule: str, simulate: Sequence[str] = ()) -> Any:
        """Requires that the program fails alike with and without the shim, and that the report says why."""
        plain = self.run(arguments, simulate=simulate)
        require(plain.status != 0, "the faulty program did not fail")
        traced = self.run(arguments, traced=True, simulate=simulate)
        self.observed["output"] = traced.output[-400:]
        require(
            (traced.status, traced.output) == (plain.status, plain.output),
            f"the shim changed the failure from {plain.describe()} to {traced.describe()}",
        )
        return self.expect_rule(rule)

    def expect_unchanged(self, arguments: Sequence[str]) -> None:
        """For programs that answer with their results, and with whether those are correct."""
        # The traced run comes first, so that it is the one that compiles.
        traced = succeeded(self.run(arguments, traced=True)).answer()
        launches = sum(process["launches"] for process in self.expect_clean()["processes"])
        self.observed |= {"launches": launches, "traced": traced}
        require(launches > 0, "the shim saw no launch")
        self.needs_hardware("computed values to compare; the traced run was clean")
        plain = self.observed["plain"] = succeeded(self.run(arguments)).answer()
        require(plain["correct"], "the results are wrong even without the shim")
        require(traced == plain, "the results differ under the shim")

    def pack(self) -> None:
        """Also after a failure or a timeout, when the trace matters most."""
        if any(self.traces.glob("*")):
            pack = str(self.folder / f"{self.name}.pack")
            succeeded(self.tool("pack", "-o", pack, str(self.traces), deadline=time.monotonic() + 10))
