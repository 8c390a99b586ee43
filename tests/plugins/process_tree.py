"""Finds and signals the processes that this one started, and no others."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path


class NotOurProcess(Exception):
    """It is no OSError, so that code which expects a process to vanish does not hide it."""


def status_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or none if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2].split()
    except OSError:
        return []


def is_gone(pid: int) -> bool:
    """A process whose main thread has ended shows as a zombie, while its other threads may run on."""
    fields = status_fields(pid)
    return not fields or (fields[0] in "ZX" and int(fields[17]) <= 1)


def children(pid: int) -> list[int]:
    found: list[int] = []
    # A thread or the whole process may end while it is read.
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return found


def descendants(pid: int) -> list[int]:
    return [found for child in children(pid) for found in [child, *descendants(child)]]


def require_ours(pid: int) -> None:
    ancestor = pid
    while ancestor > 0 and ancestor != os.getpid():
        if fields := status_fields(ancestor):
            ancestor = int(fields[1])
        elif ancestor == pid:
            raise ProcessLookupError(f"there is no process {pid}")
        else:
            ancestor = pid  # An ancestor has just gone, so the process has a new parent.
    if ancestor != os.getpid():
        raise NotOurProcess(f"process {pid} was not started by this test")


def send_signal(pid: int, number: int) -> None:
    """Like os.kill. The process is pinned before it is checked, so a reused pid cannot get the signal."""
    if pid <= 0:
        raise NotOurProcess(f"{pid} names a set of processes; use os.killpg")
    pinned = os.pidfd_open(pid)
    try:
        require_ours(pid)
        signal.pidfd_send_signal(pinned, number)
    finally:
        os.close(pinned)


def end_descendants(spared: Collection[int] = (), patience: float = 240) -> None:
    """Kills all descendants, but for the spared children and theirs, and waits until they have gone."""

    def living() -> set[int]:
        roots = [child for child in children(os.getpid()) if child not in spared]
        return {pid for root in roots for pid in [root, *descendants(root)] if not is_gone(pid)}

    def signal_each(pids: set[int], number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                send_signal(pid, number)

    deadline = time.monotonic() + patience
    # A walk can miss a process that is moving to a new parent, so an empty one is repeated.
    while pids := living() or living():
        # All are stopped first, so that no rank lives to record the death of another.
        signal_each(pids, signal.SIGSTOP)
        signal_each(pids, signal.SIGKILL)
        if time.monotonic() > deadline:
            raise TimeoutError(f"processes {sorted(pids)} have outlived SIGKILL")
        time.sleep(0.005)
