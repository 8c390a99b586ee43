"""The %gputrace magic for IPython and Jupyter. `gputrace kernel install` copies this file, so it stands alone."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

NOT_RECORDED = (
    "This kernel is not being recorded. Run `gputrace kernel install` in a terminal, then choose the kernel whose "
    "name ends in (gputrace)."
)
NOTHING_YET = "This kernel has made no CUDA or NCCL call yet. If it should have, try `%gputrace check`."


def trace_folder() -> Path:
    output = os.environ.get("GPUTRACE_OUTPUT", "")
    fixed = output.partition("%")[0]
    return Path(fixed if fixed == output and os.path.isdir(fixed) else os.path.dirname(fixed)).absolute()


def lineage() -> Iterator[tuple[int, float]]:
    """This process and its ancestors, each with the time at which it started."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    pid = os.getpid()
    while pid > 0:
        try:
            fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
        except OSError:
            return
        yield pid, booted + int(fields[19]) / os.sysconf("SC_CLK_TCK")
        pid = int(fields[1])


class Magic:
    def __init__(self, command: str) -> None:
        self.command = command
        # The trace stays where the kernel started, whatever %cd does later.
        self.folder = trace_folder()

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        # `check` is about this kernel's packages, not those of the environment that started Jupyter.
        is_environment = sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").exists()
        environment = {
            **os.environ,
            "VIRTUAL_ENV": sys.prefix if is_environment else "",
            "CONDA_PREFIX": "",
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
        }
        return subprocess.run(
            [self.command, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=environment,
        )

    def own_run(self) -> str | None:
        """Other notebooks share the folder. A run is named after the pid at its root, and pids get reused."""
        listing = self.run("report", "--list", "--format", "json", str(self.folder))
        runs = json.loads(listing.stdout)["runs"] if listing.returncode == 0 else []
        step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
        for pid, started in lineage():
            for run in runs:
                run_started = datetime.fromisoformat(run["started"].replace("Z", "+00:00")).timestamp()
                is_rooted_here = run["id"].split("-")[-2:-1] == [str(pid)] and abs(run_started - started) < 5
                if is_rooted_here or run["id"] in (os.environ.get("GPUTRACE_RUN_ID"), step):
                    return str(run["id"])
        return None

    def answer(self, words: list[str]) -> str:
        command = words.pop(0) if words and words[0].isalpha() else "report"
        if command in ("watch", "run"):
            return f"`gputrace {command}` needs a terminal. Plain %gputrace reports on this kernel."
        reads_traces = command in ("report", "dump", "pack", "export") and not {"-h", "--help"} & set(words)
        if reads_traces and not any(word.endswith((".bin", ".pack", "/")) and os.path.exists(word) for word in words):
            if not any(word.startswith(("--run", "--list")) for word in words):
                run = self.own_run()
                if run is None:
                    is_recorded = "libgputrace" in Path("/proc/self/maps").read_text(errors="replace")
                    return NOTHING_YET if is_recorded else NOT_RECORDED
                words += ["--run", run]
            words.append(str(self.folder))
        return self.run(command, *words).stdout

    def gputrace(self, line: str) -> None:
        """Says what went wrong on the GPU in this kernel, latest failure first.

        %gputrace                   the report
        %gputrace --format brief    with the options of `gputrace report`
        %gputrace devices           another command: check, devices, dump, explain, pack
        """
        try:
            print(self.answer(shlex.split(line)).rstrip("\n"))
        except FileNotFoundError:
            print(f"{self.command} is gone; install gputrace, and run `gputrace kernel install` again.")
        except ValueError as problem:
            print(f"%gputrace: {problem}")


def load_ipython_extension(shell: Any, command: str) -> None:
    shell.register_magic_function(Magic(command).gputrace, "line", "gputrace")
