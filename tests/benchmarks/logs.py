"""How fast logs and Flight Recorder dumps are read."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from harness import CACHE, GPUTRACE, MIB, PROGRAMS, heading, measure, median_run, require, scratch, show

TRAINING = (
    "[rank{rank}]:2026-01-02 03:04:05,{n:03} INFO epoch 3 | step {n}/90000 | loss 2.{n:04} | lr 3.0e-04 | 1874 tok/s\n"
    "node{rank}:4100:4155 [0] NCCL INFO Channel 0{rank}/0 : {rank}[0] -> 1[1] via P2P/CUMEM\n"
    " 41%|████      | {n}/90000 [1:02:03<1:29:17,  9.91it/s]\r"
)
COLLECTIVES = (
    "node1:410{rank}:410{rank} [{rank}] NCCL INFO AllReduce: opCount {n:x} sendbuff 0x7f88e4000000 recvbuff "
    "0x7f88e4000000 count 25503912 datatype 6 op 0 root 0 comm 0x7f88e005a260 [nranks=8] stream 0x55f20d2f5db0\n"
)
ENDING = (
    '\n[rank5]: Traceback (most recent call last):\n[rank5]:   File "train.py", line 9, in <module>\n'
    "[rank5]: RuntimeError: CUDA error: an illegal memory access was encountered\n"
)


def write_log(path: Path, line: str, size: int) -> None:
    block = "".join(line.format(rank=n % 8, n=n // 8) for n in range(8000)).encode()
    with open(path, "wb") as file:
        for _ in range(size // len(block) + 1):
            file.write(block)
        file.write(ENDING.encode())


def long_logs(rounds: int) -> None:
    heading("A log whose last lines are the failure")
    for name, line, gigabytes in (
        ("training", TRAINING, 1),
        ("training", TRAINING, 10),
        ("NCCL's COLL", COLLECTIVES, 1),
    ):
        with scratch() as folder:
            log = folder / "job.log"
            write_log(log, line, gigabytes * 10**9)
            command = [GPUTRACE, "report", "--format", "json", log]
            run = median_run([measure(command, status=1) for _ in range(rounds if gigabytes == 1 else 1)])
            require(json.loads(run.output)["findings"][0]["culprit_ranks"] == [5], "the failure was not found")
            speed = log.stat().st_size / run.wall_s / 1e6
            ratio = run.wall_s / measure(["wc", "-l", log]).wall_s
            figure = f"{speed:.0f} MB/s, {run.peak_bytes / MIB:.0f} MiB, {ratio:.0f} times as long as wc -l"
            show(f"{gigabytes} GB of {name} lines", figure)


def against_torchfrtrace(rounds: int) -> None:
    heading("256 dumps of 2,000 entries, in whose last one rank differs")
    with scratch() as folder:
        measure([sys.executable, PROGRAMS / "write_flight_dumps.py", folder, 256, 2000, 77])
        ours = median_run([measure([GPUTRACE, "report", "--format", "json", folder], status=1) for _ in range(rounds)])
        require(json.loads(ours.output)["findings"][0]["culprit_ranks"] == [77], "the rank was not found")
        theirs = measure([CACHE / "torch13/bin/torchfrtrace", "--prefix", "rank_", folder])
        require("Culprit rank 77" in theirs.output + theirs.errors, "torchfrtrace did not find the rank")
    show("gputrace report", f"{ours.wall_s:.2f} s, {ours.peak_bytes / MIB:.0f} MiB")
    show("torchfrtrace", f"{theirs.wall_s:.1f} s, {theirs.peak_bytes / MIB:.0f} MiB")
    show("ratio", f"{theirs.wall_s / ours.wall_s:.0f}")
