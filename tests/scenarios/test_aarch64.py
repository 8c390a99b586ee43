"""The AArch64 build under qemu-user, which shows neither Arm's memory ordering nor anything that needs ptrace."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, CACHE, ROOT

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(3600)]

ARM_BUILD = BUILD / "aarch64"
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


SCENARIOS = {
    "one_process_rules": "",
    "launch_rules": "",
    "memory_kinds": "",
    "rank_rules": "",
    "recording": "",
    "files": "",
    "hot_path": "",
    "python_versions": "",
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
    variables = {"BUILD_DIR": str(ARM_BUILD), "TEST_JOBS_PYTHON": str(CACHE / "aarch64/python/bin/python")}
    assert " passed" in emulate(sys.executable, "-m", "pytest", *tests, **variables)
