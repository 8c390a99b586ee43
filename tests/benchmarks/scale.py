"""How long the report takes, and how much memory, as jobs grow."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import (
    BUILD,
    CACHE,
    GPUTRACE,
    PROGRAMS,
    Run,
    cost,
    heading,
    json_report,
    measure,
    median_run,
    require,
    scratch,
    show,
)

COLLECTIVES = 2000
COLLECTIVES_PER_MIB = 2000  # Of buffer, without the ring wrapping.
SCREEN_COLUMNS = 120


@dataclass(frozen=True)
class Job:
    folder: Path
    ranks: int
    culprit: int

    def report(self) -> Run:
        return measure([GPUTRACE, "report", self.folder], status=1)

    def median_report(self, rounds: int) -> Run:
        return median_run([self.report() for _ in range(rounds)])


def write_job(folder: Path, ranks: int, collectives: int, launches_each: int, buffer_mib: int, culprit: int) -> None:
    measure([BUILD / "benchmarks/write_job", f"{folder}/", ranks, collectives, launches_each, buffer_mib, culprit])


def require_culprit(path: Path, job: Job) -> None:
    report = json_report(path, status=1)
    blamed = [(finding["rule"], finding["culprit_ranks"]) for finding in report["findings"]]
    require(blamed == [("collective-mismatch", [job.culprit])], f"rank {job.culprit} was planted, but found {blamed}")
    require(len(report["processes"]) == job.ranks, f"the report did not read all {job.ranks} ranks")


@contextmanager
def faulty_job(ranks: int, collectives: int = COLLECTIVES) -> Iterator[Job]:
    with scratch() as folder:
        job = Job(folder, ranks, culprit=ranks * 2 // 3)
        write_job(folder, ranks, collectives, 0, collectives // COLLECTIVES_PER_MIB, job.culprit)
        os.sync()  # Writing back would otherwise compete with the report.
        require_culprit(folder, job)
        yield job


def run_flight_recorder(dumps: Path, culprit: int) -> Run:
    run = measure([CACHE / "torch12/bin/torchfrtrace", "--prefix", "rank_", dumps])
    blamed = {int(rank) for rank in re.findall(r"Culprit rank (\d+)", run.output + run.errors)}
    require(blamed == {culprit}, f"rank {culprit} was planted, but torchfrtrace blamed {sorted(blamed)}")
    return run


def compare_with_flight_recorder(job: Job, rounds: int) -> Run:
    with scratch() as dumps:
        measure([sys.executable, PROGRAMS / "write_flight_dumps.py", dumps, job.ranks, COLLECTIVES, job.culprit])
        pairs = [(job.median_report(5), run_flight_recorder(dumps, job.culprit)) for _ in range(min(rounds, 3))]
    ours, theirs = (median_run(runs) for runs in zip(*pairs))
    show("gputrace report", cost(ours))
    show("torchfrtrace", cost(theirs))
    show("torchfrtrace --help (its imports alone)", cost(measure([CACHE / "torch12/bin/torchfrtrace", "--help"])))
    ratio = theirs.wall_s / ours.wall_s
    show("speed-up", f"{ratio:.0f} x; {theirs.cpu_s / ours.cpu_s:.0f} x in CPU time")
    return ours


def show_pack(traces: Path, ranks: int, pack: Path) -> None:
    measure([GPUTRACE, "pack", "--output", pack, traces])
    per_rank = pack.stat().st_size / ranks
    show("pack, per rank", f"{per_rank / 1024:.0f} KiB")


def show_growth(name: str, small: Run, large: Run, factor: int) -> None:
    growth = large.cpu_s / small.cpu_s
    show(f"CPU time for {factor} x the {name}", f"{growth:.1f} x")


def largest_job(rounds: int) -> Run:
    with faulty_job(4096) as job:
        run = job.median_report(min(rounds, 3))
    show("4,096 ranks", cost(run))
    rows = sum(max(1, -(-len(line) // SCREEN_COLUMNS)) for line in run.output.splitlines())
    show(f"its text, {SCREEN_COLUMNS} columns wide", f"{rows} rows")
    return run


def scale(rounds: int) -> None:
    heading("256 ranks of 2,000 collectives (synthetic traces)")
    with faulty_job(256) as job, scratch() as packs:
        base = compare_with_flight_recorder(job, rounds)
        show_pack(job.folder, job.ranks, packs / "trace.pack")
        require_culprit(packs / "trace.pack", job)

    heading("More ranks, of 2,000 collectives")
    with faulty_job(1024) as job:
        show("1,024 ranks", cost(job.median_report(rounds)))
    show_growth("ranks", base, largest_job(rounds), 16)

    heading("More collectives, on 256 ranks")
    for factor in (4, 16):
        with faulty_job(256, COLLECTIVES * factor) as job:
            run = job.median_report(min(rounds, 3))
        show(f"{COLLECTIVES * factor:,} collectives", cost(run))
    show_growth("collectives", base, run, factor)
