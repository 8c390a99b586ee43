"""Tests the hardware suite's harness from an unpacked bundle, on simulated GPUs."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("BUILD_DIR", HERE.parents[1] / "build")).resolve()
CACHE = Path(os.environ.get("GPUTRACE_CACHE", Path.home() / ".cache" / "gputrace"))
NVCC = CACHE / "cuda13/packages/nvidia/cu13/bin/nvcc"


@dataclass
class Run:
    status: int
    out: Path
    results: Any

    @property
    def checks(self) -> dict[str, Any]:
        return {check["name"]: check for check in self.results["checks"]}

    def named(self, outcome: str) -> set[str]:
        return {name for name, check in self.checks.items() if check["outcome"] == outcome}


def make_bundle(folder: Path, *options: str) -> "subprocess.CompletedProcess[str]":
    # Links, so that parallel tests do not write one file in the build folder.
    for name in ("bin", "lib"):
        (folder / name).symlink_to(BUILD / name)
    command = [sys.executable, str(HERE / "bundle.py"), str(folder), *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory: pytest.TempPathFactory) -> Path:
    built, unpacked = tmp_path_factory.mktemp("built"), tmp_path_factory.mktemp("unpacked")
    made = make_bundle(built)
    assert made.returncode == 0, made.stderr
    subprocess.run(["tar", "xzf", built / "gputrace-hardware.tar.gz", "-C", unpacked], check=True)
    return unpacked / "gputrace-hardware"


def run_suite(bundle: Path, folder: Path, *options: str, **variables: str) -> Run:
    out = folder / "out"
    command = [sys.executable, str(bundle / "run_suite.py"), "--jobs", "2", *options]
    status = subprocess.run(command, cwd=folder, env=os.environ | variables | {"OUT": str(out)}, timeout=500).returncode
    return Run(status, out, json.loads((out / "results.json").read_text()))


def simulated(host: str = "", *only: str) -> list[str]:
    simulator = BUILD / "simulator"
    return [
        f"--simulate={shlex.quote(str(simulator / 'simulate'))} --gpu H100:90:80 {host}",
        f"--link-static=-cudart none {shlex.quote(str(simulator / 'libcudart13_static.a'))}",
        f"--nvcc={NVCC}",
        *(f"--only={pattern}" for pattern in only),
    ]


def test_bundle_holds_the_tools_libraries_apart_from_the_shim(bundle: Path) -> None:
    assert sorted(path.name for path in (bundle / "lib").iterdir()) == ["libgputrace.so", "tool"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(bundle / "lib/tool")}
    listing = subprocess.check_output(["ldd", bundle / "bin/gputrace-report"], env=environment, text=True)
    outside = {line.split(".so")[0].strip() for line in listing.splitlines() if "=>" in line and "lib/tool" not in line}
    assert "libc" in outside
    assert outside <= {"libc", "libm", "libdl", "librt", "libpthread"}


def test_oversized_bundle_is_refused(tmp_path: Path) -> None:
    made = make_bundle(tmp_path, "--limit", "0.1")
    assert made.returncode == 1 and "over the limit" in made.stderr
    assert not list(tmp_path.glob("*.tar.gz"))


def test_without_a_gpu_everything_is_skipped(bundle: Path, tmp_path: Path) -> None:
    run = run_suite(bundle, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (run.status, run.results["verdict"], run.results["origin"]) == (77, "skipped", "none")
    assert run.named("skipped") == set(run.checks) != set()
    assert "passed" not in (run.out / "summary.txt").read_text()


def test_checks_hold_on_the_simulator(bundle: Path, tmp_path: Path) -> None:
    run = run_suite(bundle, tmp_path, *simulated())
    assert not run.named("simulated-failure")
    assert (run.status, run.results["verdict"], run.results["machine"]["gpu"]["name"]) == (0, "simulated", "H100")
    words = ("results", "torch", "cupy", "jax", "ddp", "fsdp", "no-interface", "injection")
    undecidable = {name for name in run.checks if any(word in name for word in words)}
    assert run.named("skipped") == undecidable
    assert run.named("simulated") == set(run.checks) - undecidable
    assert "passed" not in (run.out / "summary.txt").read_text()
    overhead = run.checks["overhead-static"]["observed"]
    assert all(overhead[way]["launch_ns"] > 0 for way in ("empty_cupti_callbacks", "shim_with_cupti"))
    assert overhead["traced_ns"] > 0

    sizes = [path.stat().st_size for path in run.out.iterdir()]
    assert len(sizes) <= 8 and max(sizes) <= 16 << 20
    with tarfile.open(run.out / "traces.tar.gz") as traces:
        fixture = traces.extractfile("simulated-wrong-architecture-static.pack")
        assert fixture is not None
        (tmp_path / "fixture.pack").write_bytes(fixture.read())
    report = subprocess.run([BUILD / "bin/gputrace-report", tmp_path / "fixture.pack"], capture_output=True, text=True)
    assert "error[no-kernel-image]" in report.stdout


def test_checks_fail_when_the_shim_is_blind(bundle: Path, tmp_path: Path) -> None:
    blind = shutil.copytree(bundle, tmp_path / "blind", symlinks=True)
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", blind / "lib/libgputrace.so"], check=True)
    run = run_suite(blind, tmp_path, *simulated("", "results-shared", "bad-ordinal-*", "overhead-shared", "nccl-one-*"))
    assert (run.status, run.results["verdict"]) == (1, "simulated-failure")
    assert run.named("simulated-failure") == set(run.checks)
    assert all("gputrace report failed" in check["reason"] for check in run.checks.values())


def test_checks_follow_the_machine(bundle: Path, tmp_path: Path) -> None:
    host = "--hmm --private-runtime --kernel check_label:ecc"
    run = run_suite(
        bundle, tmp_path, *simulated(host, "host-pointer-shared", "entry-points-shared", "device-assert-sh*")
    )
    assert run.named("simulated") == {"host-pointer-shared", "entry-points-shared"}
    assert run.checks["host-pointer-shared"]["observed"]["findings"] == []
    assert run.checks["entry-points-shared"]["observed"]["answer"]["launches"] == 0
    assert "expected error[device-assert], got ['error[gpu-fault]" in run.checks["device-assert-shared"]["reason"]


def test_timeout_ends_the_whole_check(bundle: Path, tmp_path: Path) -> None:
    nvcc, pid_file = tmp_path / "nvcc", tmp_path / "pid"
    nvcc.write_text(f"#!/bin/sh\nsleep 60 &\necho $! >{shlex.quote(str(pid_file))}\nwait\n")
    nvcc.chmod(0o755)
    options = simulated("", "launches-shared", "overhead-shared")
    run = run_suite(bundle, tmp_path, *options, f"--nvcc={nvcc}", "--time-limit=4")
    assert run.status == 1
    assert "timed out" in run.checks["launches-shared"]["reason"]
    assert "not started" in run.checks["overhead-shared"]["reason"]

    def grandchild_runs() -> bool:
        try:
            return ") Z " not in Path(f"/proc/{int(pid_file.read_text())}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False

    deadline = time.monotonic() + 5
    while grandchild_runs():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.matrix
def test_pytorch_checks_on_the_simulator(bundle: Path, tmp_path: Path) -> None:
    holding, undecidable = {"torch-layouts", "torch-device-assert", "nccl-torch"}, {"torch-graph", "torch-profiler"}
    run = run_suite(bundle, tmp_path, *simulated("", *holding, *undecidable), f"--python={CACHE}/torch13/bin/python")
    assert (run.named("simulated"), run.named("skipped")) == (holding, undecidable)
    assert all("the simulator has no" in run.checks[name]["reason"] for name in undecidable)
