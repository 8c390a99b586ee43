"""Reports, packs and live readings of large jobs whose ranks are copies of two real ranks with full traces."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import (
    BUILD,
    CACHE,
    GPUTRACE,
    PROGRAMS,
    bytes_in,
    cost,
    default_environment,
    heading,
    json_report,
    measure,
    median_run,
    require,
    scratch,
    show,
)

COPY_RANKS = BUILD / "benchmarks/copy_ranks"
LIVE_RANKS, WATCHED_SECONDS = 64, 15


@contextmanager
def running(command: Sequence[object], folder: Path, log: str, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    with (folder / log).open("w") as output:
        words, environment = [str(word) for word in command], default_environment() | variables
        with subprocess.Popen(words, cwd=folder, env=environment, stdout=output, stderr=output) as process:
            try:
                yield process
            finally:
                process.terminate()


def wait_for_files(folder: Path, pattern: str, count: int, process: subprocess.Popen[bytes]) -> None:
    while len(list(folder.glob(pattern))) < count:
        require(process.poll() is None, f"{process.args!r} ended early")
        time.sleep(0.1)


def trace_of_rank(folder: Path, rank: int) -> Path:
    processes = json_report(folder, status=None)["processes"]
    (pid,) = (process["pid"] for process in processes if process["rank"] == rank)
    return next(folder.glob(f"trace.*.{pid}.bin"))


def record_originals(originals: Path) -> None:
    """Leaves a trace of the job while it is healthy, and a trace and a pack of each rank after it hung."""
    torchrun = [CACHE / "torch13/bin/python", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [GPUTRACE, "run", "--hang-timeout", 20, *torchrun, "--nproc-per-node", 2, PROGRAMS / "long_job.py"]
    simulated = [BUILD / "simulator/simulate", "--gpu", "A100:80:32:2", "--", *job]
    with scratch() as folder, running(simulated, folder, "log", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1") as run:
        wait_for_files(folder, "full?", 2, run)
        shutil.copy(trace_of_rank(folder, 0), originals / "healthy")
        (folder / "go").touch()
        run.wait()
        for rank, name in enumerate(("usual", "odd")):
            with scratch() as alone:
                shutil.copy(trace_of_rank(folder, rank), alone / "trace.bin")
                measure([GPUTRACE, "pack", "--output", originals / f"{name}.pack", alone])
                shutil.move(alone / "trace.bin", originals / name)


@contextmanager
def copies(originals: Path, form: str, ranks: int) -> Iterator[Path]:
    suffix = ".pack" if form == "packs" else ""
    with scratch() as folder:
        measure([COPY_RANKS, form, originals / f"usual{suffix}", originals / f"odd{suffix}", folder, ranks])
        os.sync()  # Writing back would otherwise compete with the report.
        yield folder


def checked_findings(folder: Path, ranks: int) -> Any:
    report = json_report(folder, status=1)
    found = [(finding["rule"], finding["culprit_ranks"], finding["location"]) for finding in report["findings"]]
    require(found[0][:2] == ("collective-mismatch", [ranks * 2 // 3]), f"the report found {found}")
    require(len(report["processes"]) == ranks, f"the report did not read all {ranks} ranks")
    return found


def show_report(title: str, folder: Path, ranks: int, rounds: int) -> None:
    checked_findings(folder, ranks)
    show(title, cost(median_run([measure([GPUTRACE, "report", folder], status=1) for _ in range(rounds)])))


def show_packing(folder: Path, ranks: int, rounds: int) -> None:
    with scratch() as packs:
        run = median_run([measure([GPUTRACE, "pack", "--output", f"{packs}/", folder]) for _ in range(rounds)])
        require(checked_findings(packs, ranks) == checked_findings(folder, ranks), "the pack has other findings")
        show(f"pack {ranks} traces", f"{cost(run)}; {bytes_in(packs) / ranks / 1024:.0f} KiB a rank")


def cores_used_by(pid: int) -> float:
    def cpu_seconds() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    time.sleep(3)
    before = cpu_seconds()
    time.sleep(WATCHED_SECONDS)
    return (cpu_seconds() - before) / WATCHED_SECONDS


def show_live_readers(originals: Path) -> None:
    job = [GPUTRACE, "run", COPY_RANKS, "live", originals / "healthy", "-", ".", LIVE_RANKS]
    with scratch() as folder, running(job, folder, "run.log") as run:
        wait_for_files(folder, "trace.rank*.bin", LIVE_RANKS, run)
        os.sync()
        show(f"run, over {LIVE_RANKS} live traces", f"{cores_used_by(run.pid):.3f} of a core")
        with running([GPUTRACE, "watch", "."], folder, "watch.log") as watch:
            began, cores = time.monotonic(), cores_used_by(watch.pid)
            seconds, text = time.monotonic() - began, (folder / "watch.log").read_text()
        readings = text.count(f"\n{LIVE_RANKS - 1} ")
        require(readings != 0, f"watch did not show every rank:\n{text[:2000]}")
        show("watch, over the same", f"{cores:.3f} of a core, with {readings} readings in {seconds:.0f} s")


def full_traces(rounds: int) -> None:
    heading("Full traces of PyTorch on simulated GPUs, copied to more ranks")
    with scratch() as originals:
        record_originals(originals)
        with copies(originals, "traces", 8) as folder:
            show_report("report on 8 traces", folder, 8, rounds)
            show_packing(folder, 8, rounds)
        show_live_readers(originals)
        for form, ranks in (("traces", 128), ("traces", 1024), ("packs", 16384)):
            with copies(originals, form, ranks) as folder:
                show_report(f"report on {ranks:,} ranks' {form}", folder, ranks, min(rounds, 3))
