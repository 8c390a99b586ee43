"""Asks the driver, without the shim, about behaviour that NVIDIA does not document."""

import json
from functools import partial
from typing import Any

from .compiler import RUNTIMES, build, nvcc, target_flags
from .machine import PROGRAMS
from .trial import Check, Trial, require, succeeded

# Each mask, and the number of GPUs that PyTorch's imitation of the driver expects from it.
MASKS = {
    "0": 1,
    "": 0,
    "-1": 0,
    "0,0": 0,
    "0, 99": 1,
    " 0": 1,
    "0gpu2": 1,
    "0;1": 1,
    "0-1": 1,
    "0,": 1,
    ",0": 0,
    "99,0": 0,
    "all": 0,
    '"0"': 0,
    "[0]": 0,
    "{uuid}": 1,
    "0,{uuid}": 1,
}


def ask(trial: Trial, *question: str, **variables: str) -> Any:
    return succeeded(trial.run(trial.python("driver_probe.py", *question), variables=variables)).answer()


def note(trial: Trial, answer: dict[str, Any], **expected: Any) -> list[str]:
    """Records an answer beside what gputrace believes, and returns where they differ."""
    differences = [
        f"{name} is {answer[name]}, not {value}" for name, value in expected.items() if answer[name] != value
    ]
    trial.observed |= {"answer": answer, "expected": expected, "differences": differences}
    trial.remark = "; ".join(differences) or "as expected"
    return differences


def insist(trial: Trial, answer: dict[str, Any], **expected: Any) -> None:
    differences = note(trial, answer, **expected)
    require(not differences, f"the shim assumes otherwise: {'; '.join(differences)}")


def ask_about_kernel(trial: Trial, question: str) -> Any:
    flags = [*target_flags(trial.machine.gpu["sm"]), "-fatbin", str(PROGRAMS / "layout.cu")]
    return ask(trial, question, nvcc(trial, "layout.fatbin", flags))


def kernel_handles(trial: Trial) -> None:
    insist(trial, ask_about_kernel(trial, "kernel-as-function"), cuFuncGetName=400, cuFuncGetParamInfo=400)


def parameter_list(trial: Trial) -> None:
    layout = {"parameters": [[0, 4], [8, 8], [16, 12]], "end": 1}
    insist(trial, ask_about_kernel(trial, "parameters"), kernel=layout, function=layout)


def count_before_init(trial: Trial) -> None:
    insist(trial, ask(trial, "count-before-init"), first=3, second=3, count_after_hiding=0)


def entry_points(trial: Trial, runtime: str) -> None:
    run = succeeded(trial.run([build(trial, runtime, sources=("native", "resolver_spy")), "healthy"]))
    made, calls = (json.loads(line) for line in run.output.splitlines())
    answer = {
        "calls": calls,
        "launches": sum(count for name, count in calls.items() if name.startswith("cuLaunch")),
        "loads_seen": any(count for name, count in calls.items() if "Load" in name),
    }
    # The shim also sees the shared runtime's own exports; of the static one it has nothing else.
    (insist if runtime == "static" else note)(trial, answer, launches=made["launches"], loads_seen=True)


def masks(trial: Trial) -> None:
    answers = {
        mask: ask(trial, "count", CUDA_VISIBLE_DEVICES=mask.format(uuid=trial.machine.gpu["uuid"][:16]))
        for mask in MASKS
    }
    note(trial, {mask: answer["count"] for mask, answer in answers.items()}, **MASKS)
    trial.observed["cuInit"] = {mask: answer["cuInit"] for mask, answer in answers.items()}


def late_mask(trial: Trial) -> None:
    note(trial, ask(trial, "late-mask"), read_at_init=True, later_change_ignored=True)


def fork(trial: Trial) -> None:
    note(trial, ask(trial, "fork"), child_result=3)


def nvml(trial: Trial) -> None:
    answer = ask(trial, "nvml", CUDA_VISIBLE_DEVICES="", CUDA_DEVICE_ORDER="FASTEST_FIRST")
    note(trial, answer, uuids=ask(trial, "nvml")["uuids"])


def runtime_side_effects(trial: Trial) -> None:
    answer = succeeded(trial.run([build(trial, "shared"), "side-effects"])).answer()
    note(
        trial, answer, context_after_queries=0, context_after_set_device=1, error_after_driver_failure=0, error_kept=101
    )


def missing_code_errors(trial: Trial) -> None:
    program = build(trial, "shared", wrong_architecture=True)
    note(trial, succeeded(trial.run([program, "error-codes"])).answer(), launch=209, attributes=209, symbol=209)


def devices_command(trial: Trial) -> None:
    command = [str(trial.machine.setup.tool), "devices", "--format", "json"]
    devices = json.loads(succeeded(trial.run(command, variables=trial.machine.tool_variables())).output)["devices"]
    trial.observed["devices"] = devices
    gpu = trial.machine.gpu
    first = [(each["uuid"], each["compute_capability"]) for each in devices if each["ordinal"] == 0]
    require(first == [(gpu["uuid"], f"{gpu['sm'] // 10}.{gpu['sm'] % 10}")], f"cuda:0 is {first}, not {gpu}")


CHECKS = [
    Check("fact-masks", masks, judges=False),
    Check("fact-late-mask", late_mask, 30, judges=False),
    Check("fact-fork", fork, 30, judges=False),
    Check("fact-nvml", nvml, 30, judges=False),
    Check("fact-runtime-side-effects", runtime_side_effects, 60, judges=False),
    Check("fact-missing-code-errors", missing_code_errors, 60, judges=False),
    Check("driver-kernel-handles", kernel_handles, 60),
    Check("driver-parameter-list", parameter_list, 60),
    Check("driver-count-before-init", count_before_init, 30),
    *(Check(f"entry-points-{name}", partial(entry_points, runtime=name), judges=name == "static") for name in RUNTIMES),
    Check("devices", devices_command, 30),
]
