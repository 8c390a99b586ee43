"""Tests gputrace on a real GPU. Exit status: 0 nothing failed, 1 a check failed, 2 bad usage, 77 nothing could run."""

import argparse
import fnmatch
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from suite import faults, frameworks, jobs, live, native, nccl, overhead, probes
from suite.machine import Machine, Setup
from suite.processes import stop_all
from suite.results import save
from suite.runner import run_checks

HERE = Path(__file__).resolve().parent
# The slowest start first, so that the short ones fill the time beside them.
CHECKS = [check for group in (faults, frameworks, jobs, live, nccl, probes, native, overhead) for check in group.CHECKS]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=os.environ.get("OUT") or "hardware-results", help="the folder for the results")
    add("--only", action="append", metavar="PATTERN", help="run the checks that match, such as 'nccl-*'; repeatable")
    add("--list", action="store_true", help="list the checks")
    add("--jobs", type=int, default=min(6, len(os.sched_getaffinity(0))), help="checks that run at once")
    add("--time-limit", type=float, default=440, metavar="SECONDS", help="for all checks together (default: 440)")
    add("--prefix", type=Path, default=HERE, help="holds bin/gputrace and lib/libgputrace.so (default: the bundle)")
    add("--python", default=sys.executable, help="the interpreter that has the frameworks (default: this one)")
    add("--nvcc", default=shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    add("--simulate", type=shlex.split, default=[], metavar="COMMAND", help="`simulate` and its options, without --")
    for runtime in ("shared", "static"):
        add(f"--link-{runtime}", type=shlex.split, metavar="FLAGS", help=f"nvcc's flags to link the {runtime} runtime")
    return parser


def program_path(name: str) -> str:
    """Checks run in folders of their own. Links stay, since a virtual environment's interpreter is one."""
    return os.path.abspath(shutil.which(name) or name)


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    for pattern in options.only or []:
        if not fnmatch.filter([check.name for check in CHECKS], pattern):
            parser.error(f"no check matches {pattern}; see --list")
    checks = [check for check in CHECKS if any(fnmatch.fnmatch(check.name, each) for each in options.only or ["*"])]
    if options.list:
        print("\n".join(check.name for check in checks))
        return 0
    setup = Setup(
        prefix=options.prefix.resolve(),
        python=program_path(options.python),
        nvcc=Path(program_path(options.nvcc)),
        simulate=[program_path(options.simulate[0]), *options.simulate[1:]] if options.simulate else [],
        link={"shared": options.link_shared, "static": options.link_static},
    )
    for path in (str(setup.tool), str(setup.shim), setup.python, *setup.simulate[:1]):
        if not os.path.isfile(path):
            parser.error(f"{path} is missing")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if "LD_AUDIT" in os.environ and not setup.simulate:
        parser.error("LD_AUDIT is set, so the GPU may be a simulated one; unset it, or use --simulate")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    # What has been learnt so far is still saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop_all())
    with tempfile.TemporaryDirectory(prefix="gputrace-hardware-") as folder:
        deadline = time.monotonic() + options.time_limit
        try:
            machine = Machine(setup, Path(folder))
        except RuntimeError as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
        results = run_checks(checks, machine, options.jobs, deadline)
        return save(results, machine, options.out, complete=len(checks) == len(CHECKS))


if __name__ == "__main__":
    sys.exit(main())
