"""Checks on what tells the machine's faults from the job's: Xids, NVML, the driver's log and NCCL's own words."""

from typing import Any

from .compiler import build
from .nccl import COUNT
from .probes import note
from .processes import Finished
from .trial import UNAVAILABLE, Check, Skipped, Trial, require, succeeded

FAULTY_KERNEL = ["--kernel", "write_one:illegal-address"]


def ask(trial: Trial, question: str, traced: bool = False) -> Any:
    simulate = FAULTY_KERNEL if question == "xids-without-root" else []
    return succeeded(trial.run(trial.python("fault_probe.py", question), traced, simulate=simulate)).answer()


def xids_without_root(trial: Trial) -> None:
    note(trial, ask(trial, "xids-without-root"), registers=True, hears_31=True)


def xid_under_run(trial: Trial) -> None:
    command = [str(trial.machine.setup.tool), "run", "--", *trial.python("fault_probe.py", "fault")]
    trial.traces.mkdir()
    run = trial.run(command, variables={"GPUTRACE_OUTPUT": str(trial.traces)}, simulate=FAULTY_KERNEL)
    require(run.status != 0, "the faulty kernel did not fail")
    finding = trial.expect_rule("delayed-error")
    trial.observed["evidence"] = finding["evidence"]
    require(finding["action"] == "fix-job", f"a kernel's own fault calls for {finding['action']}")
    require(31 in finding["data"]["xids"], "no Xid 31 goes with the kernel")


def nvml_cost(trial: Trial) -> None:
    note(trial, ask(trial, "nvml-cost"), within_patience=True)


def driver_log(trial: Trial) -> None:
    plain = trial.observed["plain"] = ask(trial, "driver-log")
    traced = trial.observed["traced"] = ask(trial, "driver-log", traced=True)
    # Before CUDA 13.2, asking for one too many is the only way to count a kernel's parameters.
    others = [message for message in traced["messages"] if "GetParamInfo" not in message]
    require(len(others) == len(plain["messages"]), "the shim's own calls go into the driver's log")


def lone_rank(trial: Trial, **variables: str) -> Finished:
    program = trial.python("nccl_rank.py", str(trial.log("unique-id")), str(COUNT))
    run = trial.run(program, traced=True, variables={"RANK": "0", "WORLD_SIZE": "1", **variables})
    if run.status == UNAVAILABLE:
        raise Skipped(run.errors.strip())
    return run


def no_interface(trial: Trial) -> None:
    trial.needs_hardware("network interfaces")
    require(lone_rank(trial, NCCL_SOCKET_IFNAME="=absent0").status != 0, "NCCL started without an interface")
    finding = trial.expect_rule("network-error")
    trial.observed["evidence"] = finding["evidence"]
    require(finding["data"]["cause"] == "no-interface", f"NCCL's words were read as {finding['data']['cause']}")


def empty_mask(trial: Trial) -> None:
    run = trial.run([build(trial, "static"), "healthy"], traced=True, variables={"CUDA_VISIBLE_DEVICES": ""})
    require(run.status != 0, "the program ran without a GPU")
    trial.expect_rule("cuda-unavailable")


def injection_variable(trial: Trial) -> None:
    """Whether the driver opens CUDA_INJECTION64_PATH for a program that links its runtime statically."""
    trial.needs_hardware("injection by the driver")
    variables = {"CUDA_INJECTION64_PATH": "libgputrace-absent.so", "LD_DEBUG": "libs"}
    run = trial.run([build(trial, "static"), "healthy"], variables=variables)
    note(trial, {"is_opened": "libgputrace-absent.so" in run.errors}, is_opened=True)


CHECKS = [
    # Before all others, since other checks' faults raise Xids too.
    Check("fact-xids-without-root", xids_without_root, 30, first=True, judges=False),
    Check("xid-under-run", xid_under_run, 30, first=True),
    Check("fact-nvml-cost", nvml_cost, 30, first=True, judges=False),
    Check("driver-log", driver_log, 30),
    Check("nccl-no-interface", no_interface, 60),
    Check("empty-mask", empty_mask, 60),
    Check("fact-injection-variable", injection_variable, 60, judges=False),
]
