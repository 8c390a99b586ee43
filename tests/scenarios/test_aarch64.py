"""The AArch64 build under qemu-user, which shows neither Arm's memory ordering nor anything that needs ptrace."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, CACHE, ROOT, SOURCES, marked_line

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(platform.machine() == "aarch64", reason="all other tests run on AArch64 itself here"),
]

ARM_BUILD = BUILD / "aarch64"
ARM_PYTHON = CACHE / "aarch64/python/bin/python"
# The kernel runs Arm programs through qemu, but only in this user namespace.
EMULATION = [
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    "mount -t binfmt_misc none /proc/sys/fs/binfmt_misc &&"
    ' cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register && exec "$@"',
    "-",
]


def emulate(*command, **variables):
    result = subprocess.run(
        [*EMULATION, *command], env=os.environ | variables, capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    return result.stdout


@pytest.mark.parametrize("page_size", ["4096", "65536"])
def test_unit_tests(page_size):
    assert "PASSED" in emulate(ARM_BUILD / "tests/unit_tests", "--gtest_brief=1", QEMU_PAGESIZE=page_size)


# Each file's tests, less those that need a program or library of this machine's processor, read another
# process, or need the speed of a real processor.
SCENARIOS = {
    "one_process_rules": "",
    "launch_rules": "",
    "memory_kinds": "",
    "rank_rules": "not random_schedule",
    "recording": "not without_a_driver and not real_nccl",
    "files": "not share_a_folder",
    "hot_path": "",
    "python_versions": "not attach and not got_past",
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenarios(name):
    tests = [
        "-c",
        "tests/pytest.ini",
        "--tier",
        "quick",
        Path(__file__).with_name(f"test_{name}.py"),
        "-k",
        SCENARIOS[name],
    ]
    variables = {"BUILD_DIR": str(ARM_BUILD), "TEST_JOBS_PYTHON": str(ARM_PYTHON)}
    assert " passed" in emulate(sys.executable, "-m", "pytest", *tests, **variables)


def on_arm(host, *command, status, **variables):
    simulated = [*EMULATION, ARM_BUILD / "simulator/simulate", "--", *command]
    return host.run(*simulated, machine=None, preload=None, status=status, **variables)


@pytest.mark.parametrize("kind", ["wheel", "tarball"])
def test_the_packages(host, kind):
    packages = BUILD / "dist-aarch64"
    if kind == "wheel":
        (wheel,) = packages.glob("gputrace-*-py3-none-manylinux_2_*_aarch64.whl")
        target = ["--no-deps", "--platform", wheel.stem.rpartition("-")[2], "--target", host.folder]
        subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", *target, wheel], check=True)
    else:
        subprocess.run(["tar", "-xf", *packages.glob("*.tar.gz"), "--strip-components=1"], cwd=host.folder, check=True)
    # This machine has Debian's Arm libraries too, so one that the package lacks would not fail.
    loaded = on_arm(host, "qemu-aarch64-static", "-E", "LD_TRACE_LOADED_OBJECTS=1", "bin/gputrace", status=0).stdout
    from_system = {line.split()[0] for line in loaded.splitlines() if "=>" in line and "libexec/gputrace" not in line}
    assert from_system == {"libc.so.6", "libm.so.6"}
    report = on_arm(host, "bin/gputrace", "run", ARM_BUILD / "programs/faults_shared", "other-gpu", status=1).stderr
    assert "error[wrong-device-operand]" in report
    assert f"faults.cu:{marked_line(SOURCES / 'faults.cu', 'at: other-gpu')} in other_gpu" in report


@pytest.mark.parametrize("optimisation", ["-O0", "-O2"])
def test_nvtx_ranges(host, optimisation):
    source = '#include <nvtx3/nvToolsExt.h>\nvoid annotate(void) { nvtxRangePushA("on Arm"); nvtxRangePop(); }'
    headers = f"-I{CACHE}/torch13/packages/nvidia/cu13/include"
    compiler = ["aarch64-linux-gnu-gcc", "-shared", "-fPIC", optimisation, headers, "-o", host.folder / "ranges.so"]
    subprocess.run([*compiler, host.script(source, "ranges.c")], check=True)
    script = host.script("from gpu import *\nallocate(), ctypes.CDLL('./ranges.so').annotate()")
    on_arm(host, ARM_BUILD / "bin/gputrace", "run", ARM_PYTHON, script, status=0)
    assert "on Arm" in host.tool("dump").stdout


WAITING_JOB = "from gpu import *\nallocate(), open('ready', 'w'), time.sleep(600)"


def test_injection_is_refused_clearly(host):
    job = f"{ARM_PYTHON} {host.script(WAITING_JOB)} & until [ -e ready ]; do sleep 0.1; done"
    script = f"{job}; {ARM_BUILD}/bin/gputrace attach --inject $!"
    assert "only on x86-64" in on_arm(host, "sh", "-c", script, status=2).stderr
