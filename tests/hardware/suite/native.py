"""Checks on a program built by nvcc, with the shared and with the static runtime."""

from functools import partial

from .compiler import RUNTIMES, build
from .trial import Check, Trial, require, succeeded


def results(trial: Trial, runtime: str) -> None:
    trial.expect_unchanged([build(trial, runtime), "healthy"])


def launches(trial: Trial, runtime: str) -> None:
    made = succeeded(trial.run([build(trial, runtime), "healthy"], traced=True)).answer()["launches"]
    devices = trial.expect_clean()["processes"][0]["devices"]
    require(devices and devices[0]["uuid"] == trial.machine.gpu["uuid"], f"the trace names another GPU: {devices}")
    seen = trial.events("launch")
    trial.observed |= {"made": made, "seen": len(seen), "apis": sorted({launch["api"] for launch in seen})}
    require(len(seen) == made, f"the program made {made} launches, and the trace has {len(seen)}")
    for launch in seen:
        require("add_index" in launch.get("kernel", ""), f"a launch has the wrong name: {launch}")
        require((launch["grid"], launch["block"]) == ([4, 1, 1], [64, 1, 1]), f"a launch has the wrong size: {launch}")
        require([each["device"] for each in launch["operands"]] == [0], f"a launch has the wrong operands: {launch}")


def graph(trial: Trial, runtime: str) -> None:
    program = [build(trial, runtime), "graph"]
    traced = succeeded(trial.run(program, traced=True)).answer()
    require(traced == succeeded(trial.run(program)).answer(), "the graph's results differ under the shim")
    trial.expect_clean()
    seen = {
        "launches": sum(launch.get("captured", False) for launch in trial.events("launch")),
        "replays": len(trial.events("graph-launch")),
    }
    trial.observed |= {"made": traced, "seen": seen}
    require(all(traced[name] == count for name, count in seen.items()), f"made {traced}, but the trace has {seen}")


def wrong_architecture(trial: Trial, runtime: str) -> None:
    trial.expect_fault([build(trial, runtime, wrong_architecture=True), "healthy"], "no-kernel-image")


def bad_ordinal(trial: Trial, runtime: str) -> None:
    trial.expect_fault([build(trial, runtime), "bad-ordinal"], "invalid-ordinal")


def host_pointer(trial: Trial, runtime: str) -> None:
    program = [build(trial, runtime), "host-pointer"]
    legal = trial.observed["pageable_access"] = trial.machine.gpu["pageable_access"]
    if legal:
        # Under HMM or ATS the program is correct, and the mistake would be to accuse it.
        succeeded(trial.run(program, traced=True))
        trial.expect_clean()
        return
    data = trial.expect_fault(program, "wrong-device-operand", ["--kernel", "add_index:illegal-address"])["data"]
    require((data["argument"], data["operand_device"]) == (1, "cpu"), f"the wrong operand is accused: {data}")


def null_pointer(trial: Trial, runtime: str) -> None:
    program = [build(trial, runtime), "null-pointer"]
    finding = trial.expect_fault(program, "delayed-error", ["--kernel", "add_index:illegal-address"])
    require("add_index" in str(finding["data"]), f"the kernel is not a suspect: {finding['data']}")


def device_assert(trial: Trial, runtime: str) -> None:
    program = [build(trial, runtime), "assert"]
    summary = trial.expect_fault(program, "device-assert", ["--kernel", "check_label:assert"])["summary"]
    require("check_label" in summary, f"the kernel is not named: {summary}")


def out_of_memory(trial: Trial, runtime: str) -> None:
    culprits = trial.expect_fault([build(trial, runtime), "fill"], "out-of-memory")["culprits"]
    require([each["gpu_uuid"] for each in culprits] == [trial.machine.gpu["uuid"]], f"the wrong GPU: {culprits}")


FAULTS = (wrong_architecture, bad_ordinal, host_pointer, null_pointer, device_assert, out_of_memory)
CHECKS = [
    Check(f"{body.__name__.replace('_', '-')}-{runtime}", partial(body, runtime=runtime), 60, body is out_of_memory)
    for body in (results, launches, graph, *FAULTS)
    for runtime in RUNTIMES
]
