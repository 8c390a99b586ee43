"""Replays stored jobs through the current build, and shows each verdict that differs from the stored one."""

import argparse
import difflib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stored_jobs import COMMITTED, WORDING, jobs_in, verdict_of, without

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).resolve().parents[2] / "build")).resolve()
# Older builds gave neither, so a verdict that they stored is not compared on these.
LATER_FIELDS = ("ending", "victim_ranks")


def lines_of(verdict):
    def listed(fields, left_out):
        return ", ".join(f"{name} {value}" for name, value in fields.items() if name not in left_out)

    lines = [listed(verdict, ["findings"])]
    for finding in verdict["findings"]:
        lines.append(f"{finding['severity']}[{finding['rule']}]: {listed(finding, ['severity', 'rule', *WORDING])}")
        for name in filter(finding.__contains__, WORDING):
            texts = finding[name] if isinstance(finding[name], list) else [finding[name]]
            lines += [f"    {name}: {text}" for text in texts]
    return lines


def changes(job, tool, wording=False):
    """The lines of a diff from the stored verdict to the present one; none if they agree."""
    stored = job.record["verdict"]
    try:
        present = verdict_of(job.report(tool))
    except RuntimeError as failure:
        return [f"! {failure}"]
    ignored = [name for name in LATER_FIELDS if f'"{name}":' not in json.dumps(stored)]
    ignored += [] if wording else WORDING
    before, after = (lines_of(without(ignored, verdict)) for verdict in (stored, present))
    return [] if before == after else [line for line in difflib.ndiff(before, after) if not line.startswith("?")]


def main():
    parser = argparse.ArgumentParser(prog="./dev verdicts", description=__doc__)
    parser.add_argument("folder", nargs="?", default=COMMITTED, help="the stored jobs (default: the committed ones)")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the jobs whose name holds this text")
    parser.add_argument("--wording", action="store_true", help="also compare summary, evidence, fix and fingerprint")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--accept", action="store_true", help="store the present verdicts")
    action.add_argument("--adopt", action="store_true", help="copy the jobs, made anonymous, to the committed ones")
    options = parser.parse_args()
    tool = BUILD / "bin/gputrace"
    jobs = [job for job in jobs_in(options.folder) if options.k in job.name]
    if not jobs:
        parser.error(f"no stored job in {options.folder} matches")

    if options.adopt:
        from anonymous_jobs import copy_anonymously

        for job in jobs:
            print(copy_anonymously(job, COMMITTED, tool).pack)
        return 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        diffs = list(pool.map(lambda job: changes(job, tool, options.wording), jobs))
        for job, diff in zip(jobs, diffs):
            if diff:
                print(job.pack, *diff, "", sep="\n")
        changed = sum(map(bool, diffs))
        print(f"{changed} of {len(jobs)} verdicts changed")
        if options.accept:
            list(pool.map(lambda job: job.accept(tool), jobs))
    return 1 if changed and not options.accept else 0


if __name__ == "__main__":
    sys.exit(main())
