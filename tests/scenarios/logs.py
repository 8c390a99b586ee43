"""Logs and Flight Recorder dumps, written from their documented formats."""

import json
import os
import pickle
import textwrap

NOW_NS = 1_767_323_045 * 10**9
SECOND = 10**9


def traceback(message, rank=None, line=33, function="<module>"):
    text = f"""\
Traceback (most recent call last):
  File "/job/train.py", line {line}, in {function}
    loss = model(batch)
           ^^^^^^^^^^^^
  File "/env/lib/python3.12/site-packages/torch/nn/modules/module.py", line 1751, in _call_impl
    return forward_call(*args, **kwargs)
{message}
"""
    return text if rank is None else textwrap.indent(text, f"[rank{rank}]: ", lambda line: True)


def watchdog(rank, release="2.6", operation="ALLREDUCE", count=10, sequence=7, group="0(default_pg)", member=None):
    member = rank if member is None else member
    head = f"[rank{rank}]:[E102 03:14:05.{rank:09} ProcessGroupNCCL.cpp:616] " if release != "2.0" else "[E x.cpp:821] "
    sizes = "" if release == "2.0" else f"NumelIn={count}, NumelOut={count}, "
    timeout = (
        f"[Rank {member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, "
        f"OpType={operation}, {sizes}Timeout(ms)=600000) ran for 600012 milliseconds before timing out."
    )
    tag = f"[PG {group} Rank {member}]" if release == "2.4" else f"[PG ID 1 PG GUID {group} Rank {member}]"
    status = f" failure detected by watchdog at work sequence id: {sequence} PG status: last enqueued work: {sequence},"
    status += f" last completed work: {sequence - 1}"
    if release in ("2.4", "2.5"):
        status = f"Exception (either an error or timeout) detected by watchdog at work: {sequence}, last enqueued NCCL "
        status += f"work: {sequence}, last completed NCCL work: {sequence - 1}."
    if release == "2.0":
        return f"{head}{timeout}\n"
    last = f"{tag} Process group watchdog thread terminated with exception: {timeout}"
    return f"{head}{timeout}\n{head}{tag} {status}\n{head}{last}\n  what():  {last}\n"


def summary(codes, host="node1", first_rank=0):
    """torchrun's, of {local rank: exit code}. It calls the first the root cause."""
    head = "0102 03:14:09.000000 900 torch/distributed/elastic/multiprocessing/api.py:897]"
    root = next(iter(codes))
    text = "".join(f"W{head} Sending process {1000 + n} closing signal SIGTERM\n" for n in codes if codes[n] == -15)
    text += f"E{head} failed (exitcode: {codes[root]}) local_rank: {root} (pid: {1000 + root}) of binary: python\n"
    text += traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ").replace("train.py", "run")
    text += "=" * 60 + "\ntrain.py FAILED\n" + "-" * 60 + "\nFailures:\n"
    for local in [*list(codes)[1:], root]:
        text += "Root Cause (first observed failure):\n" * (local == root)
        text += f"[{local}]:\n  time      : 2026-01-02_03:14:09\n  host      : {host}\n"
        text += f"  rank      : {first_rank + local} (local_rank: {local})\n"
        text += f"  exitcode  : {codes[local]} (pid: {1000 + local})\n  error_file: <N/A>\n  traceback : none\n"
    return text + "=" * 60 + "\n"


def steps(count=20):
    return "".join(f"step {step}: loss {2 - step / 100:.3f}\n" for step in range(count))


def entry(sequence, name="all_reduce", size=10, done=True, group=("0", "default_pg"), line=33, **more):
    frames = [{"name": "all_reduce", "filename": "/env/site-packages/torch/distributed/c10d.py", "line": 9}]
    return {
        "pg_id": int(group[0]),
        "process_group": group,
        "collective_seq_id": sequence,
        "p2p_seq_id": 0,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": NOW_NS + sequence * 1000,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "output_sizes": [[size]],
        "output_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "timeout_ms": 600000,
        "frames": [*frames, {"name": "train", "filename": "/job/train.py", "line": line}],
    } | more


def write_dump(folder, rank, entries, size=4, groups=None, first_record=0, form="pickle", age=0):
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}}
    config |= {
        name: {"name": name, "desc": text, "ranks": str(ranks)} for (name, text), ranks in (groups or {}).items()
    }
    entries = [
        one | {"record_id": first_record + n, "time_created_ns": one["time_created_ns"] - age * SECOND}
        for n, one in enumerate(entries)
    ]
    dump = {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}
    path = folder / f"dump_{rank}"
    if form == "json":
        path.write_text(json.dumps(dump | {"entries": [one | {"frames": None} for one in entries]}, sort_keys=True))
    else:
        path.write_bytes(pickle.dumps(dump, 2 if form == "pickle" else 5))
    os.utime(path, ns=(NOW_NS + (601 - age) * SECOND,) * 2)
    return path


def history(count=5):
    return [entry(sequence) for sequence in range(1, count + 1)]
