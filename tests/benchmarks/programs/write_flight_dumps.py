"""Writes the job of write_job.cpp as Flight Recorder dumps: FOLDER RANKS COLLECTIVES CULPRIT."""

import pickle
import sys
from pathlib import Path

BUCKETS_PER_STEP = 10
STACK_DEPTH = 8
BUCKET_ELEMENTS = 1 << 20
# Shared between entries, which makes the dumps as cheap to load as they can be.
FRAMES = [
    {"name": f"level{depth}", "filename": "/job/train.py", "line": 10 * (depth + 1)}
    for depth in reversed(range(STACK_DEPTH))
]


def entry(index, finished, extra_elements=0):
    elements = BUCKET_ELEMENTS + index % BUCKETS_PER_STEP + extra_elements
    return {
        "record_id": index,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": index + 1,
        "p2p_seq_id": 0,
        "op_id": index + 1,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": 1_700_000_000_000_000_000 + index * 1_000_000,
        "input_sizes": [[elements]],
        "input_dtypes": ["Float"],
        "output_sizes": [[elements]],
        "output_dtypes": ["Float"],
        "state": "completed" if finished else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "retired": finished,
        "timeout_ms": 600_000,
        "is_p2p": False,
        "frames": FRAMES,
    }


def main():
    folder = Path(sys.argv[1])
    ranks, collectives, culprit = map(int, sys.argv[2:])
    groups = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(ranks)))}}
    agreed = [entry(index, finished=True) for index in range(collectives - 1)]
    for rank in range(ranks):
        last = entry(collectives - 1, finished=False, extra_elements=int(rank == culprit))
        dump = {"version": "2.10", "pg_config": groups, "entries": [*agreed, last]}
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump))


main()
