"""gputrace attach on live jobs, traced and untraced."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import CACHE, GPUTRACE, PYTHON, SHIM, SOURCES, Report, descendants, is_gone, marked_line

MINORS = range(9, 15)
TORCH = CACHE / "torch13/bin/python"
EITHER_WAY = pytest.mark.parametrize("preload", [None, SHIM], ids=["untraced", "traced"])
STUCK = """
    w = world()
    w.all_reduce(), w.wait()
    open(f"ready{RANK}", "w").close()
    if RANK == 1:
        time.sleep(1000)  # at: stuck
    w.all_reduce(), w.wait()  # at: wait
"""


def attach(host, *arguments):
    result = host.tool("attach", "--format", "json", *arguments)
    assert result.returncode in (0, 1, 3), result.stderr
    return Report(json.loads(result.stdout))


def attach_when(host, pid, condition):
    report = host.wait_until(lambda: report if condition(report := attach(host, pid)) else None, pause=0.5)
    if host.store:
        host.store.keep_snapshot(pid)
    return report


def await_ready(host, count=1):
    host.wait_until(lambda: len(list(host.folder.glob("ready*"))) == count)


def own_frames(stack, script):
    return [(frame["function"], frame["line"]) for frame in stack["frames"] if frame["file"] == str(script)]


def is_held(pid):
    statuses = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")]
    return any("TracerPid:\t0\n" not in status or "State:\tt" in status.lower() for status in statuses)


@pytest.mark.parametrize("minor", [None, *(pytest.param(minor, marks=pytest.mark.matrix) for minor in MINORS)])
def test_stacks_of_every_python_thread(host, minor):
    script = host.script(
        """
        import select, threading, time
        def größe():
            yield time.sleep(1000)  # at: generator
        def 工作():
            list(größe())  # at: worker
        for _ in range(2):
            threading.Thread(target=工作).start()
        def far():
        """
        + "\n" * 300
        + """
            select.epoll().poll()  # at: far
        far()  # at: module
        """,
        name="tâche.py",
    )
    python = CACHE / f"python3.{minor}/bin/python" if minor else PYTHON
    process = host.start(python, script, machine=None, preload=None)
    main = [("far", marked_line(script, "at: far")), ("<module>", marked_line(script, "at: module"))]
    worker = [("größe", marked_line(script, "at: generator")), ("工作", marked_line(script, "at: worker"))]

    def is_settled(report):
        found = [(own_frames(stack, script), stack["threads"]) for stack in report["stacks"]]
        return found == [(main, 1), (worker, 2)] and "epoll" in report["stacks"][0]["frames"][0]["function"]

    report = attach_when(host, process.pid, is_settled)
    report.assert_silent()
    assert report.gaps == ["untraced"]
    assert report["stacks"][1]["frames"][0]["language"] == "native"


@EITHER_WAY
def test_a_stuck_rank_is_named_with_its_present_line(host, preload):
    launcher = host.ranks(4, STUCK, preload=preload, NCCL_DEBUG="WARN", API_TOKEN="hidden")
    await_ready(host, 4)
    report = attach_when(host, launcher.pid, lambda r: r.problems and len(r.problems[0]["data"]["waiting_ranks"]) == 3)
    stuck, wait = (marked_line(host.folder / "job.py", mark) for mark in ("at: stuck", "at: wait"))
    phrase = "rank 1 is now at" if preload else f"ranks 0, 2-3 wait at job.py:{wait}; rank 1 is at job.py:{stuck}"
    finding = report.first("missing-rank", phrase, line=stuck, culprits=[1], severity="warning")
    assert finding["confidence"] == "probable"
    assert [stack["ranks"] for stack in report["stacks"]] == [[1], [0, 2, 3]]
    snapshot = report["processes"][0]["snapshot"]
    assert snapshot["traced"] == bool(preload)
    assert snapshot["environment"]["NCCL_DEBUG"] == "WARN"
    assert "hidden" not in json.dumps(report)
    assert {Path(path).name for path in snapshot["libraries"]} >= {"libcuda.so.1", "libnccl.so.2"}
    text = host.tool("attach", "--fail-on", "warning", *descendants(launcher.pid))
    assert text.returncode == 1
    assert "ranks 0, 2-3, main thread:" in text.stdout
    assert "time.sleep(1000)" in text.stdout


@pytest.mark.parametrize("minor", [None, *(pytest.param(minor, marks=pytest.mark.matrix) for minor in (9, 14))])
def test_ranks_that_always_wait_on_one_line_but_advance_are_healthy(host, minor):
    script = host.script(
        """
        from gpu import *
        w = world()
        open(f"ready{RANK}", "w").close()
        for step in range(1000):
            if RANK == 1:
                time.sleep(1)
            w.all_reduce(), w.wait()
        """
    )
    python = CACHE / f"python3.{minor}/bin/python" if minor else PYTHON
    launcher = host.start(PYTHON, SOURCES / "python/launch.py", 2, python, script, preload=None)
    await_ready(host, 2)
    report = attach(host, launcher.pid)
    report.assert_silent()
    assert [process["rank"] for process in report["processes"]] == [0, 1]


def test_snapshots_of_two_nodes_merge(host):
    job = f"{os.getpid()}{time.time_ns()}"
    script = host.script("if True:\n    from gpu import *" + STUCK)
    ranks = []
    for rank in range(2):
        variables = {"RANK": rank, "TEST_RANK": rank, "WORLD_SIZE": 2, "TEST_SIZE": 2, "SLURM_JOB_ID": f"{job}{rank}"}
        machine = f"--node {rank} --state {host.folder}/state"
        ranks.append(host.start(PYTHON, script, machine=machine, preload=None, MASTER_ADDR="127.0.0.1", **variables))
    await_ready(host, 2)

    def merged():
        for rank in range(2):
            task = {"SLURM_JOB_ID": f"{job}{rank}", "SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"}
            assert host.tool("attach", "--save", f"snapshots/{rank}.%h.pack", **task).returncode == 0
        return report if (report := host.report("snapshots")).problems else None

    (host.folder / "snapshots").mkdir()
    finding = host.wait_until(merged).first("missing-rank", culprits=[1], severity="warning")
    assert finding["location"]["source"].endswith("at: stuck")
    assert attach(host, ranks[1].pid)["verdict"] == "inconclusive"
    assert {pack.stat().st_mode & 0o777 for pack in host.folder.glob("snapshots/*")} == {0o600}


def test_held_gpus(host):
    machine = f"--state {host.folder}/state"
    script = host.script("from gpu import *\ncudart.cudaSetDevice(1), allocate(), open('ready', 'w'), time.sleep(1000)")
    process = host.start(PYTHON, script, machine=machine, preload=None, CUDA_VISIBLE_DEVICES="2,3")
    await_ready(host)
    result = host.run(GPUTRACE, "attach", "--format", "json", process.pid, machine=machine, preload=None, status=0)
    (gpu,) = json.loads(result.stdout)["processes"][0]["snapshot"]["gpus"]
    assert gpu["nvidia_smi_index"] == 3
    assert gpu["bytes"] >= 4 << 20


def test_calls_and_signals_are_undisturbed_even_if_gputrace_is_killed(host):
    script = host.script(
        """
        import ctypes, os, select, signal, threading
        libc, done = ctypes.CDLL(None), threading.Event()
        def poll(timeout):
            epoll, events = select.epoll(), ctypes.create_string_buffer(64)
            while not done.is_set():
                if libc.epoll_wait(epoll.fileno(), events, 1, timeout) != 0:
                    print("interrupted")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        for timeout in (1, 1, 200):
            threading.Thread(target=poll, args=[timeout]).start()
        for _ in range(20):
            threading.Thread(target=done.wait).start()
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.set_wakeup_fd(writer)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        open("ready", "w").close()
        while not os.path.exists("stop"):
            signal.raise_signal(signal.SIGUSR1)
            assert len(os.read(reader, 8)) == 1
        done.set()
        """
    )
    process = host.start(PYTHON, script, machine=None, preload=None)
    await_ready(host)
    for cycle in range(60):
        tool = subprocess.Popen([GPUTRACE, "attach", str(process.pid)], stdout=subprocess.DEVNULL)
        time.sleep(cycle * 0.002)
        tool.kill(), tool.wait()
        # Its child first lets go of the one thread that it may be holding.
        host.wait_until(lambda: not is_held(process.pid), pause=0.001)
    assert attach(host, process.pid)["processes"][0]["snapshot"]["longest_pause_us"] > 0
    (host.folder / "stop").touch()
    result = host.finish(process)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_stopped_process_stays_stopped(host):
    process = host.start("sleep", "1000", machine=None, preload=None)
    status = Path(f"/proc/{process.pid}/status")
    process.send_signal(signal.SIGSTOP)
    host.wait_until(lambda: "(stopped)" in status.read_text())
    assert attach(host, process.pid)["stacks"][0]["frames"]
    host.wait_until(lambda: "(stopped)" in status.read_text())
    process.send_signal(signal.SIGCONT)
    host.wait_until(lambda: "(sleeping)" in status.read_text())


def test_processes_that_are_absent_or_leave(host):
    result = host.tool("attach", "--format", "json", 2**22 + 1)
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (2, "error")
    assert "there is no process" in result.stderr
    assert "give the pid" in host.tool("attach").stderr
    for delay in range(20):
        process = host.start("sleep", delay / 1000, machine=None, preload=None)
        result = host.tool("attach", process.pid)
        assert result.returncode == 0 or (result.returncode == 2 and "exited" in result.stderr), result.stderr
        host.wait_until(lambda process=process: is_gone(process.pid))
        assert "has already exited" in host.tool("attach", process.pid).stderr
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("scope", "advice"), [(0, "SYS_PTRACE"), (1, "ptrace_scope is 1; set it to 0"), (3, "until a reboot")]
)
def test_a_process_that_may_not_be_traced(host, scope, advice):
    script = host.script("import ctypes, time\nctypes.CDLL(None).prctl(4, 0), open('ready', 'w'), time.sleep(1000)")
    process = host.start(PYTHON, script, machine=None, preload=None)
    await_ready(host)
    # In a namespace of its own the tool has no rights outside, and reads a Yama setting that the test wrote.
    folder = "/proc/sys/kernel"
    setting = f"mount -t tmpfs none {folder} && mkdir {folder}/yama && echo {scope} > {folder}/yama/ptrace_scope"
    command = ["unshare", "-rm", "sh", "-c", f"{setting} && exec {GPUTRACE} attach {process.pid}"]
    assert advice in host.run(*command, machine=None, preload=None, status=2).stderr
    assert process.poll() is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_a_process_of_another_user(host):
    process = host.start("setpriv", "--reuid=1001", "sleep", 1000, machine=None, preload=None)
    host.wait_until(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "sleep\n")
    command = ["unshare", "--map-user=1000", GPUTRACE, "attach", process.pid]
    result = host.run(*command, machine=None, preload=None, status=2)
    assert "run gputrace as that user" in result.stderr
    assert process.poll() is None


def test_a_process_that_a_debugger_holds(host):
    script = host.script(
        """
        import ctypes, os, time
        if (child := os.fork()) == 0:
            time.sleep(1000)  # at: sleep
        assert ctypes.CDLL(None).ptrace(0x4206, child, 0, 0) == 0
        open(f"ready{child}", "w").close(), time.sleep(1000)
        """
    )
    debugger = host.start(PYTHON, script, machine=None, preload=None)
    await_ready(host)
    (held,) = descendants(debugger.pid)
    line = marked_line(script, "at: sleep")
    report = attach_when(
        host, held, lambda report: [frame["line"] for frame in report["stacks"][0]["frames"]][-1] == line
    )
    assert any(f"held by a debugger, process {debugger.pid}" in gap["message"] for gap in report["gaps"])
    assert not is_gone(held)


@EITHER_WAY
def test_a_job_in_other_pid_and_mount_namespaces(host, preload):
    script = host.script("if True:\n    from gpu import *" + STUCK)
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    launcher = host.start(*container, PYTHON, SOURCES / "python/launch.py", 2, PYTHON, script, preload=preload)
    await_ready(host, 2)
    report = attach_when(host, launcher.pid, lambda report: report.problems)
    report.first("missing-rank", culprits=[1], line=marked_line(script, "at: stuck"), severity="warning")


@pytest.mark.large
@pytest.mark.parametrize("preload", [None, pytest.param(SHIM, marks=pytest.mark.matrix)], ids=["untraced", "traced"])
def test_stuck_under_torchrun(host, preload):
    script = SOURCES / "torch/ranks.py"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    process = host.start(TORCH, *launcher, script, "stuck", preload=preload, GLOO_SOCKET_IFNAME="lo")
    line = marked_line(script, "signal.pause()")
    report = attach_when(host, process.pid, lambda r: r.problems and r.problems[0]["location"]["line"] == line)
    report.first("missing-rank", culprits=[1], line=line, severity="warning")


@pytest.mark.matrix
def test_many_attaches_leave_a_busy_job_as_it_was(host):
    script = host.script(
        """
        import os, threading, torch
        def work(seed):
            results, x = set(), torch.rand(64, 64, generator=torch.Generator().manual_seed(seed))
            while not results or not os.path.exists("stop"):
                results.add((x @ x).tanh().sum().item())
                x.cuda().relu().cpu()
                open(f"ready{seed}", "w").close()
            outcomes[seed] = results
        outcomes = {}
        threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(sorted(outcomes.items()))
        """
    )
    process = host.start(TORCH, script, preload=None)
    await_ready(host, 3)
    for _ in range(int(os.environ.get("ATTACH_CYCLES", 30))):
        assert host.tool("attach", "--format", "brief", process.pid).returncode == 0
    (host.folder / "stop").touch()
    watched = host.finish(process)
    assert (watched.returncode, watched.stdout) == (0, host.run(TORCH, script, preload=None).stdout)
