"""libunwind against libgcc's unwinder, which the shim uses."""

from __future__ import annotations

import signal
import statistics
import subprocess

from harness import BUILD, heading, measure, require, show

FOLDER = BUILD / "benchmarks"
UNWINDERS = ("libgcc", "unw_step", "unw_backtrace")
LEVELS = (10, 30, 60)


def after_a_reload(name: str) -> str:
    plugins = [FOLDER / "libframe_of_1000000.so", FOLDER / "libframe_of_1000.so"]
    result = subprocess.run([FOLDER / "unwinders", "reload", name, *plugins], capture_output=True, text=True)
    if result.returncode < 0:
        return f"dies of {signal.Signals(-result.returncode).name}"
    require(result.returncode == 0, f"unwinders gave status {result.returncode}")
    before, after = result.stdout.split()
    return "right" if before == after else f"{after} frames, not {before}"


def against_libgcc(rounds: int) -> None:
    heading("One native stack, with warm caches")
    for levels in LEVELS:
        runs: dict[str, list[list[int]]] = {name: [] for name in UNWINDERS}
        for _ in range(rounds):
            for name in UNWINDERS:
                figures = measure([FOLDER / "unwinders", "time", name, levels]).output.split()[1:]
                runs[name].append([int(figure) for figure in figures])
        for name in UNWINDERS:
            frames, nanoseconds, descriptors, kibibytes = (statistics.median(column) for column in zip(*runs[name]))
            require(frames > levels, f"{name} found only {frames} frames")
            cost = f"{nanoseconds:.0f} ns; leaves {descriptors:.0f} descriptors and {kibibytes:.0f} KiB"
            show(f"{name}, {frames:.0f} frames", cost)
    for name in UNWINDERS:
        show(f"{name}, where a library has replaced another", after_a_reload(name))
