"""What the shim records of waits, and of who ended whom, as gputrace dump shows it."""

import signal
import subprocess
import textwrap

import pytest
from harness import PYTHON, marked_line

IN_PROGRESS, NOT_READY = 7, 600
# An NCCL whose answers the job sets itself, so that each test has exactly the sequence that it is about.
PUPPET = """
#include <unistd.h>
typedef struct { char bytes[128]; } Id;
static char handles[8], *next = handles;
int state, result, blocks;
static int meet(void) { while (blocks) pause(); return result; }
int ncclCommInitRank(void** out, int size, Id id, int rank) { *out = next++; return 0; }
int ncclCommSplit(void* parent, int colour, int key, void** out, void* config) {
  *out = colour < 0 ? 0 : next++;
  return 0;
}
int ncclCommGetAsyncError(void* comm, int* out) { *out = state; return 0; }
int ncclCommWindowRegister(void) { return meet(); }
int ncclDevCommCreate(void) { return meet(); }
int ncclCommSuspend(void) { return meet(); }
int ncclCommResume(void) { return meet(); }
int ncclCommRevoke(void) { return result; }
int ncclSignal(void) { return result; }
int ncclPutSignal(void) { return result; }
int ncclWaitSignal(void) { return 0; }
int ncclCommDestroy(void) { return 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }
"""
JOIN = """\
import ctypes, threading, time
from ctypes import byref, c_int, c_void_p
class Id(ctypes.Structure): _fields_ = [("bytes", ctypes.c_char * 128)]
nccl, comm = ctypes.CDLL("./libnccl.so.2"), c_void_p()
state, result, blocks = (c_int.in_dll(nccl, name) for name in ("state", "result", "blocks"))
nccl.ncclCommInitRank(byref(comm), 4, Id(b"world"), 0)
def poll(): nccl.ncclCommGetAsyncError(comm, byref(c_int()))  # at: poll
"""
# With the smallest buffer, this overwrites all earlier calls.
FLOOD = "for _ in range(20000): cudart.cudaSetDevice(0)\n"


def start_on_puppet(host, text, **variables):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libnccl.so.2"]
    subprocess.run(command, input=PUPPET, text=True, cwd=host.folder, check=True)
    return host.start(PYTHON, host.script(JOIN + textwrap.dedent(text)), machine=None, **variables)


def run_on_puppet(host, text, **variables):
    assert host.finish(start_on_puppet(host, text, **variables)).returncode == 0


def run_on_gpu(host, text, status=0, **variables):
    return host.run(PYTHON, host.script("from gpu import *\n" + textwrap.dedent(text)), status=status, **variables)


def line_of(host, mark):
    return marked_line(host.folder / "job.py", f"at: {mark}")


def test_an_in_progress_poll_is_recorded_once_a_second_and_so_is_its_end(host):
    text = """
    poll()
    state.value = 7
    for _ in range(2):
        for _ in range(100): poll()
        time.sleep(1.1)
    state.value = 0
    for _ in range(100): poll()
    """
    run_on_puppet(host, text)
    *waits, end = host.events("--kind", "await-communicator")
    assert {wait["result"] for wait in waits} == {IN_PROGRESS}
    assert 2 <= len(waits) <= 2 + (end["time_ns"] - waits[0]["time_ns"]) / 1e9
    assert end["result"] == 0
    assert (waits[0]["location"]["line"], waits[0]["communicator_size"]) == (line_of(host, "poll"), 4)


def test_each_thread_has_its_own_wait_for_a_communicator(host):
    text = """
    def watchdog(): poll(), setattr(state, "value", 0), poll(), poll()
    state.value = 7
    poll()
    thread = threading.Thread(target=watchdog)
    thread.start(), thread.join()
    poll(), poll()
    """
    run_on_puppet(host, text)
    events = host.events("--kind", "await-communicator")
    seen = [(event["thread"] == event["pid"], event["result"]) for event in events]
    assert seen == [(True, IN_PROGRESS), (False, IN_PROGRESS), (False, 0), (True, 0)]


def test_calls_that_all_members_must_make_are_counted(host):
    text = """
    nccl.ncclGroupStart(), nccl.ncclCommWindowRegister(comm, None, 0, None, 0), nccl.ncclGroupEnd()
    nccl.ncclDevCommCreate(comm, None, None)
    nccl.ncclCommSuspend(comm, 0)
    nccl.ncclCommSuspend(comm, 1)
    result.value = 4
    nccl.ncclCommResume(comm)
    blocks.value = 1
    nccl.ncclCommResume(comm)  # at: stuck
    """
    start_on_puppet(host, text)
    host.wait_until(lambda: host.traces() and len(host.events("--kind", "meet-members")) == 5)
    events = host.events("--kind", "meet-members")
    assert [(event["api"], event["result"]) for event in events] == [
        ("ncclCommWindowRegister", 0),
        ("ncclDevCommCreate", 0),
        ("ncclCommSuspend", 0),
        ("ncclCommResume", 4),
        ("ncclCommResume", None),
    ]
    assert events[-1]["location"]["line"] == line_of(host, "stuck")
    assert host.events("--kind", "create-communicator")[0]["meetings"] == 4


def test_a_wait_for_signals_names_its_first_peer_and_its_stream(host):
    text = """
    nccl.ncclWaitSignal(2, (c_int * 8)(1, 3, 0, 0, 1, 2, 0, 0), comm, c_void_p(0x50))
    nccl.ncclWaitSignal(0, None, comm, None)
    result.value = 4
    nccl.ncclSignal(1, 0, 0, 0, comm, None)
    nccl.ncclPutSignal(None, 0, 7, 1, None, 0, 0, 0, 0, comm, None)
    """
    run_on_puppet(host, text)
    waits = host.events("--kind", "await-signal")
    assert [(wait["root"], wait["stream"], wait["communicator_size"]) for wait in waits] == [
        (3, "0x50", 4),
        (-1, "0x1", 4),
    ]
    assert [event["api"] for event in host.events("--kind", "other")] == ["ncclSignal", "ncclPutSignal"]


def test_splits_are_numbered_also_where_a_rank_takes_no_part(host):
    run_on_puppet(host, "for colour in (0, -1, 5): nccl.ncclCommSplit(comm, colour, 0, byref(c_void_p()), None)")
    world, first, skipped, third = host.events("--kind", "create-communicator")
    assert (world["splits"], world["split_number"], first["split_number"], third["split_number"]) == (3, 0, 1, 3)
    assert skipped["parent"] == world["communicator"]
    assert "communicator" not in skipped


@pytest.mark.parametrize(("result", "revoked"), [(0, True), (4, False)])
def test_a_revocation_outlives_the_communicator_and_the_ring(host, result, revoked):
    text = f"""
    result.value = {result}
    nccl.ncclCommRevoke(comm, 0)
    for _ in range(20000): nccl.ncclGroupStart(), nccl.ncclGroupEnd()
    nccl.ncclCommDestroy(comm)
    """
    run_on_puppet(host, text, GPUTRACE_BUFFER="256K")
    revoke, destroy = host.events("--kind", "end-communicator")
    assert (revoke["api"], revoke["communicator"]) == ("ncclCommRevoke", destroy["communicator"])
    run_on_puppet(host, text)
    assert host.events("--kind", "create-communicator")[0]["revoked"] == revoked


def test_first_peer_access_and_first_synchronisations_outlive_the_ring(host):
    text = """
    check(cudart.cudaSetDevice(1))
    check(cudart.cudaDeviceSynchronize())  # at: first
    check(cudart.cudaDeviceSynchronize())
    check(cudart.cudaSetDevice(0))
    check(cudart.cudaDeviceSynchronize())
    check(cudart.cudaDeviceEnablePeerAccess(1, 0))  # at: peer
    """
    run_on_gpu(host, textwrap.dedent(text) + FLOOD, GPUTRACE_BUFFER="256K")
    first, second = host.events("--kind", "sync-device")
    assert (first["device"], first["location"]["line"], second["device"]) == (1, line_of(host, "first"), 0)
    (access,) = host.events("--kind", "enable-peer")
    assert (access["peer"], access["location"]["line"]) == (1, line_of(host, "peer"))


def test_the_first_import_of_another_processs_memory_outlives_the_ring(host):
    text = f"""
    class Handle(ctypes.Structure): _fields_ = [("bytes", ctypes.c_ubyte * 64)]
    if RANK == 0:
        check(cudart.cudaIpcGetMemHandle(byref(shared := Handle()), allocate()))
        with open("new", "wb") as file: file.write(shared)
        os.rename("new", "handle")
        while os.path.exists("handle"): time.sleep(0.02)
    else:
        while not os.path.exists("handle"): time.sleep(0.02)
        shared = Handle.from_buffer_copy(open("handle", "rb").read())
        check(cudart.cudaIpcCloseMemHandle(handle(cudart.cudaIpcOpenMemHandle, shared, 1)))  # at: import
        {FLOOD}
        os.remove("handle")
    """
    assert host.finish(host.ranks(2, text, GPUTRACE_BUFFER="256K")).returncode == 0
    (imported,) = host.events("--rank", 1, "--kind", "allocate,free")
    assert (imported["api"], imported["location"]["line"]) == ("cudaIpcOpenMemHandle", line_of(host, "import"))


def test_each_thread_records_its_first_poll_of_unfinished_work(host):
    text = """
    import threading
    w = world()
    w.all_reduce(), w.wait()
    if RANK == 0:
        w.all_reduce()
        event = handle(cudart.cudaEventCreate)
        cudart.cudaEventRecord(event, w.stream)
        def poll(): cudart.cudaEventQuery(event)  # at: poll
        thread = threading.Thread(target=poll)
        poll(), thread.start(), thread.join()
        open("polled", "w").close()
    else:
        while not os.path.exists("polled"): time.sleep(0.02)
        w.all_reduce()
    w.wait()
    """
    assert host.finish(host.ranks(2, text)).returncode == 0
    polls = [event for event in host.events("--rank", 0, "--kind", "poll-event") if event["result"] == NOT_READY]
    assert len({event["thread"] for event in polls if event["location"]["line"] == line_of(host, "poll")}) == 2


def test_the_kernels_of_an_nccl_that_is_not_intercepted_have_the_jobs_line(host):
    text = """
    # libc's own dlsym gives the library's function, as if it were linked into the program.
    libc = ctypes.CDLL("libc.so.6")
    libc.dlvsym.restype = c_void_p
    dlsym = libc.dlvsym(c_void_p(libc._handle), b"dlsym", b"GLIBC_2.34")
    find = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)(dlsym)
    for name in ("ncclGetUniqueId", "ncclCommInitRank", "ncclAllReduce"):
        setattr(nccl, name, ctypes.CFUNCTYPE(ctypes.c_int)(find(nccl._handle, name.encode())))
    w = world()
    w.all_reduce()  # at: reduce
    w.wait()
    """
    assert host.finish(host.ranks(2, text)).returncode == 0
    assert not host.events("--kind", "collective")
    (launch,) = host.events("--rank", 1, "--kind", "launch")
    assert launch["kernel"].startswith(("ncclDevKernel", "ncclKernel"))
    assert launch["location"]["line"] == line_of(host, "reduce")
    assert launch["stream"] == host.events("--rank", 1, "--kind", "sync-stream")[-1]["stream"]


def signals(host, *arguments):
    return [
        (event["action"], event["signal"], event["target"]) for event in host.events("--kind", "signal", *arguments)
    ]


@pytest.mark.parametrize(
    ("statement", "number"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", signal.SIGKILL),
        ("os.kill(0, signal.SIGTERM)", signal.SIGTERM),
        ("os.killpg(os.getpgrp(), signal.SIGKILL)", signal.SIGKILL),
        ("signal.raise_signal(signal.SIGHUP)", signal.SIGHUP),
    ],
)
def test_a_process_that_ends_itself_says_so(host, statement, number):
    text = f"""
    import signal
    if os.getpgrp() != os.getpid(): os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    allocate(), print(os.getpid(), flush=True)
    {statement}
    """
    result = run_on_gpu(host, text, status=None)
    assert result.returncode in (-number, 128 + number)
    assert signals(host) == [("sent", number, int(result.stdout))]


def test_a_signal_to_itself_that_a_process_handles_is_no_ending(host):
    text = """
    import signal
    allocate()
    signal.signal(signal.SIGTERM, lambda *_: print("handled"))
    signal.raise_signal(signal.SIGTERM), os.kill(os.getpid(), signal.SIGTERM), os.kill(os.getpid(), 0)
    """
    assert run_on_gpu(host, text).stdout.split() == ["handled", "handled"]
    assert signals(host) == []


def test_a_process_without_a_trace_gets_none_by_ending_itself(host):
    assert host.run("sh", "-c", "kill -TERM $$", machine=None).returncode == -signal.SIGTERM
    assert host.traces() == []


WORKER = """
import os, time
from gpu import allocate
allocate()
with open("pids", "a") as file: print(os.getpid(), file=file)
open("ready", "w").close()
time.sleep(200)
"""
SHELL_LAUNCHER = """
for attempt in 0 1; do
  TORCHELASTIC_RESTART_COUNT=$attempt "$0" worker.py &
  until [ -e ready ]; do sleep 0.05; done
  rm ready; kill $!; wait $!
done
"""
PYTHON_LAUNCHER = """
import multiprocessing, os, time
def work(): import worker
if __name__ == "__main__":
    for attempt in "01":
        os.environ["TORCHELASTIC_RESTART_COUNT"] = attempt
        process = multiprocessing.get_context("spawn").Process(target=work)
        process.start()
        while not os.path.exists("ready"): time.sleep(0.05)
        os.remove("ready"), process.terminate(), process.join()
"""


@pytest.mark.parametrize("launcher", ["bash", "sh", "multiprocessing"])
def test_a_launcher_records_whom_it_ends_in_every_attempt(host, launcher):
    host.script(WORKER, "worker.py")
    if launcher == "multiprocessing":
        host.run(PYTHON, host.script(PYTHON_LAUNCHER))
    else:
        host.run(launcher, "-c", SHELL_LAUNCHER, PYTHON)
    workers = [int(pid) for pid in (host.folder / "pids").read_text().split()]
    expected = [(action, signal.SIGTERM, pid) for pid in workers for action in ("sent", "died")]
    assert len(expected) == 4
    assert signals(host, "--attempt", 0) == expected
