"""Runs a generated job through the real shim on the simulator, ends it as planned, and takes the report's verdict."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scoring import Job

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("BUILD_DIR", HERE.parents[1] / "build")).resolve()
GPUTRACE = BUILD / "bin/gputrace"
SHIM = BUILD / "lib/libgputrace.so"
LONGEST_RUN_S = 240
# Seconds beyond the plan's patience in which an ender gets to act.
GRACE_S = {"nobody": 0, "scheduler": 0, "watchdog": 3, "hang-timeout": 8}


class InvalidJob(Exception):
    """The job did not do what its plan says, so its truth is unknown."""


class Session:
    """A command and all that it starts. Its leader is reaped last, so no other process can get the session's id."""

    def __init__(self, command: list[str], folder: Path, environment: dict[str, str]) -> None:
        with open(folder / "log", "a") as log:
            self.leader = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.leader.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def holds(self, pid: int) -> bool:
        try:
            if os.getsid(pid) != self.leader.pid:
                return False
            fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2].split()
        except OSError:
            return False
        is_only_a_zombie = fields[0] in "ZX" and int(fields[17]) <= 1
        return not is_only_a_zombie

    def members(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and self.holds(int(name))]

    def send(self, number: int, pids: list[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                pinned = os.pidfd_open(pid)
                try:
                    if self.holds(pid):
                        signal.pidfd_send_signal(pinned, number)
                finally:
                    os.close(pinned)

    def kill(self) -> None:
        """All are stopped first, so that none lives to record the death of another."""
        while pids := self.members():
            self.send(signal.SIGSTOP, pids)
            self.send(signal.SIGKILL, pids)
            time.sleep(0.02)

    def close(self) -> None:
        self.kill()
        self.leader.wait()


def script_of(plan: dict[str, Any]) -> str:
    """Each label gets a line of its own, which the interpreter passes through for the sake of the stack."""
    workers = plan["workers"] + plan["failed_attempt"]
    labels = {step["line"]: step["label"] for worker in workers for step in worker["steps"] + worker["graph"]}
    lines = [f"def line_{n}(step): step()  # {labels[n]}" if n in labels else "" for n in range(1, max(labels) + 1)]
    return "\n".join([*lines, "import interpreter", "interpreter.main(globals())", ""])


def environment_of(plan: dict[str, Any], folder: Path) -> dict[str, str]:
    variables = {
        "PATH": os.environ.get("PATH", os.defpath),
        "PYTHONPATH": str(HERE / "programs/site-packages"),
        "GPUTRACE_OUTPUT": f"{folder}/traces/trace.%p.bin",
        "GPUTRACE_BUFFER": "256K" if plan["wraps_rings"] else "2M",
        "NCCL_RUNTIME_CONNECT": "1" if plan["connects_lazily"] else "0",
    }
    # Nothing else could tell that two worlds are one job before they have met.
    if plan["processes"][-1]["world"] > 0:
        variables["GPUTRACE_RUN_ID"] = "job"
    return variables


def command_of(plan: dict[str, Any], world: int, folder: Path) -> list[str]:
    machine = ["--state", folder / "machine", "--gpu", f"A100:80:32:{len(plan['workers'])}"]
    if plan["finishes_mismatches"]:
        machine += ["--mismatch", "finish"]
    tracer: list[object] = [] if plan["hides_launchers"] else ["env", f"LD_PRELOAD={SHIM}"]
    if plan["is_under_run"]:
        timeout = ["--hang-timeout", plan["patience_ms"] // 1000] if plan["ender"] == "hang-timeout" else []
        tracer = [GPUTRACE, "run", *timeout, "--"]
    launcher = [sys.executable, "-S", HERE / "programs/launcher.py", world, SHIM]
    return [str(word) for word in [BUILD / "simulator/simulate", *machine, "--", *tracer, *launcher]]


def age_s(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0


def is_due(job: Job, folder: Path) -> bool:
    """Times count from what the job does, so a busy machine only makes this slower."""
    plan, truth = job["plan"], job["truth"]
    if not truth["is_healthy"]:
        return age_s(folder / "progress") > float(plan["patience_ms"] / 1000 + GRACE_S[plan["ender"]])
    # After the mark, the other ranks may still be on their way to the long wait.
    milestones = ["mark", "progress"] if truth["has_open_wait"] else ["mark"]
    return plan["cut_ms"] > 0 and all(age_s(folder / name) > plan["cut_ms"] / 1000 for name in milestones)


def wait_until(condition: Callable[[], bool], problem: str) -> None:
    deadline = time.monotonic() + LONGEST_RUN_S
    while not condition():
        if time.monotonic() > deadline:
            raise InvalidJob(problem)
        time.sleep(0.2)


def have_ended(sessions: list[Session]) -> bool:
    return all(session.has_ended() for session in sessions)


def stop_as_scheduler(job: Job, sessions: list[Session]) -> None:
    for session in sessions:
        if job["plan"]["kills_all_at_once"]:
            session.kill()
        else:
            # Slurm signals every process of a job, and Kubernetes only the first.
            session.send(signal.SIGTERM, session.members() if job["seed"] % 2 else [session.leader.pid])
    wait_until(lambda: have_ended(sessions), "it outlived SIGTERM")


def check_course(job: Job, folder: Path) -> None:
    plan, truth = job["plan"], job["truth"]
    if (folder / "unplanned").exists():
        raise InvalidJob((folder / "unplanned").read_text())
    survivors = {n for n, worker in enumerate(plan["workers"]) if worker["process"] not in truth["recovered_from"]}
    all_finished = all((folder / f"finished.{worker}").exists() for worker in survivors)
    if truth["is_healthy"] and not plan["cut_ms"] and not all_finished:
        raise InvalidJob("it is healthy, and did not finish")
    if not truth["is_healthy"] and not plan["finishes_mismatches"] and all_finished:
        raise InvalidJob("its fault had no effect")


def report(folder: Path, form: str) -> str:
    command = [str(GPUTRACE), "report", "--format", form, "traces"]
    result = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True, timeout=LONGEST_RUN_S)
    if result.returncode not in (0, 1, 3):
        raise InvalidJob(f"the report failed with status {result.returncode}: {result.stderr}")
    return result.stdout


def verdict_of(folder: Path, processes: dict[int, int]) -> dict[str, Any]:
    shown = json.loads(report(folder, "json"))
    for finding in shown["findings"]:
        pids = [int(culprit["process"].rpartition(":")[2]) for culprit in finding["culprits"]]
        finding["culprits"] = [processes.get(pid, -1) for pid in pids]
    return {
        "findings": shown["findings"],
        "is_inconclusive": shown["verdict"] == "inconclusive",
        "ending": shown["run"]["ending"],
    }


def lose_files(job: Job, folder: Path, processes: dict[int, int]) -> None:
    for pid, process in processes.items():
        if process in job["plan"]["missing_files"]:
            (folder / f"traces/trace.{pid}.bin").unlink()


def run(job: Job, folder: Path, with_text: bool = False) -> Job:
    """Returns the job with its verdict. The folder must be empty."""
    plan = job["plan"]
    (folder / "job.json").write_text(json.dumps(job))
    (folder / "train.py").write_text(script_of(plan))
    for name in ("traces", "machine"):
        (folder / name).mkdir()
    with contextlib.ExitStack() as cleanup:
        sessions = []
        for world in range(plan["processes"][-1]["world"] + 1):
            sessions.append(Session(command_of(plan, world, folder), folder, environment_of(plan, folder)))
            cleanup.callback(sessions[-1].close)
        wait_until(lambda: have_ended(sessions) or is_due(job, folder), "it neither ended nor stood still")
        if plan["ender"] == "scheduler":
            stop_as_scheduler(job, sessions)
        check_course(job, folder)
        processes = {int((folder / f"pid.{index}").read_text()): index for index in range(len(plan["processes"]))}
        lose_files(job, folder, processes)
        verdict = verdict_of(folder, processes)
        if with_text:
            verdict["text"] = report(folder, "text")
    # An error that every rank is about to raise can be blamed only on those that lived to raise it.
    guilty = job["truth"]["guilty"]
    if len(guilty) > 1:
        guilty = [process for process in guilty if (folder / f"raised.{process}").exists()]
    return job | {"verdict": verdict, "truth": job["truth"] | {"guilty": guilty}}
