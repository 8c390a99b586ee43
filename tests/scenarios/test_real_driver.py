"""NVIDIA's own runtime and user-space driver, which answer look-ups and version checks without a GPU."""

import json
import os
from pathlib import Path

import pytest
from harness import CACHE, PROGRAMS, PYTHON, SOURCES

NEWEST_HEADER = CACHE / "torch13/packages/nvidia/cu13/include/cudaTypedefs.h"
# As root, the driver would make /dev/nvidiactl and leave it there.
WITHOUT_MKNOD = ["setpriv", "--bounding-set", "-mknod"] if os.geteuid() == 0 else []
both_runtimes = pytest.mark.parametrize("program", ["faults_real_shared", "faults_real_static"])
without_gpu = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a driver of its own")


def driver_folder(branch):
    return CACHE / f"driver{branch}/cuda-compat"


@pytest.mark.matrix
@pytest.mark.parametrize("branch", [575, 595])
def test_every_look_up_gets_the_wrapper_of_the_function_that_the_driver_chose(host, branch):
    command = [PYTHON, SOURCES / "python/hold_table.py", driver_folder(branch) / "libcuda.so.1", NEWEST_HEADER]
    answers = json.loads(host.run(*WITHOUT_MKNOD, *command, machine=None, status=0).stdout)
    # dlsym finds a wrapper by the export's name, which says what its arguments are.
    wrapped = [answer for answer in answers if answer["by_dlsym"] != answer["real"]]
    assert len(wrapped) > 160
    assert [answer for answer in wrapped if answer["given"] != answer["by_dlsym"]] == []
    wrappers = {answer["by_dlsym"] for answer in wrapped}
    assert [answer for answer in answers if answer not in wrapped and answer["given"] in wrappers] == []
    assert "untraced-calls" not in host.report().gaps


@pytest.mark.matrix
@both_runtimes
def test_a_real_runtime_over_a_driver_that_is_too_old(host, program):
    report = host.diagnose(
        *WITHOUT_MKNOD, PROGRAMS / program, "healthy", machine=None, LD_LIBRARY_PATH=driver_folder(575)
    )
    data = report.first("driver-too-old", "up to 12.9", "580")["data"]
    assert (data["driver_cuda_version"], data["runtime_version"]) == ("12.9", "13.0")


@pytest.mark.matrix
@without_gpu
@both_runtimes
def test_a_real_driver_without_a_gpu_is_not_too_old(host, program):
    report = host.diagnose(
        *WITHOUT_MKNOD, PROGRAMS / program, "healthy", machine=None, LD_LIBRARY_PATH=driver_folder(595)
    )
    assert report.first("cuda-unavailable")["data"]["result"] == 100


@without_gpu
@both_runtimes
def test_a_real_runtime_without_any_driver(host, program):
    report = host.diagnose(PROGRAMS / program, "healthy", machine=None)
    report.first("driver-too-old", "there is no NVIDIA driver")
