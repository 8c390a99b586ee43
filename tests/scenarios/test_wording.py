"""What is printed must be true of what is shown beside it."""

import shutil
import subprocess

from harness import PROGRAMS, PYTHON


def test_advice_names_a_line_only_if_there_is_one(host):
    script = host.script("import gpu\ngpu.allocate()\n1 / 0")
    host.diagnose(PYTHON, script).first("unexplained-failure", "start from this line", line=3)

    stripped = shutil.copy(PROGRAMS / "faults_shared", host.folder)
    subprocess.run(["strip", "--strip-debug", stripped], check=True)
    assert host.diagnose(stripped, "abort").first("unexplained-failure", "start from this function")["location"]

    script = host.script("import gpu, os\ngpu.cudart.cudaGetDeviceCount(gpu.byref(gpu.c_size_t()))\nos._exit(3)")
    assert host.diagnose(PYTHON, script).first("unexplained-failure", "itself printed")["location"] is None


def test_dump_shows_a_selection_only_if_it_changes_the_device(host):
    script = host.script("import gpu\nfor device in (0, 0, 1, 1, 1, 0):\n    gpu.cudart.cudaSetDevice(device)")
    host.run(PYTHON, script, machine="--gpu A100:80:32:2", status=0)
    everything = host.tool("dump", "--kind", "select-device").stdout.splitlines()
    shown = [line for line in host.tool("dump").stdout.splitlines() if line in everything]
    assert shown == [everything[-6], everything[-4], everything[-1]]
    assert len([event for event in host.events() if event["kind"] == "select-device"]) == len(everything)
