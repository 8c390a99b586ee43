"""`gputrace summary`: which machine or job keeps failing."""

import json

import pytest
from harness import GPUTRACE, PYTHON

WORK = "from gpu import *\nfrom habits import *\nlaunch('work', None, allocate()), synchronize()\n"
ILLEGAL, XID = "--kernel work:illegal-address", "--kernel work:xid=79"


def run(host, job, node, gpu=0, fault="", text=WORK):
    """One run of a job, on one GPU of one node, packed into a folder of its own."""
    number = len(host.started)
    host.script(text, name=f"{job}.py")
    rename = ["unshare", "-ru", "sh", "-c", f'hostname node{node} && exec "$@"', "-"]
    variables = {"CUDA_VISIBLE_DEVICES": gpu, "GPUTRACE_OUTPUT": f"traces{number}/", "GPUTRACE_RUN_ID": f"run{number}"}
    host.run(*rename, GPUTRACE, "run", PYTHON, f"{job}.py", machine=f"--node {node} {fault}", preload=None, **variables)
    assert host.tool("pack", "--remove", f"traces{number}", "-o", f"packs/{job}/{number}/").returncode == 0


def summary(host, status=1):
    result = host.tool("summary", "--format", "json", "packs")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def named(document):
    machines = [(one["host"], one["gpu_uuid"] is not None, one["evidence"]) for one in document["failing_machines"]]
    return machines, [one["job"].rpartition("/")[2] for one in document["failing_jobs"]]


def test_a_broken_gpu_has_one_fingerprint_under_all_jobs(host):
    run(host, "a", 1, 2, XID), run(host, "b", 1, 2, XID), run(host, "a", 2, 2, XID), run(host, "a", 1, 0)
    document = summary(host)
    first, second, elsewhere, healthy = document["runs"]
    assert first["cause"]["fingerprint"] == second["cause"]["fingerprint"] != elsewhere["cause"]["fingerprint"]
    assert (first["ending"], first["cause"]["rule"], first["action"]) == ("failed", "gpu-fault", "drain-node")
    assert (healthy["ending"], healthy["cause"], healthy["action"]) == ("succeeded", None, "none")
    assert named(document) == ([("node1", True, "hardware"), ("node2", True, "hardware")], [])
    assert document["failing_machines"][0]["failed_runs"] == ["run0", "run1"]
    assert "2 of 2 runs" in host.tool("summary", "packs").stdout


def test_a_gpu_that_fails_different_jobs_is_told_from_a_job_that_fails_everywhere(host):
    for job in "abc":
        run(host, job, 1, 3, ILLEGAL)
    for place, job in enumerate("defghijk"):
        run(host, job, 1 + place % 2, place % 3)
    run(host, "buggy", 1, 0, ILLEGAL), run(host, "buggy", 2, 1, ILLEGAL), run(host, "buggy", 3, 1, ILLEGAL)
    document = summary(host)
    assert named(document) == ([("node1", True, "frequency")], ["buggy.py"])
    assert document["failing_machines"][0]["action"] == "none"
    text = host.tool("summary", "packs").stdout
    assert "Hosts and GPUs that fail:" in text and "Jobs that fail wherever they run:" in text


def test_a_host_on_which_jobs_fail_that_succeed_elsewhere(host):
    for gpu, job in enumerate("ab"):
        run(host, job, 1, gpu, "--driver 12000"), run(host, job, 2, gpu)
    assert named(summary(host)) == ([("node1", False, "frequency")], [])


@pytest.mark.parametrize("look_alike", ["own bugs", "the only host", "one job retried"])
def test_a_machine_is_not_blamed_for_its_jobs(host, look_alike):
    if look_alike == "own bugs":
        for job in "abc":
            run(host, job, 1, text=WORK + "raise ValueError('typo')"), run(host, job, 2)
    elif look_alike == "the only host":
        for job in "abc":
            run(host, job, 1, 0, ILLEGAL)
    else:
        for job in "bcd":
            run(host, "a", 1, 0, ILLEGAL), run(host, job, 2)
    assert named(summary(host)) == ([], [])


def test_an_earlier_attempts_cause_shows_and_bad_files_are_named(host):
    script = host.script(WORK)
    for fault in (XID, ""):
        host.run(PYTHON, script, machine=fault, GPUTRACE_RUN_ID="again", GPUTRACE_OUTPUT="packs/", RANK=0, WORLD_SIZE=1)
    (row,) = summary(host, status=0)["runs"]
    assert (row["ending"], row["attempts"], row["cause"]["attempt"]) == ("succeeded", [0, 1], 0)
    assert "error[gpu-fault]" in host.tool("summary", "--reports", "packs").stdout
    (host.folder / "packs/cut.pack").write_bytes(b"GPUTPACK")
    assert "cut.pack" in summary(host, status=3)["unreadable"][0]


def test_an_empty_folder_is_an_error(host):
    result = host.tool("summary")
    assert (result.returncode, "there is no trace" in result.stderr) == (2, True)


def test_packing_all_runs_removes_only_what_is_over_and_stored(host):
    script = host.script(WORK + "time.sleep(float(os.environ['PAUSE']))")
    host.run(PYTHON, script, PAUSE=0), host.run(PYTHON, script, PAUSE=0)
    host.start(PYTHON, script, PAUSE=600)
    host.wait_until(lambda: len(host.traces()) == 3)
    for output in ("absent/all.pack", "/dev/null"):
        assert host.tool("pack", "--all", "--remove", "-o", output).returncode == 2
    assert len(host.traces()) == 3
    assert host.tool("pack", "--all", "--remove", "-o", "packs/").returncode == 0
    assert [path.name for path in host.traces()] == ["trace.bin"]
    assert [row["ending"] for row in summary(host, status=0)["runs"]] == ["succeeded", "succeeded", "running"]


def test_a_gpu_whose_memory_a_stranger_holds(host):
    for job in "abc":
        for node, fault in ((1, "--held 0:30"), (2, "")):
            run(host, job, node, 0, f"--gpu A100:80:32:1 {fault}", "import gpu\ngpu.allocate(8 << 30)")
    assert named(summary(host)) == ([("node1", True, "frequency")], [])


def test_an_empty_pack_is_reported(host):
    run(host, "a", 1)
    (host.folder / "packs/full-disk.pack").touch()
    (problem,) = summary(host, status=3)["unreadable"]
    assert "full-disk.pack is empty" in problem
