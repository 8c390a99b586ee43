"""Reading only the ends of long traces, as `summary`, `watch` and reports on large jobs do, must lose no finding."""

import json

import pytest
from harness import PYTHON

HISTORY = """
from habits import *
import threading
w = world()
def train(steps):
    for _ in range(steps):
        launch("work", w.stream, w.buffer), launch("more", w.stream, w.buffer), w.all_reduce(), w.wait()
train(1500)
"""
# What follows a long healthy history; the simulator's options; the rule; whether the job hangs.
ENDINGS = {
    "a mismatch at the end": ("w.all_reduce(10 + (RANK == 1)), w.wait()", "", "collective-mismatch", True),
    "a mismatch long before the end": (
        "w.all_reduce(10 + (RANK == 1)), w.wait(), train(1500)",
        "--mismatch finish",
        "collective-mismatch",
        False,
    ),
    "a stuck kernel with much queued behind it": (
        "if RANK == 1: launch('spin', w.stream, w.buffer)\n"
        "for _ in range(800): launch('work', w.stream, w.buffer)\n"
        "w.wait(), w.all_reduce(), w.wait()",
        "--kernel spin:hang",
        "stalled-kernel",
        True,
    ),
    "a blocked thread beside a busy one": (
        "def chatter():\n"
        "    cudart.cudaSetDevice(RANK), time.sleep(0.3)\n"
        "    for _ in range(3000): cudart.cudaStreamDestroy(side_stream())\n"
        "threading.Thread(target=chatter).start()\n"
        "w.all_reduce(10 + (RANK == 1)), w.wait()",
        "",
        "collective-mismatch",
        True,
    ),
    "a fault": (
        "if RANK == 1: launch('bad', w.stream, w.buffer)\nw.all_reduce(), w.wait()",
        "--kernel bad:illegal-address",
        "delayed-error",
        False,
    ),
}


def cause_at_a_glance(host, path):
    (run,) = json.loads(host.tool("summary", "--format", "json", "--fail-on", "never", path).stdout)["runs"]
    return run["cause"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_glance_and_a_pack_find_what_the_whole_traces_do(host, ending):
    text, machine, rule, hangs = ENDINGS[ending]
    job = host.ranks(3, HISTORY + text, machine=machine)
    if hangs:
        host.report_when(lambda report: report.of_rule(rule))
    else:
        host.finish(job)
    whole = host.report("--all-calls")
    finding = whole["findings"][0]
    assert (finding["rule"], finding["culprit_ranks"]) == (rule, [1])

    seen = [cause_at_a_glance(host, ".")]
    assert host.tool("pack", "-o", "packs/").returncode == 0
    assert (host.folder / "packs/trace.pack").stat().st_size < 3 * (128 << 10)
    packed = host.report("packs")
    assert [one["launches"] for one in packed["processes"]] == [one["launches"] for one in whole["processes"]]
    for cause in (*seen, packed["findings"][0], cause_at_a_glance(host, "packs")):
        assert (cause["rule"], cause["fingerprint"]) == (rule, finding["fingerprint"])
        assert cause["culprit_ranks"] == [1]


def test_a_long_healthy_job_is_clean_at_a_glance(host):
    host.run(PYTHON, host.script("from gpu import *" + HISTORY), status=0)
    assert cause_at_a_glance(host, ".") is None
