"""Checks on NCCL, with every rank on the one GPU."""

import time

from .processes import Finished, TimedOut, run_together
from .trial import UNAVAILABLE, Check, Skipped, Trial, require, succeeded

COUNT = 1024


def run_ranks(trial: Trial, counts: list[int], traced: bool, own_hosts: bool, seconds: float = 40) -> list[Finished]:
    meeting = str(trial.log("unique-id"))
    commands = []
    for rank, count in enumerate(counts):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(len(counts))}
        if own_hosts:
            # NCCL then takes the ranks for two machines, and joins them by socket.
            variables["NCCL_HOSTID"] = f"gputrace-host-{rank}"
        # The simulator's NCCL ignores that variable, so there the hosts really are two.
        node = ["--node", str(rank if own_hosts else 0)]
        commands.append(trial.command(trial.python("nccl_rank.py", meeting, str(count)), traced, variables, node))
    runs = run_together(commands, min(trial.deadline, time.monotonic() + seconds))
    if runs[0].status == UNAVAILABLE:
        raise Skipped(runs[0].errors.strip())
    return runs


def needs_two_hosts(trial: Trial) -> list[Finished]:
    problem = "two ranks with different NCCL_HOSTIDs do not work here, even without the shim"
    try:
        runs = run_ranks(trial, [COUNT, COUNT], traced=False, own_hosts=True)
    except TimedOut as error:
        raise Skipped(f"{problem}: {error}") from error
    for run in runs:
        if run.status != 0:
            raise Skipped(f"{problem}: {run.describe()}")
    return runs


def expect_healthy(trial: Trial, plain: list[Finished], own_hosts: bool) -> None:
    traced = run_ranks(trial, [COUNT] * len(plain), traced=True, own_hosts=own_hosts)
    answers = trial.observed["answers"] = [succeeded(run).answer() for run in traced]
    require(answers == [succeeded(run).answer() for run in plain], "the results differ under the shim")
    require(all(answer["correct"] for answer in answers), "the sums are wrong")
    seen = [process["collectives"] for process in trial.expect_clean()["processes"]]
    require(seen == [answer["collectives"] for answer in answers], f"the trace has {seen} collectives")


def one_rank(trial: Trial) -> None:
    expect_healthy(trial, run_ranks(trial, [COUNT], traced=False, own_hosts=False), own_hosts=False)


def two_ranks(trial: Trial) -> None:
    expect_healthy(trial, needs_two_hosts(trial), own_hosts=True)


def duplicate_gpu(trial: Trial) -> None:
    runs = run_ranks(trial, [COUNT, COUNT], traced=True, own_hosts=False)
    trial.observed["endings"] = [run.describe() for run in runs]
    require(all(run.status != 0 for run in runs), "NCCL accepted two ranks on one GPU")
    finding = trial.expect_rule("duplicate-gpu")
    require(finding["data"]["gpu_uuid"] == trial.machine.gpu["uuid"], f"the wrong GPU: {finding['data']}")


def count_mismatch(trial: Trial) -> None:
    needs_two_hosts(trial)
    # NCCL may hang, fail or finish; the finding must be the same.
    runs = run_ranks(trial, [COUNT, 2 * COUNT], traced=True, own_hosts=True)
    trial.observed["endings"] = [run.describe() for run in runs]
    accused = trial.expect_rule("collective-mismatch")["culprit_ranks"]
    require(accused == [], f"one against one is a tie, but ranks {accused} are accused")


def torch_one_rank(trial: Trial) -> None:
    """PyTorch imports NCCL's functions, where nccl_rank.py finds them with dlsym."""
    program = trial.python("torch_work.py", "all-reduce", needs=["torch"])
    answer = succeeded(trial.run(program, traced=True)).answer()
    require(answer["correct"], "the sum is wrong")
    trial.expect_clean()
    counts = trial.observed["counts"] = [collective["count"] for collective in trial.events("collective")]
    require(answer["count"] in counts, f"the all_reduce of {answer['count']} values is not in the trace")


CHECKS = [
    Check("nccl-torch", torch_one_rank),
    Check("nccl-one-rank", one_rank),
    Check("nccl-duplicate-gpu", duplicate_gpu),
    Check("nccl-two-ranks", two_ranks),
    Check("nccl-count-mismatch", count_mismatch),
]
