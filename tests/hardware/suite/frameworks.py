"""Checks on PyTorch, Triton, CuPy and JAX."""

from collections import Counter
from functools import partial

from .trial import Check, Trial, require, succeeded

MARKER = "spin_kernel"  # torch_work.py launches it before and after the work that is counted.


def torch_work(trial: Trial, mode: str) -> list[str]:
    # cuDNN embeds NVIDIA's runtime, which cannot start on the simulator.
    return trial.python("torch_work.py", mode, *(["--no-cudnn"] if trial.machine.simulated else []), needs=["torch"])


def between_markers(kernels: list[str], source: str) -> list[str]:
    marks = [index for index, name in enumerate(kernels) if MARKER in name]
    require(len(marks) == 2, f"{source} has {len(marks)} of the 2 marker kernels")
    require(marks[1] > marks[0] + 1, f"{source} has no kernel between the markers")
    return kernels[marks[0] + 1 : marks[1]]


def torch_results(trial: Trial) -> None:
    trial.expect_unchanged(torch_work(trial, "train"))


def torch_graph(trial: Trial) -> None:
    program = torch_work(trial, "graph")
    traced = succeeded(trial.run(program, traced=True)).answer()
    trial.expect_clean()
    seen = trial.observed["replays"] = len(trial.events("graph-launch"))
    require(seen == traced["replays"], f"the program made {traced['replays']} replays, and the trace has {seen}")
    trial.needs_hardware("computed values to compare; the replays were counted")
    require(traced["correct"], "the graph's results are wrong under the shim")
    require(traced == succeeded(trial.run(program)).answer(), "the graph's results differ under the shim")


def torch_layouts(trial: Trial) -> None:
    succeeded(trial.run(torch_work(trial, "train"), traced=True))
    gaps = [gap["kind"] for gap in trial.expect_clean()["gaps"]]
    require("parameter-layout" not in gaps, f"the driver kept layouts from the shim: {trial.observed['gaps']}")
    launches = trial.events("launch")
    trial.observed |= {"launches": len(launches), "apis": Counter(launch["api"] for launch in launches)}
    require(any(launch["operands"] for launch in launches), "no launch has an operand")
    require(all(launch.get("symbol") for launch in launches), "some kernels have no name")


def profiled(trial: Trial, traced: bool) -> list[str]:
    kernels = succeeded(trial.run(torch_work(trial, "profile"), traced)).answer()["kernels"]
    return between_markers(kernels, f"the profile {'with' if traced else 'without'} the shim")


def torch_profiler(trial: Trial) -> None:
    trial.needs_hardware("CUPTI")
    plain, traced = Counter(profiled(trial, False)), Counter(profiled(trial, True))
    trial.observed |= {"kernels": sum(plain.values()), "lost": plain - traced, "gained": traced - plain}
    require(plain == traced, "the profiler sees other kernels beside the shim")
    trial.expect_clean()


def torch_launch_counts(trial: Trial) -> None:
    trial.needs_hardware("CUPTI")
    theirs = profiled(trial, True)
    ours = between_markers([launch.get("symbol", "") for launch in trial.events("launch")], "the trace")
    trial.observed |= {"profiler": len(theirs), "gputrace": len(ours)}
    if len(ours) != len(theirs):
        trial.observed |= {"profiler_kernels": Counter(theirs), "gputrace_kernels": Counter(ours)}
    require(len(ours) == len(theirs), f"the profiler counts {len(theirs)} launches, and gputrace {len(ours)}")


def torch_fault(trial: Trial, mode: str, rule: str) -> None:
    program = trial.python("torch_faults.py", mode, needs=["torch"])
    location = trial.expect_fault(program, rule, ["--kernel", "nll_loss:assert"])["location"]
    require(location and location["file"].endswith("torch_faults.py"), f"the finding points elsewhere: {location}")


def triton_results(trial: Trial) -> None:
    trial.expect_unchanged(trial.python("triton_work.py", needs=["torch", "triton"]))
    require(any("scale_and_add" in launch.get("symbol", "") for launch in trial.events("launch")), "no Triton launch")


def cupy_results(trial: Trial) -> None:
    trial.needs_hardware("private driver tables, which CuPy's runtime needs")
    trial.expect_unchanged(trial.python("cupy_work.py", "healthy", needs=["cupy"]))
    require(any("add_index" in launch.get("symbol", "") for launch in trial.events("launch")), "no RawKernel launch")


def cupy_out_of_memory(trial: Trial) -> None:
    trial.needs_hardware("private driver tables, which CuPy's runtime needs")
    trial.expect_fault(trial.python("cupy_work.py", "too-large", needs=["cupy"]), "out-of-memory")


def jax_results(trial: Trial) -> None:
    trial.needs_hardware("private driver tables, which XLA's libraries need")
    trial.expect_unchanged(trial.python("jax_work.py", needs=["jax"]))


def jax_out_of_memory(trial: Trial) -> None:
    trial.needs_hardware("private driver tables, which XLA's libraries need")
    trial.expect_fault(trial.python("jax_work.py", "too-large", needs=["jax"]), "out-of-memory")


def expandable_segments(trial: Trial) -> None:
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    run = trial.run(trial.python("torch_faults.py", "fills-up", needs=["torch"]), traced=True, variables=settings)
    require(run.status != 0, "the GPU did not fill up")
    data = trial.observed["data"] = trial.expect_rule("out-of-memory")["data"]
    require(data["own_bytes"] > data["total_bytes"] // 2, "the mapped segments are not counted as the process's own")


CHECKS = [
    Check("torch-results", torch_results, 150),
    Check("triton-results", triton_results, 150),
    Check("jax-results", jax_results, 150),
    Check("cupy-results", cupy_results, 150),
    Check("torch-profiler", torch_profiler, 150),
    Check("torch-launch-counts", torch_launch_counts, 150),
    Check("torch-layouts", torch_layouts),
    Check("torch-graph", torch_graph),
    Check("torch-bad-ordinal", partial(torch_fault, mode="bad-ordinal", rule="invalid-ordinal")),
    Check("torch-device-assert", partial(torch_fault, mode="bad-label", rule="device-assert")),
    Check("torch-out-of-memory", partial(torch_fault, mode="too-large", rule="out-of-memory")),
    Check("cupy-out-of-memory", cupy_out_of_memory),
    Check("jax-out-of-memory", jax_out_of_memory),
    Check("torch-expandable-segments", expandable_segments, 60, alone=True),
]
