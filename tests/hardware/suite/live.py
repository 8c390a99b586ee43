"""Checks on CUPTI, and on attaching to a job that is already running."""

import json
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .compiler import RUNTIMES, build
from .frameworks import torch_work
from .trial import Check, Skipped, Trial, require, succeeded

CLOCK_ERROR_NS = 200_000  # CUPTI maps the GPU's clock onto the host's only roughly.


def cupti_library(trial: Trial) -> str:
    setup = trial.machine.setup
    home = Path(setup.simulate[0]).parent if setup.simulate else setup.nvcc.resolve().parents[1]
    places = ("cupti", "lib64", "lib", "extras/CUPTI/lib64")
    for path in (path for place in places for path in sorted(home.glob(f"{place}/libcupti.so*"))):
        return str(path)
    raise Skipped(f"there is no libcupti.so under {home}")


def kernel_times(trial: Trial, runtime: str) -> None:
    program = [build(trial, runtime), "healthy"]
    answer = succeeded(trial.run(program, True, {"GPUTRACE_CUPTI": cupti_library(trial)})).answer()
    trial.expect_clean()
    require(answer["correct"] or trial.machine.simulated, "the results are wrong with CUPTI")
    runs = [run for run in trial.events("kernel-run") if "add_index" in run["symbol"]]
    require(len(runs) == answer["launches"], f"{len(runs)} runs of {answer['launches']}: {trial.observed['gaps']}")
    require(all(run["launched_ns"] for run in runs), "some runs are not tied to their launches")
    delays = trial.observed["delays_ns"] = [run["time_ns"] - run["launched_ns"] for run in runs]
    require(min(delays) > -CLOCK_ERROR_NS, "a kernel ran before its launch")


def beside_profiler(trial: Trial) -> None:
    trial.needs_hardware("CUPTI for PyTorch")
    run = trial.run(torch_work(trial, "profile"), True, {"GPUTRACE_CUPTI": "1"})
    trial.report()
    trial.observed |= {"status": run.status, "errors": run.errors[-600:], "runs": len(trial.events("kernel-run"))}
    trial.observed["profiled"] = len(run.answer()["kernels"]) if run.status == 0 else None


def attach_to_loop(trial: Trial, runtime: str, *options: str) -> None:
    """Leaves the tool's report in attach.json, and requires that the job goes on and ends well."""
    variables = trial.machine.tool_variables() | {
        "GPUTRACE_CUPTI": cupti_library(trial) if "--cupti" in options else ""
    }
    settings = [f"{name}={value}" for name, value in variables.items()]
    tool = ["env", *settings, str(trial.machine.setup.tool), "attach", "--format=json", "-oattach.json", *options]
    script = f"""
        "$0" loop & job=$!
        until [ -e ready ]; do kill -0 $job || exit 1; sleep 0.1; done
        {shlex.join(tool)} $job; status=$?
        touch stop; wait $job && exit $status
    """
    trial.traces.mkdir()
    run = trial.run(["sh", "-c", script, build(trial, runtime)], variables={"GPUTRACE_OUTPUT": str(trial.traces)})
    require(succeeded(run).answer()["correct"] or trial.machine.simulated, "the job's results are wrong afterwards")


def attach(trial: Trial) -> None:
    attach_to_loop(trial, "shared")
    report = json.loads((trial.folder / "attach.json").read_text())
    trial.observed["snapshot"] = report["processes"][0]["snapshot"]
    functions = [frame["function"] or "" for stack in report["stacks"] for frame in stack["frames"]]
    require(any("loop" in name or "main" in name for name in functions), f"the stacks have only {functions}")


def inject(trial: Trial, runtime: str, options: Sequence[str] = ()) -> None:
    attach_to_loop(trial, runtime, "--inject", "--duration=1", *options)
    trial.expect_clean()
    launches = trial.events("launch")
    trial.observed |= {"launches": len(launches), "runs": len(trial.events("kernel-run"))}
    require(any("add_index" in launch.get("symbol", "") for launch in launches), "no launch was seen and named")


CHECKS = [
    *(Check(f"cupti-times-{name}", partial(kernel_times, runtime=name)) for name in RUNTIMES),
    Check("cupti-beside-torch-profiler", beside_profiler, 150, judges=False),
    Check("attach", attach),
    Check("inject-shared", partial(inject, runtime="shared")),
    Check("inject-cupti-static", partial(inject, runtime="static", options=["--cupti"])),
]
