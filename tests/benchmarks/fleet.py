"""`gputrace summary` over many packed runs."""

from __future__ import annotations

import json

from harness import GPUTRACE, cost, heading, measure, median_run, require, scratch, show
from scale import write_job

RUNS, RANKS, COLLECTIVES = 1000, 8, 200


def summary(rounds: int) -> None:
    heading(f"{RUNS:,} packed runs of {RANKS} ranks, of which every tenth failed (synthetic traces)")
    with scratch() as packs:
        for number in range(RUNS):
            with scratch() as traces:
                write_job(traces, RANKS, COLLECTIVES, 4, buffer_mib=1, culprit=-1 if number % 10 else 3)
                measure([GPUTRACE, "pack", "--output", packs / f"{number}.pack", traces])
        run = median_run([measure([GPUTRACE, "summary", "--format", "json", packs], status=1) for _ in range(rounds)])
    rows = json.loads(run.output)["runs"]
    failed = sum(row["cause"] is not None for row in rows)
    require((len(rows), failed) == (RUNS, RUNS // 10), f"the summary has {len(rows)} runs, of which {failed} failed")
    show("summary", cost(run))
