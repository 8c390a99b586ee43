"""launcher.py WORLD SHIM: starts one world of job.json, and looks after its ranks as torchrun does."""

import json
import os
import signal
import sys
import time

with open("job.json") as file:
    job = json.load(file)
plan, world, shim = job["plan"], int(sys.argv[1]), sys.argv[2]
signals = []


class ChildFailedError(Exception):
    pass


class SignalException(Exception):
    pass


def sabotage_of(process):
    """The simulator's settings, which it reads in each process."""
    kernels, errors = [], []
    for sabotage in plan["sabotage"]:
        worker, kind, nth = sabotage["worker"], sabotage["kind"], sabotage["nth"]
        if worker not in process["workers"]:
            continue
        if kind in ("system", "remote"):
            errors.append(f"{plan['groups'][sabotage['group']]['workers'].index(worker)}:{kind}:{nth}")
        else:
            effect = "hang" if kind == "hang" else f"slow={sabotage['milliseconds']}"
            kernels.append(f"{sabotage['kernel']}:{effect}:nth={nth}:gpu={plan['workers'][worker]['device']}")
    settings = {"SIMULATE_KERNEL": ";".join(kernels), "SIMULATE_NCCL_ERROR": ";".join(errors)}
    return {name: value for name, value in settings.items() if value}


def start(index, programs, attempt):
    process = plan["processes"][index]
    variables = {
        "RANK": process["rank"],
        "LOCAL_RANK": process["rank"],
        "WORLD_SIZE": process["world_size"],
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500 + world,
        "LD_PRELOAD": shim,
    }
    if plan["counts_restarts"]:
        variables["TORCHELASTIC_RESTART_COUNT"] = attempt
    if programs == "workers":
        variables |= sabotage_of(process)
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return os.posix_spawn(sys.executable, [sys.executable, "-S", "train.py", str(index), programs], environment)


def succeeds(programs, attempt):
    members = [index for index, process in enumerate(plan["processes"]) if process["world"] == world]
    living = {start(index, programs, attempt) for index in members}
    failed = False
    while living and not signals and (plan["launcher_is_tolerant"] or not failed):
        time.sleep(0.1)
        for pid in list(living):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                living.remove(pid)
                failed = failed or status != 0
    for pid in living:
        os.kill(pid, signal.SIGTERM)
    for pid in living:
        os.waitpid(pid, 0)
    if signals:
        raise SignalException(f"Process {os.getpid()} got signal: {signals[0]}")
    return not failed


signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
if plan["failed_attempt"]:
    succeeds("failed_attempt", 0)
if not succeeds("workers", 1 if plan["failed_attempt"] else 0) and not job["truth"]["recovered_from"]:
    if plan["launcher_is_tolerant"]:
        sys.exit(1)
    raise ChildFailedError("train.py FAILED")
