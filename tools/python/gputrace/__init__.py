"""Finds out why a GPU job failed, hangs or uses the wrong card. `gputrace.report(path)` gives the diagnosis."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterable
from typing import Any

from . import magic
from .command import find_command
from .model import Culprit, Device, Finding, Frame, Gap, PreviousAttempt, Process, Report, Run, Source

__all__ = [
    "Culprit",
    "Device",
    "Error",
    "Finding",
    "Frame",
    "Gap",
    "PreviousAttempt",
    "Process",
    "Report",
    "Run",
    "Source",
    "report",
]


class Error(Exception):
    """gputrace could not do its job, as when there is no trace."""


def report(
    *paths: str | os.PathLike[str],
    run: str | None = None,
    attempt: int | None = None,
    ignore: str | Iterable[str] = (),
    user_code: str | Iterable[str | os.PathLike[str]] = (),
) -> Report:
    """Diagnoses a job, as `gputrace report` does. A job that failed gives findings, not an exception."""
    options = [f"--{name}={value}" for name, value in (("run", run), ("attempt", attempt)) if value is not None]
    for name, values in (("ignore", ignore), ("user-code", user_code)):
        options += [f"--{name}={value}" for value in ([values] if isinstance(values, (str, os.PathLike)) else values)]
    command = [find_command(), "report", "--format=json", *options, "--", *(os.fspath(path) for path in paths)]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as problem:
        raise Error(f"cannot run {command[0]}: {problem.strerror}") from problem
    if result.returncode not in (0, 1, 3):
        raise Error(
            result.stderr.strip().removeprefix("gputrace: ") or f"gputrace ended with status {result.returncode}"
        )
    return Report.from_json(json.loads(result.stdout))


def load_ipython_extension(shell: Any) -> None:
    magic.load_ipython_extension(shell, find_command())
