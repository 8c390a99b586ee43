"""paced_job.py PLAN: a training loop with one habit, which tests/accuracy/slowdowns.py has chosen."""

import gc
import json
import random
import sys
import time

from gpu import RANK, SIZE
from training import Trainer, from_loader, save

plan = json.loads(sys.argv[1])
kind, delay, base = plan["kind"], plan["delay"], plan["base"]
is_culprit = plan["culprit"] in (RANK, None)
own, common = random.Random(plan["seed"] * 64 + RANK), random.Random(plan["seed"])


class Garbage:
    """Makes a collection take a known time, however busy the machine is."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(delay)


def jitter():
    if own.random() < plan["noise"]:
        time.sleep(own.expovariate(8 / base))


def batches():
    for step in range(plan["steps"]):
        if kind == "generator" and is_culprit:
            time.sleep(delay)
        yield step


trainer = Trainer()
gc.freeze()
gc.disable()
for step in batches():
    turn = common.randrange(SIZE)
    is_due = is_culprit and step >= plan["onset"]
    if kind == "loader" and is_due:
        from_loader(time.sleep, delay)
    if kind == "bursty-loader" and is_due and step % 4 == 0:
        from_loader(time.sleep, 4 * delay)
    if kind == "warm-up" and step < 6:
        time.sleep(6 * base), trainer.load_code()
    if kind == "compilation":
        time.sleep(delay), trainer.load_code()
    jitter()
    trainer.upload()
    trainer.forward()
    if kind == "gpu-before-wait":
        trainer.wait()
    if kind == "collection" and turn == RANK:
        Garbage(), gc.collect()
    if kind == "uneven" and turn == RANK:
        time.sleep(delay)
    if kind == "many-launches":
        for _ in range(2000):
            trainer.forward("small")
    jitter()
    trainer.update()
    if kind == "hidden-loader" and is_culprit:
        from_loader(time.sleep, 0.7 * base)
    trainer.wait()
    if kind == "logging" and is_due:
        time.sleep(delay)
    if kind == "checkpoint" and step % 8 == 7 and RANK == 0:
        save(time.sleep, 8 * base)
    if kind == "evaluation" and step % 10 == 9 and is_culprit:
        time.sleep(8 * base)
