"""Counts how often the first finding is right, on generated jobs whose truth is known. Fails if a target is missed."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import real_jobs
import replay
import slowdowns
from real_jobs import InvalidJob
from scoring import RIGHT, UNDECIDED, WRONG, Job, score, targets

GENERATOR = real_jobs.BUILD / "benchmarks/accuracy_jobs"
SEEDS_SHOWN = 6


def generate(medium: str, first: int, count: int, *options: str) -> list[Job]:
    result = subprocess.run([str(GENERATOR), medium, str(first), str(count), *options], capture_output=True, text=True)
    lines = result.stdout.splitlines()
    if result.returncode != 0:
        raise InvalidJob(f"{medium} job {first + len(lines)}: status {result.returncode}\n{result.stderr}")
    return [json.loads(line) for line in lines]


def run_real(job: Job) -> Job:
    with tempfile.TemporaryDirectory(prefix="gputrace-accuracy-") as folder:
        try:
            return real_jobs.run(job, Path(folder))
        except InvalidJob as problem:
            log = (Path(folder) / "log").read_text(errors="replace")[-2000:]
            raise InvalidJob(f"real job {job['seed']}: {problem}\n{log}") from None


def run_all_real(jobs: Sequence[Job], at_once: int) -> list[Job]:
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(run_real, jobs))


def print_row(name: str, jobs: Sequence[Job]) -> None:
    cells = []
    for has_losses in (False, True):
        counts = Counter(score(job).outcome for job in jobs if bool(job["losses"]) == has_losses)
        cells += [f"{counts[outcome]:>10}" for outcome in (RIGHT, UNDECIDED, WRONG)]
    print(f"  {name:<24}{''.join(cells)}")


def print_table(jobs: Sequence[Job]) -> None:
    print(f"  {'':<24}{'full evidence':>30}{'some evidence lost':>30}")
    print(f"  {'':<24}{f'{RIGHT:>10}{UNDECIDED:>10}{WRONG:>10}' * 2}")
    for kind in sorted({job["kind"] for job in jobs}):
        print_row(kind, [job for job in jobs if job["kind"] == kind])
    for name in ("features", "losses"):
        print()
        for value in sorted({value for job in jobs for value in job[name]}):
            print_row(value, [job for job in jobs if value in job[name]])
    print()
    print_row("ties", [job for job in jobs if job["truth"]["is_tie"]])
    print_row("all", jobs)


def print_misses(jobs: Sequence[Job]) -> None:
    """Those that count against a target, by class, each with the seeds of its smallest jobs."""
    classes: dict[str, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job["gpus"]):
        result = score(job)
        if result.breaks_promise or (result.outcome != RIGHT and not job["losses"]):
            classes[f"{job['kind']}, {'some lost' if job['losses'] else 'full'}: {result.reason}"].append(job)
    for name, members in sorted(classes.items(), key=lambda entry: -len(entry[1])):
        print(f"  {len(members):>5}  {name}; seeds {' '.join(str(job['seed']) for job in members[:SEEDS_SHOWN])}")


def meets_targets(heading: str, jobs: Sequence[Job]) -> bool:
    print(f"\n{heading}")
    print_table(jobs)
    print()
    print_misses(jobs)
    for target in targets(jobs):
        print(f"  {target.name:<50} {target.figure}  [{'met' if target.is_met else 'MISSED'}]", flush=True)
    return all(target.is_met for target in targets(jobs))


def replay_job(medium: str, seed: int) -> None:
    (job,) = generate(medium, seed, 1, "--programs")
    if medium == "real":
        folder = tempfile.mkdtemp(prefix="gputrace-accuracy-")
        print(f"The traces and the log are kept in {folder}", flush=True)
        job = real_jobs.run(job, Path(folder), with_text=True)
    replay.print_job(job)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench accuracy", description=__doc__)
    parser.add_argument("--models", type=int, default=10_000, help="jobs built as models (default: 10000)")
    parser.add_argument("--real", type=int, default=300, help="jobs run through the shim (default: 300)")
    parser.add_argument("--slow", type=int, default=150, help="jobs with a slowdown or none (default: 150)")
    parser.add_argument("--first-seed", type=int, default=0)
    at_once = min(5 * len(os.sched_getaffinity(0)), 40)
    parser.add_argument("--at-once", type=int, default=at_once, help="real jobs, which mostly sleep")
    parser.add_argument("--replay-model", type=int, metavar="SEED", help="show one model job in full")
    parser.add_argument("--replay-real", type=int, metavar="SEED", help="run one real job, and show it in full")
    options = parser.parse_args()
    if (
        min(
            options.models,
            options.real,
            options.slow,
            options.first_seed,
            options.replay_model or 0,
            options.replay_real or 0,
        )
        < 0
    ):
        parser.error("counts and seeds cannot be negative")
    if options.at_once < 1 or options.models + options.real + options.slow == 0:
        parser.error("that leaves no job to run")
    return options


def measure(options: argparse.Namespace) -> bool:
    met = True
    if options.models:
        jobs = generate("model", options.first_seed, options.models)
        met &= meets_targets(f"Accuracy on {len(jobs)} jobs built as models", jobs)
    if options.real:
        jobs = run_all_real(generate("real", options.first_seed, options.real), options.at_once)
        met &= meets_targets(f"Accuracy on {len(jobs)} jobs run through the shim, on the simulator", jobs)
    if options.slow:
        met &= slowdowns.measure(options.first_seed, options.slow, max(options.at_once // 2, 1))
    return met


def main() -> int:
    options = parse_options()
    try:
        if options.replay_model is not None:
            replay_job("model", options.replay_model)
        elif options.replay_real is not None:
            replay_job("real", options.replay_real)
        elif not measure(options):
            return 1
    except (InvalidJob, FileNotFoundError) as problem:
        print(f"accuracy: {problem}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
