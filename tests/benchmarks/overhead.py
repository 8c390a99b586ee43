"""What the shim adds to one call, and how much room it takes, against libraries that do no work."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lttng
from harness import (
    BUILD,
    CACHE,
    GPUTRACE,
    MIB,
    PROGRAMS,
    Run,
    bytes_in,
    heading,
    json_report,
    measure,
    require,
    scratch,
    show,
    traced,
)

BENCHMARKS = BUILD / "benchmarks"
PYTHON_DEPTH = 40
NATIVE = [BENCHMARKS / "native_caller"]
PYTHON = [CACHE / "torch13/bin/python", PROGRAMS / "python_caller.py", PYTHON_DEPTH, BENCHMARKS / "libcall_loops.so"]


@dataclass(frozen=True)
class Timings:
    """Median CPU nanoseconds a call, by benchmark."""

    bare: dict[str, float]
    shimmed: dict[str, float]
    lttng: dict[str, float]

    def added(self, name: str) -> float:
        return self.shimmed[name] - self.bare[name]

    def text(self, name: str) -> str:
        return f"+{self.added(name):.1f} ns on {self.bare[name]:.1f}"


def run_loops(caller: Sequence[object], pattern: str, variables: dict[str, str], seconds: float = 0.1) -> Run:
    options = [f"--benchmark_filter={pattern}", f"--benchmark_min_time={seconds}", "--benchmark_format=json"]
    return measure([*caller, *options], {"LD_LIBRARY_PATH": str(BENCHMARKS / "null"), **variables})


def time_loops(caller: Sequence[object], pattern: str, rounds: int, under_lttng: Sequence[str] = ()) -> Timings:
    samples: dict[str, dict[str, list[float]]] = {way: defaultdict(list) for way in ("bare", "shimmed", "lttng")}
    # The floor's ring has had its page faults before it is timed, so the shim's gets the same.
    warmed = [*caller, "--benchmark_min_warmup_time=0.1"]
    for _ in range(rounds):
        with scratch() as folder:
            runs = {"bare": run_loops(warmed, pattern, {}), "shimmed": run_loops(warmed, pattern, traced(folder))}
        if under_lttng:
            runs["lttng"] = run_loops([*under_lttng, *warmed], "^(launch|two_threads)", {})
        for way, run in runs.items():
            for result in json.loads(run.output)["benchmarks"]:
                require("error_message" not in result, f"{result['name']}: {result.get('error_message')}")
                samples[way][result["name"]].append(result["cpu_time"])
    return Timings(*({name: statistics.median(values) for name, values in way.items()} for way in samples.values()))


def last_event(caller: Sequence[object], benchmark: str, kind: str) -> Any:
    with scratch() as folder:
        run_loops(caller, f"^{benchmark}$", traced(folder), seconds=0.00001)
        lines = measure([GPUTRACE, "dump", "--format", "jsonl", "--kind", kind, folder]).output.splitlines()
    require(bool(lines), f"{benchmark} recorded no {kind}")
    return json.loads(lines[-1])


def require_recording() -> None:
    """A shim that skipped the work would look fast."""
    for benchmark in ("launch", "launch_block/540", "launch_block/3584", "launch_block/3584_dense"):
        event = last_event(NATIVE, benchmark, "launch")
        require(len(event["operands"]) >= 3, f"{benchmark} recorded too few operands: {event}")
    for kind in ("launch", "collective"):
        location = last_event(PYTHON, kind, kind)["location"] or {}
        require(location.get("function") == "descend", f"the {kind} has no Python call site: {location}")


def compare_with_lttng(timings: Timings, name: str) -> None:
    added = timings.lttng[name] - timings.bare[name]
    ratio = added / timings.added(name)
    show("  the same through LTTng-UST", f"+{added:.1f} ns, {ratio:.1f} x the shim")


def overhead(rounds: int) -> None:
    heading("Added to one call (null driver; CPU time)")
    require_recording()
    with lttng.session() as under_lttng:
        native = time_loops(NATIVE, "-footprint", rounds, under_lttng)
    python = time_loops(PYTHON, "^(launch|collective)$", rounds)
    floor = native.bare["floor_cost"]
    show("floor: two timestamps and a 64-byte store", f"{floor:.1f} ns")
    for title, name in (
        ("launch, three pointers", "launch"),
        ("launch, 540 bytes with 3 pointers", "launch_block/540"),
        ("launch, 3.5 KB with 3 pointers", "launch_block/3584"),
        ("launch, 3.5 KB with 144 pointers", "launch_block/3584_dense"),
    ):
        ratio = native.added(name) / floor
        show(title, f"{native.text(name)}, {ratio:.1f} x the floor")
        compare_with_lttng(native, name)
    for title, name in (
        ("cudaGetDevice", "get_device"),
        ("cudaGetLastError", "get_last_error"),
        ("not-ready poll", "poll_not_ready"),
    ):
        show(title, native.text(name))
    site = python.added("launch") - native.added("launch")
    show(f"a launch's Python call site, {PYTHON_DEPTH} frames", f"+{site:.1f} ns")
    show(f"collective, {PYTHON_DEPTH} Python frames", python.text("collective"))
    both = "two_threads/threads:2"
    ratio = native.added(both) / native.added("launch")
    show("launch, each of two threads", f"{native.text(both)}, {ratio:.2f} x one thread")
    compare_with_lttng(native, both)


def peak_bytes(launches: int, folder: Path | None) -> int:
    run = run_loops(NATIVE, f"^footprint/iterations:{launches}$", traced(folder) if folder else {})
    return int(json.loads(run.output)["benchmarks"][0]["peak_bytes"])


def footprint(_rounds: int) -> None:
    heading("Memory added, the mapped trace included, and disk (null driver)")
    few, many = 10_000_000, 100_000_000
    bare = peak_bytes(few, None)
    memory = {}
    for launches in (few, many):
        with scratch() as folder:
            memory[launches] = peak_bytes(launches, folder) - bare
            disk = bytes_in(folder)
            (process,) = json_report(folder)["processes"]
        require(process["launches"] == launches, f"{process['launches']} of {launches} launches were counted")
        figure = f"{memory[launches] / MIB:.1f} MiB of memory, {disk / MIB:.1f} MiB of disk"
        show(f"{launches:,} launches", figure)
    growth = memory[many] - memory[few]
    show("growth", f"{growth / MIB:+.1f} MiB")
