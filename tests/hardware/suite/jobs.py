"""Checks on whole training jobs under torchrun and `gputrace run`, with three ranks on the one GPU."""

from functools import partial
from typing import Optional

from .machine import PROGRAMS
from .processes import Finished
from .trial import Check, Trial, require, succeeded

PROGRAM = "training_job.py"
FAULTY_RANK = 1
RULE_OF_FAULT = {
    "killed": "dead-rank",
    "raises": "dead-rank",
    "stuck": "missing-rank",
    "too-large": "out-of-memory",
    "bad-index": "device-assert",
    "endless-kernel": "stalled-kernel",
    "extra-barrier": "collective-mismatch",
    "count": "collective-mismatch",
    "uneven": "collective-mismatch",
    "opposite-orders": "deadlock",
}


def train(trial: Trial, wrapper: str, fault: str) -> Finished:
    trial.needs_hardware("way for ranks to share a GPU")
    python, *program = trial.python(PROGRAM, wrapper, fault, needs=["torch"])
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    machine = trial.machine
    own_libraries = ["env", f"LD_LIBRARY_PATH={machine.environment.get('LD_LIBRARY_PATH', '')}"]
    trial.traces.mkdir()
    variables = {"GPUTRACE_OUTPUT": str(trial.traces), "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    command = [str(machine.setup.tool), "run", "--", *own_libraries, *torchrun, *program]
    return trial.run(command, variables=machine.tool_variables() | variables)


def marked_line(fault: str) -> Optional[int]:
    lines = enumerate((PROGRAMS / PROGRAM).read_text().splitlines(), 1)
    return next((number for number, line in lines if fault in line.partition("  # ")[2].split()), None)


def healthy(trial: Trial, wrapper: str) -> None:
    succeeded(train(trial, wrapper, "none"))
    trial.expect_clean()


def faulty(trial: Trial, wrapper: str, fault: str) -> None:
    trial.observed["status"] = train(trial, wrapper, fault).status
    finding = trial.expect_rule(RULE_OF_FAULT[fault])
    require(finding["culprit_ranks"] == [FAULTY_RANK], f"ranks {finding['culprit_ranks']} are accused")
    if line := marked_line(fault):
        require((finding["location"] or {}).get("line") == line, f"it points at {finding['location']}, not line {line}")


CHECKS = [
    *(Check(f"{wrapper}-healthy", partial(healthy, wrapper=wrapper), 120) for wrapper in ("ddp", "fsdp")),
    *(Check(f"ddp-{fault}", partial(faulty, wrapper="ddp", fault=fault), 120) for fault in RULE_OF_FAULT),
    *(Check(f"fsdp-{fault}", partial(faulty, wrapper="fsdp", fault=fault), 120) for fault in ("raises", "uneven")),
]
