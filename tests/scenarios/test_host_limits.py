"""The host runs out of something: RAM, /dev/shm, descriptors, disk."""

import os
import re
import time
from pathlib import Path

import pytest
from machine_jobs import fault_line, kind_of, packed, preloaded, under_run

# What the kernel does when a cgroup is over its limit.
KILLER = """
    import glob, signal
    def kill_for_memory(pid):
        (counter,) = glob.glob("/sys/fs/cgroup/memory.events") + glob.glob("/sys/fs/cgroup/memory/memory.oom_control")
        with open(counter, "r+") as file:
            text = file.read().replace("oom_kill 0", "oom_kill 1")
            file.seek(0), file.write(text)
        os.kill(pid, signal.SIGKILL)
    w = connected_world()
"""


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("start", [under_run, preloaded])
def test_a_rank_that_the_kernel_killed_for_memory(host, start, version):
    start(
        host, KILLER + "    if RANK == 1: kill_for_memory(os.getpid())\n    step(w)", f"--cgroup {version}:512", ranks=3
    )
    for report in (host.report(), packed(host, "--redact")):
        finding = report.first("host-limit", "the host's RAM ran out", "512 MiB", "--mem", culprits=[1])
        assert (kind_of(finding), finding["victim_ranks"]) == (("config", "fix-job", "proven"), [0, 2])
        assert (finding["data"]["resource"], finding["data"]["limit"]) == ("memory", 512 << 20)


def test_a_kill_that_no_counter_shows_is_not_put_down_to_memory(host):
    report = under_run(
        host, KILLER + "    if RANK == 1: os.kill(os.getpid(), 9)\n    step(w)", "--cgroup v2:512", ranks=2
    )
    assert report.first("dead-rank", "not killed for memory", culprits=[1])["action"] == "restart"
    assert "RAM" not in report.outline()


CHILD_IS_KILLED = """
    if (child := os.fork()) == 0: stuck()
    kill_for_memory(child), os.waitpid(child, 0)
"""


def test_a_worker_without_a_trace_is_killed_for_memory(host):
    text = (
        KILLER
        + CHILD_IS_KILLED
        + "    raise RuntimeError(f'DataLoader worker (pid {child}) exited unexpectedly')  # fault"
    )
    under_run(host, text, "--cgroup v2:512").first("host-limit", "its child process", line=fault_line(host))


def test_a_pool_waits_for_good_for_a_worker_that_was_killed(host):
    report = under_run(
        host, KILLER + CHILD_IS_KILLED + "    stuck()", "--cgroup v2:512", options=["--stall-timeout", 7], status=124
    )
    report.first("host-limit", "waits for that child")


def test_a_kill_that_the_job_got_past_is_a_note(host):
    report = under_run(host, KILLER + CHILD_IS_KILLED + "    step(w)", "--cgroup v2:512", status=0)
    report.assert_silent()
    assert report.first("host-limit", severity="note")["action"] == "none"


def make_real_cgroup(limit):
    """A child of this process's own, or None where the machine allows none."""
    memberships = Path("/proc/self/cgroup").read_text()
    for pattern, root, name in (("memory:(.*)", "memory", "memory.limit_in_bytes"), ("0::(.*)", "", "memory.max")):
        if not (own := re.search(pattern, memberships)):
            continue
        folder = Path("/sys/fs/cgroup", root, own[1].lstrip("/"), f"gputrace-test-{os.getpid()}-{time.time_ns()}")
        try:
            folder.mkdir()
        except OSError:
            continue
        if (folder / name).exists():
            (folder / name).write_text(str(limit))
            return folder
        folder.rmdir()
    return None


@pytest.mark.matrix
def test_ram_runs_out_in_a_real_cgroup(host):
    if not (cgroup := make_real_cgroup(200 << 20)):
        pytest.skip("this machine lets the tests make no memory cgroup")
    try:
        enter = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "-"]
        report = under_run(host, "allocate()\nhoard = [bytearray(b'x') * (8 << 20) for _ in range(100)]", around=enter)
        finding = report.first("host-limit", "the host's RAM ran out", "200 MiB")
        assert finding["confidence"] == "proven"
    finally:
        host.kill_all()
        host.wait_until(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


def test_dev_shm_fills(host):
    text = "allocate()\nwith open('/dev/shm/batch', 'wb') as file: file.write(bytes(20 << 20))  # fault"
    finding = under_run(host, text, "--shm 8").first(
        "host-limit", "/dev/shm", "8 MiB", "--shm-size", line=fault_line(host)
    )
    assert (finding["data"]["resource"], finding["action"]) == ("shared-memory", "fix-job")


def test_a_small_dev_shm_is_not_blamed_for_another_error(host):
    under_run(host, "allocate(), 1 / 0", "--shm 8").first("unexplained-failure", "ZeroDivisionError")


@pytest.mark.large
@pytest.mark.parametrize(("mebibytes", "status"), [(16, 1), (512, 0)])
def test_a_loader_in_a_small_dev_shm(host, torch_python, mebibytes, status):
    script = host.script("""
        import torch
        images = torch.utils.data.TensorDataset(torch.zeros(1, 3, 512, 512).expand(16, -1, -1, -1))
        scale = torch.ones(1, device="cuda")
        for (batch,) in torch.utils.data.DataLoader(images, batch_size=8, num_workers=1):  # fault
            (batch.cuda() * scale).sum().item()
    """)
    report = host.diagnose(torch_python, script, machine=f"--shm {mebibytes}", status=status)
    if status:
        report.first("host-limit", "/dev/shm", "16 MiB", line=fault_line(host))
    else:
        report.assert_silent()


@pytest.mark.parametrize(
    ("text", "resource", "words"),
    [
        ("limit(resource.RLIMIT_NOFILE, 40), [open('job.py') for _ in range(50)]", "descriptors", "its limit is 40"),
        ("os.write(os.open('/dev/full', os.O_WRONLY), b'weights')", "disk", "the working folder has"),
        ("limit(resource.RLIMIT_AS, 1 << 42), bytearray(1 << 43)", "address-space", "ulimit -v"),
        ("handle(cudart.cudaMallocHost, c_size_t(1 << 30))", "pinned-memory", "could not pin 1 GiB"),
    ],
    ids=lambda value: value if " " not in value else "",
)
def test_other_limits(host, text, resource, words):
    prelude = "import resource\ndef limit(kind, most): resource.setrlimit(kind, (most, most))\nallocate()\n"
    report = under_run(host, f"{prelude}{text}  # fault", "--fail cuMemHostAlloc:2 --fail cuMemAllocHost:2")
    finding = report.first("host-limit", words, line=fault_line(host))
    assert (finding["data"]["resource"], finding["action"]) == (resource, "fix-job")


def test_a_full_disk_that_the_job_handles_is_healthy(host):
    text = """
        import traceback
        allocate()
        try: os.write(os.open("/dev/full", os.O_WRONLY), b"log")
        except OSError: traceback.print_exc()
        launch("work", None), synchronize()
    """
    under_run(host, text, status=0).assert_silent()
