"""Stacks and idleness, read from outside a quiet process."""

import json
import os
import signal
import stat
import subprocess
import textwrap
from pathlib import Path

import pytest
from harness import CACHE, GPUTRACE, PYTHON, marked_line

SECOND = 10**9
HANGING_KERNEL = "--kernel forever:hang"
# Starts a kernel that never ends under HANGING_KERNEL.
LAUNCH = """
driver = ctypes.CDLL("libcuda.so.1")
ptx = b".version 6.0\\n.target sm_50\\n.address_size 64\\n.visible .entry forever() { ret; }\\n"
kernel = handle(driver.cuModuleGetFunction, handle(driver.cuModuleLoadData, ptx), b"forever")
def launch(): check(driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None))
"""
# Like NCCL's proxy, a thread without a name that spins.
SPINNER = """
#include <atomic>
#include <thread>
std::atomic<bool> stop;
extern "C" void spin() { std::thread([] { while (!stop) {} }).detach(); }
"""


def write_job(host, text):
    return host.script("from gpu import *\nimport subprocess, threading\nallocate()\n" + LAUNCH + textwrap.dedent(text))


def start_run(host, text, *options, **variables):
    return host.start(GPUTRACE, "run", *options, PYTHON, write_job(host, text), preload=None, **variables)


def saved(host):
    return list(host.folder.glob(".gputrace-sighting-" + "?" * 16))


def stacks(host, *arguments):
    return host.events("--kind", "thread-stack", *arguments)


def main_thread_when(host, condition):
    def attempt():
        assert host.started[-1].poll() is None, host.finish(host.started[-1]).stderr
        return next((thread for thread in stacks(host) if thread["is_main"] and condition(thread)), None)

    host.wait_until(lambda: saved(host) or host.started[-1].poll() is not None)
    return host.wait_until(attempt, pause=0.5)


def line_of(host, mark):
    return marked_line(host.folder / "job.py", f"at: {mark}")


def test_the_place_of_a_wait_outside_cuda_outlives_the_job(host):
    text = """
    def serve(): threading.Event().wait()  # at: serve
    threading.Thread(target=serve, daemon=True).start()
    os.read(os.pipe()[0], 1)  # at: wait
    """
    start_run(host, text, GPUTRACE_MODE="0640")
    main_thread_when(host, lambda thread: min(thread["still_ns"], thread["idle_ns"]) > 2 * SECOND)
    host.kill_all()
    main, server = stacks(host)
    assert (main["location"]["line"], main["thread"]) == (line_of(host, "wait"), main["pid"])
    assert (server["location"]["line"], server["is_main"]) == (line_of(host, "serve"), False)
    (file,) = saved(host)
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    assert "unreadable" not in host.report().gaps

    assert host.tool("pack", "-o", "out/").returncode == 0
    assert host.tool("pack", "--redact", "-o", "redacted/").returncode == 0
    whole = file.read_bytes()
    for damaged in (b"", whole[:45], whole[:-1], whole[:32] + b"\xff" * 200, whole[:8] + bytes(8) + whole[16:]):
        file.write_bytes(damaged)
        assert stacks(host) == []
    assert stacks(host, "out") == [main, server]
    redacted = stacks(host, "redacted")
    assert redacted[0]["location"]["line"] == line_of(host, "wait")
    assert host.folder.name not in json.dumps(redacted)


def test_a_shutdown_does_not_hide_where_the_process_was(host):
    text = """
    import atexit
    atexit.register(time.sleep, 6)
    while not os.path.exists("go"): time.sleep(0.2)  # at: wait
    raise TimeoutError
    """
    process = start_run(host, text)
    main_thread_when(host, lambda thread: thread["still_ns"] > 0)
    (host.folder / "go").touch()
    assert host.finish(process).returncode == 1
    assert stacks(host)[0]["location"]["line"] == line_of(host, "wait")


@pytest.mark.parametrize("status", [0, 1])
def test_a_pause_after_which_the_job_went_on_is_forgotten(host, status):
    process = start_run(host, f"while not os.path.exists('go'): time.sleep(0.2)\nlaunch()\nraise SystemExit({status})")
    main_thread_when(host, lambda thread: True)
    (host.folder / "go").touch()
    assert host.finish(process).returncode == status
    assert stacks(host) == []
    assert len(saved(host)) == status


def test_a_job_that_keeps_calling_is_not_looked_at(host):
    text = """
    for _ in range(600):
        launch(), time.sleep(0.01)
    print([name for name in os.listdir() if "sighting" in name])
    """
    assert host.finish(start_run(host, text)).stdout == "[]\n"


def test_sightings_are_removed_with_their_traces(host):
    start_run(host, "time.sleep(200)")
    main_thread_when(host, lambda thread: True)
    host.kill_all()
    assert saved(host)
    for _ in range(2):
        host.run(PYTHON, write_job(host, ""), status=0, GPUTRACE_KEEP=0)
    assert saved(host) == []


def build_spinner(host, name):
    command = ["c++", "-shared", "-fPIC", "-pthread", "-xc++", "-", "-o", name]
    subprocess.run(command, input=SPINNER, text=True, cwd=host.folder, check=True)
    return f"ctypes.CDLL('./{name}').spin()\ntime.sleep(200)"


IDLE = {
    "polls with sleeps": "while True: time.sleep(0.05)",
    "synchronises": "launch()\ncudart.cudaDeviceSynchronize()",
    "spins on a poll": "launch()\nwhile cudart.cudaStreamQuery(None) == 600: pass",
}
BUSY = {
    "computes": "while True: sum(range(1000))",
    "has a busy worker": "subprocess.run(['sh', '-c', 'while :; do :; done'])",
    "has short-lived workers": "while True: subprocess.run('true')",
    "computes between polls": "launch()\nwhile cudart.cudaStreamQuery(None) == 600:\n    sum(range(10**6))",
    "writes": "null = os.open(os.devnull, os.O_WRONLY)\nwhile True: os.write(null, bytes(1 << 20)), time.sleep(0.1)",
}


@pytest.mark.parametrize("how", [*IDLE, "has NCCL's thread spinning"])
def test_a_process_is_idle_that(host, how):
    start_run(host, IDLE.get(how) or build_spinner(host, "libnccl_proxy.so"), machine=HANGING_KERNEL)
    main_thread_when(host, lambda thread: min(thread["idle_ns"], thread["still_ns"]) > 2 * SECOND)


@pytest.mark.parametrize("how", [*BUSY, "has a native thread spinning"])
def test_a_process_is_busy_that(host, how):
    start_run(host, BUSY.get(how) or build_spinner(host, "libsolver.so"), machine=HANGING_KERNEL)
    first = main_thread_when(host, lambda thread: True)
    later = main_thread_when(host, lambda thread: thread["time_ns"] > first["time_ns"] + 4 * SECOND)
    assert later["idle_ns"] < 2 * SECOND


def test_a_long_quiet_process_is_looked_at_without_gputrace_run(host):
    host.start(PYTHON, write_job(host, "time.sleep(200)  # at: sleep"))
    (main,) = host.wait_until(lambda: host.traces() and [t for t in stacks(host) if t["idle_ns"] > 0], pause=1)
    assert main["location"]["line"] == line_of(host, "sleep")
    assert main["still_ns"] > 0
    assert saved(host) == []


def own_signals(host):
    return [(event["action"], event["signal"]) for event in host.events("--kind", "signal")]


def test_run_records_a_signal_from_outside_although_its_shell_has_no_trace(host):
    job = write_job(host, "print(os.getppid(), flush=True)\ntime.sleep(200)")
    process = host.start(GPUTRACE, "run", "sh", "-c", f"echo $PPID; {PYTHON} {job}; true", preload=None)
    output = Path(f"{process.log}.out")
    host.wait_until(lambda: len(output.read_text().split()) == 2)
    os.kill(int(output.read_text().split()[0]), signal.SIGTERM)
    host.finish(process)
    assert own_signals(host) == [(action, signal.SIGTERM) for action in ("passed-on", "sent", "died")]


def test_a_signal_from_the_job_itself_is_not_from_outside(host):
    host.finish(start_run(host, "os.killpg(0, 15)\ntime.sleep(200)"))
    assert set(own_signals(host)) == {("sent", signal.SIGTERM), ("died", signal.SIGTERM)}


def test_a_sighting_reaches_a_network_file_system(host, network):
    job = write_job(host, "time.sleep(200)  # at: sleep")
    options = {**network.options, "preload": network.options.get("preload", "").partition(":")[2] or None}
    host.start(GPUTRACE, "run", PYTHON, job, **options)
    host.wait_until(lambda: list(network.store.glob(".gputrace-sighting-" + "?" * 16)))
    (main,) = host.wait_until(lambda: network.copies() and network.events_elsewhere("--kind", "thread-stack"), 0.5)
    assert main["location"]["line"] == line_of(host, "sleep")
    assert [path.name for path in network.spooled() if "sighting" in path.name] == []


@pytest.mark.large
def test_a_wait_in_gloo_is_known_after_torchrun_has_ended_the_job(host):
    job = host.script("""
        import datetime, os, time, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("gloo")
        hosts = dist.new_group(timeout=datetime.timedelta(seconds=15))
        torch.ones(8, device="cuda")
        dist.barrier()
        if rank == 1: time.sleep(200)  # at: sleep
        dist.all_gather_object([None, None], rank, group=hosts)  # at: gather
    """)
    torchrun = [CACHE / "torch13/bin/python", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    host.run(GPUTRACE, "run", *torchrun, "--nproc-per-node=2", job, preload=None, status=1, GLOO_SOCKET_IFNAME="lo")
    waiter, sleeper = (thread for thread in stacks(host, "--rank", "0,1") if thread["is_main"])
    assert (waiter["location"]["line"], sleeper["location"]["line"]) == (
        line_of(host, "gather"),
        line_of(host, "sleep"),
    )
    assert min(waiter["still_ns"], waiter["idle_ns"], sleeper["still_ns"]) > 2 * SECOND
    ended = [event["action"] for event in host.events("--kind", "signal") if event["target"] == sleeper["pid"]]
    assert ended == ["sent", "died"]
