"""Trace files: their names, their survival, and a job that is unharmed when they cannot be made."""

import random
import shutil
import stat
import time

import pytest
from harness import GPUTRACE, PROGRAMS, PYTHON

FAULTS = PROGRAMS / "faults_shared"


@pytest.mark.parametrize("seed", range(8))
def test_sigkill_loses_no_committed_event_and_tears_none(host, seed):
    process = host.start(FAULTS, "flood", GPUTRACE_BUFFER="256K")
    progress = process.log.with_suffix(".out")
    host.wait_until(lambda: {line[0] for line in progress.read_text().splitlines()} == {"1", "2"})
    time.sleep(random.Random(seed).uniform(0, 0.05))
    process.kill()
    acknowledged = dict(map(int, line.split()) for line in host.finish(process).stdout.splitlines())
    launches = host.events("--kind", "launch")
    for thread, count in acknowledged.items():
        own = [launch for launch in launches if launch["block"][0] == thread]
        own = own[1:] or own  # A first launch is kept when those after it are overwritten.
        numbers = [launch["grid"][0] for launch in own]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        assert numbers[-1] >= count
        assert all(launch["shared_bytes"] == launch["grid"][0] % 4096 for launch in own)
    assert "damaged" not in host.report().gaps


def test_wrapping_counts_every_launch(host):
    report = host.diagnose(FAULTS, "burst", GPUTRACE_BUFFER="256K", status=0)
    assert (report["processes"][0]["launches"], report.gaps) == (40000, ["overwritten"])


def test_a_suspect_launch_outlives_the_ring(host):
    host.diagnose(FAULTS, "fault-then-burst", GPUTRACE_BUFFER="256K").first("wrong-device-operand")


def test_short_lived_threads_give_their_chunks_back(host):
    report = host.diagnose(FAULTS, "short-threads", GPUTRACE_BUFFER="256K", status=0)
    assert (report["processes"][0]["launches"], report.gaps) == (10000, ["overwritten"])


def test_forked_children_write_their_own_traces(host):
    script = host.script("""
        from gpu import *
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        if os.fork() == 0:
            allocate(1), os._exit(0)
        os.wait(), allocate(2)
        if os.fork() == 0:
            os._exit(5)
        os.wait(), os.closerange(3, 1000), os.chdir("/"), allocate(3)
    """)
    report = host.diagnose(PYTHON, script, status=0)
    child, parent = sorted({event["pid"] for event in host.events()}, reverse=True)
    sizes = {(event["pid"], event["bytes"]) for event in host.events("--kind", "allocate")}
    assert sizes == {(child, 1), (parent, 2), (parent, 3)}
    assert [process["exit_code"] for process in report["processes"]] == [0, 0]


@pytest.mark.parametrize(
    "command", ["true", "ls /absent", "sleep 5 & kill $!; wait $!", "git --version | cat", "env -u _"]
)
def test_a_program_without_cuda_is_unchanged_and_gets_no_file(host, command):
    plain, traced = (host.run("bash", "-c", command, machine=None, **extra) for extra in ({"preload": None}, {}))
    output = "".join(line for line in traced.stdout.splitlines(True) if not line.startswith("LD_PRELOAD="))
    assert (traced.returncode, sorted(output.splitlines())) == (plain.returncode, sorted(plain.stdout.splitlines()))
    assert host.traces() == []


def test_errno_is_left_alone(host):
    script = host.script("""
        import ctypes
        cudart = ctypes.CDLL("libcudart.so.13", use_errno=True)
        cudart.cudaSetDevice(0), ctypes.set_errno(77), cudart.cudaSetDevice(99)
        print(ctypes.get_errno(), cudart.cudaGetLastError(), cudart.cudaGetLastError())
    """)
    assert host.run(PYTHON, script).stdout == "77 101 0\n"


@pytest.mark.parametrize(
    ("prefix", "variables", "words", "recorded"),
    [
        ("", {"GPUTRACE_OUTPUT": "/proc/absent/trace.bin"}, "cannot create a trace", False),
        ("ulimit -f 50;", {}, "file size limit", False),
        ("", {"GPUTRACE_BUFFER": "lots", "GPUTRACE_KEEP": "-1"}, "GPUTRACE_BUFFER=lots", True),
        ("", {"GPUTRACE_MODE": "rw"}, "GPUTRACE_MODE", True),
    ],
)
def test_trouble_costs_one_line_and_the_job_goes_on(host, prefix, variables, words, recorded):
    script = host.script("from ctypes import *\nprint(CDLL('libcudart.so.13').cudaGetDeviceCount(byref(c_int())))")
    result = host.run("bash", "-c", f"{prefix} {PYTHON} {script}", status=0, **variables)
    assert (result.stdout, len(result.stderr.splitlines()), bool(host.traces())) == ("0\n", 1, recorded)
    assert words in result.stderr


def test_disabled(host):
    host.run(FAULTS, "healthy", GPUTRACE_DISABLE=1, status=0)
    assert host.traces() == []


def test_a_trace_is_read_only_while_live(host):
    host.start(FAULTS, "healthy", machine="--kernel scale:hang")
    assert stat.S_IMODE(host.wait_until(host.traces)[0].stat().st_mode) == 0o400
    host.run(FAULTS, "healthy", GPUTRACE_MODE="0640")
    assert stat.S_IMODE((host.folder / "trace.bin").stat().st_mode) == 0o640
    assert len(host.traces()) == 2


def test_a_foreign_file_and_a_planted_link_are_left_alone(host):
    (host.folder / "precious").write_text("mine")
    (host.folder / "trace.bin").symlink_to("precious")
    host.run(FAULTS, "healthy", status=0)
    assert (host.folder / "trace.bin").read_text() == "mine"
    assert "give the folder" in host.tool("report").stderr
    assert host.report(".")["processes"][0]["launches"] == 1


def test_an_empty_file_from_mktemp_is_replaced(host):
    (host.folder / "tmp.x").touch()
    host.run(FAULTS, "healthy", GPUTRACE_OUTPUT="tmp.x")
    assert host.report("tmp.x")["verdict"] == "clean"


def test_placeholders(host):
    host.finish(host.ranks(2, "world().all_reduce()", GPUTRACE_OUTPUT="é space/%j/%r.bin", GPUTRACE_RUN_ID="mine"))
    assert sorted(path.name for path in (host.folder / "é space/mine").iterdir()) == ["0.bin", "1.bin"]
    assert len(host.report("é space")["processes"]) == 2


def test_old_runs_are_removed_but_not_a_crash_loops_first_failure(host):
    for number, scenario in enumerate(["healthy", "abort", "abort", "abort", "abort", "abort"]):
        host.run(FAULTS, scenario, GPUTRACE_KEEP=1, GPUTRACE_RUN_ID=f"run{number}", GPUTRACE_BUFFER="256K")
        if number == 0:
            shutil.copy(host.folder / "trace.bin", host.folder / "trace.saved.bin")
        time.sleep(0.02)
    assert [run["id"] for run in host.report("--list")["runs"]] == ["run5", "run4", "run1", "run0"]
    assert host.report()["run"]["id"] == "run5"
    assert host.report("--run", "run0")["verdict"] == "clean"


def test_jobs_that_share_a_folder_never_mix(host):
    command = f"for i in $(seq 16); do {FAULTS} healthy & done; wait"
    for job in [host.start("bash", "-c", command, GPUTRACE_BUFFER="256K") for _ in range(2)]:
        host.finish(job)
    assert [run["processes"] for run in host.report("--list")["runs"]] == [16, 16]
    assert len(host.report()["processes"]) == 16


def test_no_secret_reaches_the_trace(host):
    script = host.script("import gpu\ntoken = 'hunter' + '3'\ngpu.allocate()\nraise ValueError(len(token))")
    host.run(PYTHON, script, "--password=hunter1", API_KEY="hunter2", status=1)
    assert host.report().problems
    assert b"hunter" not in (host.folder / "trace.bin").read_bytes()


def test_elastic_restarts_are_attempts_of_one_run(host):
    for attempt, count in enumerate(["10 + RANK // 2", "10"]):
        script = f"w = world()\nw.all_reduce({count})\nw.wait()"
        variables = {"GPUTRACE_RUN_ID": "job", "TORCHELASTIC_RESTART_COUNT": attempt}
        host.finish(host.ranks(3, script, machine="--mismatch finish", **variables))
    latest = host.report()
    assert (latest["run"]["attempt"], latest.problems, latest.gaps) == (1, [], ["other-attempts"])
    host.report("--attempt", 0).first("collective-mismatch", culprits=[2])


MISMATCH = "from gpu import *\nw = world(RANK % 2)\nw.all_reduce(11 if RANK == 2 else 10)\nw.wait()"


def test_packs_of_several_hosts_merge_to_the_same_finding(host):
    """Each node has its own host name, pids, monotonic clock, launcher and folder."""
    script = host.script(MISMATCH)
    nodes = []
    for node in range(2):
        ranks = "".join(f"TEST_RANK={2 * node + i} RANK={2 * node + i} {PYTHON} {script} & " for i in range(2))
        job = f"hostname node{node}; {ranks} wait; {GPUTRACE} pack node{node} -o packs/%h.pack"
        isolate = ["unshare", "-r", "-u", "-p", "-f", "--mount-proc", "-T", "--monotonic", 1000 * node]
        machine = f"--state {host.folder}/state --node {node} --mismatch finish"
        (host.folder / "packs").mkdir(exist_ok=True)
        variables = {"TEST_SIZE": 4, "WORLD_SIZE": 4, "GPUTRACE_OUTPUT": f"node{node}/"}
        nodes.append(host.start(*isolate, "bash", "-c", job, machine=machine, **variables))
    assert [host.finish(node).returncode for node in nodes] == [0, 0]
    direct = host.report("node0", "node1")
    assert len({process["pid"] for process in direct["processes"]}) == 2
    assert direct.first("collective-mismatch", "node1", culprits=[2])["location"]["source"]
    script.unlink()
    assert host.report("packs")["findings"] == direct["findings"]
    assert all(pack.stat().st_size < 2 << 20 for pack in (host.folder / "packs").iterdir())
    assert host.report("packs/node0.pack")["verdict"] == "inconclusive"


def test_under_mpirun_one_task_reports_and_one_packs(host):
    script = host.script(f"import os\nos.environ['TEST_RANK'] = os.environ['OMPI_COMM_WORLD_RANK']\n{MISMATCH}")
    script.write_text(script.read_text().replace("RANK % 2", "RANK"))
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 3]
    result = host.run(*mpirun, GPUTRACE, "run", PYTHON, script, preload=None, machine="--mismatch finish", TEST_SIZE=3)
    assert (result.returncode, result.stderr.count("error[collective-mismatch]: rank 2")) == (0, 1)
    assert host.run(*mpirun, GPUTRACE, "pack", "-o", "packs/", preload=None, status=0).stdout.count("wrote") == 1
    host.report("packs").first("collective-mismatch", culprits=[2])
