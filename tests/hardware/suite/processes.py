"""Runs commands to a deadline, and leaves none of their processes behind."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

stopping = threading.Event()


class Failed(Exception):
    """The check does not hold."""


class TimedOut(Failed):
    """A command was still running at its deadline."""


@dataclass
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str]
    log: Path  # Its folder is the working directory.


@dataclass
class Finished:
    status: int
    output: str
    errors: str

    def describe(self) -> str:
        return f"status {self.status}: {(self.errors.strip() or self.output.strip())[-400:]}"

    def answer(self) -> Any:
        """The last JSON object that the program printed; libraries may print around it."""
        lines = [line for line in self.output.splitlines() if line.startswith('{"')]
        if not lines:
            raise Failed(f"the program gave no answer; {self.describe()}")
        return json.loads(lines[-1])


def stop_all() -> None:
    stopping.set()


def start(command: Command) -> "subprocess.Popen[bytes]":
    command.log.with_suffix(".command").write_text(shlex.join(command.arguments) + "\n")
    # Files, because a grandchild could hold a pipe open for ever.
    with command.log.with_suffix(".out").open("wb") as output, command.log.with_suffix(".err").open("wb") as errors:
        return subprocess.Popen(
            command.arguments,
            env=command.environment,
            cwd=command.log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )


def has_ended(pid: int) -> bool:
    # Left unreaped, so that its group's id cannot be reused before the group is killed.
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def run_together(commands: Sequence[Command], deadline: float) -> list[Finished]:
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for command in commands:
            processes.append(start(command))
        while not all(has_ended(process.pid) for process in processes):
            if stopping.wait(0.01):
                raise Failed("interrupted")
            if time.monotonic() > deadline:
                raise TimedOut(f"timed out in {commands[0].log.name}")
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            # One that is stuck inside the driver must not cost the other checks their results.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
    return [
        Finished(process.returncode, *(read(command.log.with_suffix(suffix)) for suffix in (".out", ".err")))
        for command, process in zip(commands, processes)
    ]


def read(path: Path) -> str:
    return path.read_text(errors="replace")
