"""gputrace run --hang-timeout and --stall-timeout: what each ends, and the look-alikes that it spares."""

import os
import signal
import textwrap
import time

import pytest
from harness import GPUTRACE, PYTHON, SOURCES
from test_sightings import HANGING_KERNEL, main_thread_when, start_run

TIMED_OUT = 124
JOIN = "from gpu import *\nw = world()\nw.all_reduce(), w.wait()\n"
SPIN = "end = time.monotonic() + 12\nwhile time.monotonic() < end: pass\n"


def start_ranks(host, text, *options, **variables):
    job = host.script(JOIN + textwrap.dedent(text))
    launcher = [PYTHON, SOURCES / "python/launch.py", 2, PYTHON, job]
    return host.start(GPUTRACE, "run", *options, *launcher, preload=None, **variables)


def assert_ended(host, process, option):
    result = host.finish(process)
    assert result.returncode == TIMED_OUT, result.stderr
    assert f"({option})" in result.stderr
    actions = [event["action"] for event in host.events("--kind", "signal")]
    assert f"ended-for-{option.split('-')[2]}" in actions
    assert "passed-on" not in actions
    return result


def assert_spared(host, process):
    result = host.finish(process)
    assert result.returncode == 0, result.stderr
    assert "ending the job" not in result.stderr


NCCL_WAITS = {
    "collective": "w.all_reduce(), w.wait()",
    "receive": "w.receive(1), w.wait()",
    "split": "w.split(0)",
}


@pytest.mark.parametrize("wait", NCCL_WAITS)
def test_hang_timeout_ends_a_wait_in_nccl(host, wait):
    process = start_ranks(host, f"if RANK == 1: time.sleep(200)\n{NCCL_WAITS[wait]}", "--hang-timeout", 6)
    assert "error[" in assert_ended(host, process, "--hang-timeout").stderr
    assert host.report()["run"]["ending"] == "hung"


def test_hang_timeout_spares_a_long_kernel_and_a_pause_outside_cuda(host):
    text = """
    time.sleep(6)
    threading.Timer(6, os._exit, [0]).start()
    launch(), cudart.cudaDeviceSynchronize()
    """
    assert_spared(host, start_run(host, text, "--hang-timeout", 2, machine=HANGING_KERNEL))


def test_neither_timeout_ends_a_receive_that_is_posted_beside_a_running_host(host):
    text = """
    control = w.split(0)
    control.stream = handle(cudart.cudaStreamCreateWithFlags, 1)
    (control.receive if RANK else control.send)(1 - RANK), control.wait()
    if RANK == 1: control.receive(0)
    for _ in range(100):
        w.all_reduce(), w.wait(), cudart.cudaStreamQuery(control.stream), time.sleep(0.1)
    if RANK == 0: control.send(1)
    control.wait()
    """
    assert_spared(host, start_ranks(host, text, "--hang-timeout", 4, "--stall-timeout", 4))


def start_one_run_for_each_rank(host, outputs, stuck):
    job = host.script(JOIN + f"if RANK == {stuck}: time.sleep(200)\nw.all_reduce(), w.wait()")
    # One simulated host for both, so that they can join.
    lines = [
        f"(RANK={rank} TEST_RANK={rank} GPUTRACE_OUTPUT={output} {GPUTRACE} run --hang-timeout 6 {PYTHON} {job} "
        f"2>err{rank}; echo $? >status{rank}.new; mv status{rank}.new status{rank}) &"
        for rank, output in enumerate(outputs)
    ]
    variables = {"WORLD_SIZE": 2, "TEST_SIZE": 2, "GPUTRACE_RUN_ID": "job"}
    return host.start("sh", "-c", "\n".join([*lines, "wait"]), preload=None, **variables)


def test_each_run_of_a_job_ends_its_own_part_and_one_reports(host):
    host.finish(start_one_run_for_each_rank(host, ["./", "./"], stuck=1))
    assert [int((host.folder / f"status{rank}").read_text()) for rank in range(2)] == [TIMED_OUT] * 2
    errors = [(host.folder / f"err{rank}").read_text() for rank in range(2)]
    assert sum("gputrace: hung[missing-rank]: rank 1 " in text for text in errors) == 1


def test_a_node_without_rank_0_reports_a_hang_whose_culprit_it_cannot_see(host):
    start_one_run_for_each_rank(host, ["node0/", "node1/"], stuck=0)
    host.wait_until((host.folder / "status1").exists)
    assert int((host.folder / "status1").read_text()) == TIMED_OUT
    assert "error[" in (host.folder / "err1").read_text()


STALLS = {
    "kernel": ("launch(), cudart.cudaDeviceSynchronize()", "stalled-kernel"),
    "loader": ("for _ in range(50): launch(), cudart.cudaDeviceSynchronize()\nos.read(os.pipe()[0], 1)", "stalled-job"),
}


@pytest.mark.parametrize("stall", STALLS)
def test_stall_timeout_ends_a_job_that_is_stuck_in_its(host, stall):
    text, rule = STALLS[stall]
    process = start_run(host, text, "--stall-timeout", 5, machine=HANGING_KERNEL if stall == "kernel" else "")
    assert f"error[{rule}]" in assert_ended(host, process, "--stall-timeout").stderr
    assert host.report()["run"]["ending"] == "hung"


PROGRESS = {
    "a busy CPU": SPIN,
    "a busy loader worker": f"if os.fork() == 0:\n{textwrap.indent(SPIN, '    ')}    os._exit(0)\nos.wait()\n",
}


@pytest.mark.parametrize("work", PROGRESS)
def test_stall_timeout_spares(host, work):
    text = "for _ in range(50): launch(), cudart.cudaDeviceSynchronize()\n" + PROGRESS[work]
    assert_spared(host, start_run(host, text, "--stall-timeout", 3))


def test_stall_timeout_spares_a_job_that_was_suspended(host):
    text = "for _ in range(50): launch(), cudart.cudaDeviceSynchronize()\nwhile not os.path.exists('go'): pass"
    process = start_run(host, text, "--stall-timeout", 8)
    main_thread_when(host, lambda thread: True)
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(16)
    os.killpg(process.pid, signal.SIGCONT)
    resumed_ns = time.time_ns()
    assert main_thread_when(host, lambda thread: thread["time_ns"] > resumed_ns)["idle_ns"] < 8e9
    (host.folder / "go").touch()
    assert_spared(host, process)


def test_stall_timeout_spares_a_job_that_has_not_begun_its_gpu_work(host):
    assert_spared(host, host.start(GPUTRACE, "run", "--stall-timeout=1", "sleep", 6, preload=None))


def test_a_bad_stall_timeout_is_refused(host):
    for value in ("soon", "0", "-3"):
        result = host.tool("run", "--stall-timeout", value, "true")
        assert result.returncode == 2
        assert "--stall-timeout" in result.stderr
    assert "give a command" in host.tool("run", "--stall-timeout", "5").stderr
