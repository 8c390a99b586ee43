"""Prints the figures of docs/performance.md. It fails only if a run did not do its work."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import check_speed
import fleet
import full_traces
import logs
import overhead
import processes
import scale
import unwinding
from harness import HERE, InvalidRun

SUITES = {
    "scale": scale.scale,
    "report": full_traces.full_traces,
    "summary": fleet.summary,
    "overhead": overhead.overhead,
    "footprint": overhead.footprint,
    "startup": processes.without_cuda,
    "torch": processes.pytorch,
    "exceptions": processes.caught_exceptions,
    "check": check_speed.against_cuobjdump,
    "logs": logs.long_logs,
    "dumps": logs.against_torchfrtrace,
    "unwind": unwinding.against_libgcc,
}


# These have options of their own, and fail on a missed target, so they are no suites.
ACCURACY = {"accuracy": "measure.py", "untraced-accuracy": "untraced.py"}


def main() -> int:
    if script := ACCURACY.get("".join(sys.argv[1:2])):
        return subprocess.call([sys.executable, HERE.parent / "accuracy" / script, *sys.argv[2:]])
    epilog = (
        "./dev bench accuracy and untraced-accuracy measure how often the diagnosis is right; see docs/accuracy.md."
    )
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__, epilog=epilog)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="more give steadier medians (default: 5)")
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]}; the suites are {', '.join(SUITES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    print(f"{model[1] if model else 'Unknown CPU'}, {cores} cores, load {os.getloadavg()[0]:.1f}; no GPU is used")
    try:
        for name in options.suites or SUITES:
            SUITES[name](options.rounds)
    except (InvalidRun, FileNotFoundError) as problem:
        print(f"bench: {problem}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
