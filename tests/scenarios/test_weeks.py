"""A job that runs for weeks fills every table, and its last fault is still diagnosed.

CI fills small tables. The third tier makes a million of each thing, with the default buffer.
"""

import pytest
from harness import PYTHON, marked_line

SIZES = pytest.mark.parametrize(
    ("count", "buffer"),
    [(3000, "512K"), pytest.param(1_000_000, "32M", marks=[pytest.mark.matrix, pytest.mark.timeout(3600)])],
)
GENERATED_SITES = """
    for number in range({count}):
        exec(compile("cudart.cudaDeviceSynchronize()", f"/tmp/generated/{{number:064}}.py", "exec"))
"""
BRIEF_COMMUNICATORS = """
    instant = extension("instant_splits")
    for number in range({count}):
        library, colour = (instant, RANK) if number % 200 else (nccl, 0)
        check(library.ncclCommSplit(w.comm, colour, RANK, byref(brief := c_void_p()), None))
        check(library.ncclCommDestroy(brief))
"""


def report_at_end(host, job):
    job.wait(3000)
    host.finish(job)
    return host.report()


@SIZES
@pytest.mark.parametrize("faulty", [True, False])
def test_a_late_mismatch_keeps_its_rank_and_line(host, count, buffer, faulty):
    text = f"""
    w = world()
    w.all_reduce(), w.wait()
    {GENERATED_SITES.format(count=count)}
    {BRIEF_COMMUNICATORS.format(count=count)}
    last = w.split(0)
    last.all_reduce(), last.wait()
    last.all_reduce(11 if RANK == 2 and {faulty} else 10)  # late
    last.wait()
    """
    report = report_at_end(host, host.ranks(3, text, machine="--mismatch finish", GPUTRACE_BUFFER=buffer))
    assert "old-communicators" in report.gaps
    assert "dropped" not in report.gaps
    if faulty:
        report.first("collective-mismatch", culprits=[2], line=marked_line(host.folder / "job.py", "# late"))
    else:
        report.assert_silent()


@SIZES
def test_a_late_fault_keeps_its_kernel_and_line(host, count, buffer):
    text = f"""
    here = allocate()
    cudart.cudaSetDevice(1)
    {GENERATED_SITES.format(count=count)}
    extension().scale_into(here, here)  # late
    check(cudart.cudaDeviceSynchronize())
    """
    report = report_at_end(host, host.ranks(1, text, GPUTRACE_BUFFER=buffer))
    stack = report.first("wrong-device-operand", "scale runs on cuda:1")["stack"]
    assert [frame["line"] for frame in stack if frame["language"] == "python"] == [
        marked_line(host.folder / "job.py", "# late")
    ]
    assert host.tool("pack", "-o", "late.pack").returncode == 0
    assert host.report("late.pack").first("wrong-device-operand", "scale runs on cuda:1")["stack"] == stack


def test_communicators_that_found_no_room_make_the_verdict_inconclusive(host):
    script = host.script("""
        from gpu import *
        w = world()
        for _ in range(200):
            check(nccl.ncclCommSplit(w.comm, 0, RANK, byref(c_void_p()), None))
    """)
    report = host.diagnose(PYTHON, script, GPUTRACE_BUFFER="256K", status=0)
    assert (report["verdict"], report.problems) == ("inconclusive", [])
    assert any("communicators were not recorded" in gap["message"] for gap in report["gaps"])
