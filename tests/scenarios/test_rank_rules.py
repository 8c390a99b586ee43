"""Jobs of several ranks, written against NCCL itself. A script's line 2 is the first one shown here."""

import ctypes
import os
import random
import signal

import pytest
from process_tree import descendants


def finished(host, size, text, status=0, **options):
    result = host.finish(host.ranks(size, text, **options))
    assert result.returncode == status, result.stderr
    return host.report()


def hanging(host, size, text, **options):
    host.ranks(size, text, **options)
    return host.report_of_hang()


MISMATCHES = {
    "count": "w.all_reduce(11 if odd else 10)",
    "type": "w.all_reduce(10, FLOAT16 if odd else FLOAT32)",
    "operator": "w.all_reduce(10, FLOAT32, MAX if odd else SUM)",
    "root": "w.broadcast(root=RANK if odd else 1)",
    "operation": "w.all_gather() if odd else w.all_reduce()",
}


@pytest.mark.parametrize("field", MISMATCHES)
def test_the_minority_is_the_culprit_also_when_the_job_exits_0(host, field):
    script = f"w, odd = world(), RANK == 0\nw.all_reduce()\n{MISMATCHES[field]}\nw.wait()"
    report = finished(host, 3, script, machine="--mismatch finish")
    data = report.first("collective-mismatch", "all earlier ones agree", culprits=[0], line=4)["data"]
    assert (data["field"], data["sequence"]) == (field, 2)


def test_a_tie_accuses_neither(host):
    report = finished(host, 2, "w = world()\nw.all_reduce(10 + RANK)\nw.wait()", machine="--mismatch finish")
    assert len(report.first("collective-mismatch", "no majority", culprits=[])["data"]["sides"]) == 2


def test_a_mismatch_is_found_while_hanging_and_after_sigkill(host):
    host.ranks(3, "w = world()\nw.all_reduce(10 + RANK % 2)\nw.wait()", NO_RANK_VARIABLES=1)
    live = host.report_when(lambda report: sum(process["collectives"] for process in report["processes"]) == 3)
    live.first("collective-mismatch", culprits=[1])
    assert {process["state"] for process in live["processes"]} == {"running"}
    host.kill_all()
    dead = host.report()
    dead.first("collective-mismatch", culprits=[1])
    assert {process["state"] for process in dead["processes"]} == {"killed"}


def test_an_overwritten_divergence_shows_in_the_digests(host):
    script = "w = world()\nfor i in range(1500): w.all_reduce(11 if (RANK, i) == (2, 20) else 10)\nw.wait()"
    report = finished(host, 3, script, machine="--mismatch finish", GPUTRACE_BUFFER="256K")
    report.first("collective-mismatch", "collectives 17 to 24", culprits=[2])
    assert "overwritten" in report.gaps


def test_an_extra_collective_at_the_end(host):
    report = finished(host, 3, "w = world()\nw.all_reduce()\nw.wait()\nif RANK == 0: w.broadcast()\nos._exit(0)")
    report.first("collective-mismatch", culprits=[0], line=5)


CREATIONS = {
    "split": "c = world().split(0, -RANK)",
    "scalable": """cudart.cudaSetDevice(RANK)
c = Communicator(handle(nccl.ncclCommInitRankScalable, SIZE, RANK, 1, byref(unique_id()), None))""",
    "shrink": """w, out = world(), c_void_p()
if RANK == 0: raise SystemExit
check(nccl.ncclCommShrink(w.comm, (ctypes.c_int * 1)(0), 1, byref(out), None, 0))
c = Communicator(out)""",
    "non-blocking": """def ready(comm):
    state = ctypes.c_int(7)
    while state.value == 7: nccl.ncclCommGetAsyncError(comm, byref(state))
os.environ["NCCL_COMM_BLOCKING"] = "0"
w, out = world(), c_void_p()
ready(w.comm)
check(nccl.ncclCommSplit(w.comm, 0, RANK, byref(out), None))
while not out: ready(w.comm)
ready(out)
c = Communicator(out)""",
}


@pytest.mark.parametrize("way", CREATIONS)
def test_communicators_are_joined_however_they_were_made(host, way):
    script = CREATIONS[way] + "\nc.all_reduce(11 if RANK == 3 else 10)\ntime.sleep(0.2)\nc.wait()"
    finished(host, 4, script, machine="--mismatch finish").first("collective-mismatch", culprits=[3])


def test_one_process_with_a_communicator_for_each_gpu(host):
    script = """
        comms = (c_void_p * 3)()
        check(nccl.ncclCommInitAll(comms, 3, None))
        members = [(cudart.cudaSetDevice(i), Communicator(c_void_p(comms[i])))[1] for i in range(3)]
        nccl.ncclGroupStart()
        for i, member in enumerate(members): member.all_reduce(10 + i // 2)
        nccl.ncclGroupEnd()
    """
    finished(host, 1, script, machine="--mismatch finish").first("collective-mismatch", "cuda:2 calls")


GRAPH = """
def capture(count):
    cudart.cudaStreamBeginCapture(w.stream, 0)
    w.all_reduce(count)
    graph = c_void_p()
    check(cudart.cudaStreamEndCapture(w.stream, byref(graph)))
    return handle(cudart.cudaGraphInstantiate, graph, c_size_t(0))
w = world()
"""

HEALTHY = {
    "same bytes in other types": "w = world()\nw.broadcast(40, INT8) if RANK else w.broadcast()",
    "empty collectives": "w = world()\nif RANK: w.all_reduce(0)\nw.all_reduce()",
    "pipeline": """w = world()
for step in range(3):
    if RANK > 0: w.receive(RANK - 1, 100 * RANK + step)
    if RANK < 3: w.send(RANK + 1, 100 * (RANK + 1) + step)""",
    "uneven all-to-all": """w = world()
nccl.ncclGroupStart()
for peer in range(SIZE): w.send(peer, RANK * peer), w.receive(peer, RANK * peer)
for root in range(SIZE): w.broadcast(root + 1, root=root)
nccl.ncclGroupEnd()""",
    "subgroups after the ring has wrapped": """w = world()
half, some = w.split(RANK % 2), w.split(0 if RANK < 3 else -1)
for i in range(300 + 900 * (RANK % 2)): half.all_reduce(1 + RANK % 2)
if some: some.all_gather()
w.all_reduce()""",
    "graphs that only some ranks capture": GRAPH
    + """if RANK == 1: capture(99)
graph = capture(10)
for i in range(3): cudart.cudaGraphLaunch(graph, w.stream)""",
    "commands that fail inside a rank": """import sys
os.system(f"false; {sys.executable} -c 'import absent'; exit 3")
w = world()
w.all_reduce()""",
    "ipc": """class Handle(ctypes.Structure): _fields_ = [("bytes", ctypes.c_ubyte * 64)]
w, shared = world(), Handle()
if RANK == 0: cudart.cudaIpcGetMemHandle(byref(shared), w.buffer), open("handle", "wb", 0).write(shared)
w.all_reduce(), w.wait()
if RANK == 1:
    theirs = handle(cudart.cudaIpcOpenMemHandle, Handle.from_buffer_copy(open("handle", "rb").read()), 1)
    check(extension().scale_into(w.buffer, theirs))
w.all_reduce()""",
    "one gpu for each task": 'os.environ["CUDA_VISIBLE_DEVICES"] = str(RANK)\nw = world(0)\nw.all_reduce()',
    "a wait that ends": "w = world()\nif RANK == 0: time.sleep(6); w.all_reduce()\nelse: w.all_reduce()",
    "custom operators": """w, operator, scalar = world(), ctypes.c_int(), ctypes.c_float(RANK)
for i in range(RANK + 1): check(nccl.ncclRedOpCreatePreMulSum(byref(operator), byref(scalar), FLOAT32, 1, w.comm))
w.all_reduce(operator=operator)""",
}


@pytest.mark.parametrize("pattern", HEALTHY)
def test_healthy_jobs_are_silent(host, pattern):
    report = finished(host, 4, HEALTHY[pattern] + "\nw.wait()", GPUTRACE_BUFFER="256K")
    report.assert_silent()
    assert report["run"]["world_size"] == 4


def test_a_healthy_job_is_silent_while_it_runs_and_when_all_are_killed(host):
    host.ranks(3, "w = world()\nwhile True: w.all_reduce(), w.wait(), time.sleep(0.001 * RANK)")
    host.report_when(lambda report: sum(process["collectives"] > 50 for process in report["processes"]) == 3)
    for _ in range(10):
        host.report().assert_silent()
    host.kill_all()
    host.report().assert_silent()


@pytest.mark.parametrize("everyone", [True, False])
def test_a_killed_rank_that_is_slow_to_go_is_not_running(host, everyone):
    """Its lock on the trace lasts until the kernel has freed its memory. A ptrace stop holds it just before that."""
    seize, detach, stop_at_exit, exit_event = 0x4206, 17, 0x40, 6
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    launcher = host.ranks(3, "w = world()\nwhile True: w.all_reduce(), w.wait()")
    report = host.report_when(lambda report: sum(process["collectives"] > 50 for process in report["processes"]) == 3)
    slow, *others = [process["pid"] for process in report["processes"] if process["rank"] is not None]
    assert {slow, *others} <= set(descendants(launcher.pid))
    assert ptrace(seize, slow, 0, stop_at_exit) == 0
    try:
        for pid in [launcher.pid, slow, *(others if everyone else [])]:
            os.kill(pid, signal.SIGKILL)
        assert os.waitpid(slow, 0)[1] >> 16 == exit_event
        report = host.report()
    finally:
        ptrace(detach, slow, 0, 0)
    assert report["processes"][0]["state"] == "killed"
    if everyone:
        report.assert_silent()
    else:
        report.first("dead-rank", culprits=[0])


def test_replayed_collectives_count(host):
    script = GRAPH + "cudart.cudaGraphLaunch(capture(11 if RANK == 2 else 10), w.stream)\nw.wait()"
    finished(host, 3, script, machine="--mismatch finish").first("collective-mismatch", culprits=[2])


def test_duplicate_gpu(host):
    report = finished(host, 3, "world(RANK // 2 * 2)", status=1)
    report.first("duplicate-gpu", "ranks 0-1 both chose the same GPU", culprits=[0, 1])


def test_nccl_buffer_on_another_gpu(host):
    script = "early = allocate()\nw = world()\nw.buffer = early\nw.all_reduce()\nos._exit(0)"
    host.finish(host.ranks(2, script))
    host.report().first("wrong-device-operand", "buffer", "on cuda:0", culprits=[1], line=5)


def test_stray_context(host):
    report = finished(host, 3, "allocate()\nw = world()\nw.all_reduce()\nw.wait()")
    report.first("stray-context", "rank 0's GPU", culprits=[1, 2], severity="warning")


def test_p2p_sizes_differ(host):
    script = "w = world()\nw.receive(0, 20) if RANK else w.send(1, 10)\nw.wait()"
    finished(host, 2, script, machine="--mismatch finish").first("p2p-mismatch", "sends 10", "receives 20")


def test_a_send_that_nobody_receives(host):
    connect = "w.send(0) if RANK else w.receive(1)"  # Otherwise the send would block its host.
    script = f"w = world()\n{connect}\nif RANK: w.send(0)\nw.wait()"
    finished(host, 2, script).first("p2p-mismatch", culprits=[1], line=4)


def test_waits_are_followed_across_communicators_to_the_missing_rank(host):
    script = """
        w = world()
        left, right = w.split(0 if RANK < 2 else -1), w.split(0 if RANK > 0 else -1)
        x = allocate()
        if RANK == 0: time.sleep(1000)
        for group in filter(None, (left, right)): group.all_reduce(), group.wait()
    """
    host.ranks(4, script)
    report = host.report_when(lambda r: r.problems and r.problems[0]["data"].get("waiting_ranks") == [1, 2, 3])
    assert report.first("missing-rank", "probably", culprits=[0], severity="warning")["confidence"] == "probable"


def test_a_rank_that_never_joins_the_communicator(host):
    report = hanging(host, 3, "if RANK == 2: cudart.cudaSetDevice(2), time.sleep(1000)\nworld()")
    report.first("missing-rank", "creation", culprits=[2], severity="warning")


@pytest.mark.parametrize(
    ("death", "words"),
    [("os.kill(os.getpid(), 9)", "SIGKILL"), ("ctypes.string_at(0)", "SIGSEGV"), ("1 / 0", "ZeroDivisionError")],
)
def test_dead_rank(host, death, words):
    report = finished(host, 3, f"w = world()\nif RANK == 1: {death}\nw.all_reduce()\nw.wait()", status=1)
    report.first("dead-rank", words, "ranks 0, 2, ended by the launcher", culprits=[1])


def test_a_rank_that_gives_up_waiting_is_a_victim_although_it_dies_first(host):
    script = """
        w = world()
        w.all_reduce(), w.wait()
        if RANK == 1: time.sleep(1000)
        w.all_reduce()
        for i in range(50): cudart.cudaStreamQuery(w.stream), time.sleep(0.01)
        nccl.ncclCommAbort(w.comm), cudart.cudaStreamQuery(w.stream), os._exit(1)
    """
    finished(host, 2, script, status=1).first("missing-rank", culprits=[1])


def test_a_job_that_is_cancelled_has_no_dead_rank(host):
    script = "w = world()\nw.all_reduce(), w.wait()\nos.kill(os.getpid(), 15) if RANK else time.sleep(1000)"
    finished(host, 3, script, status=1).assert_silent()


def test_a_rank_that_leaves_early(host):
    script = "w = world()\nfor i in range(2 if RANK == 1 else 3): w.all_reduce(), w.wait()"
    hanging(host, 3, script).first("dead-rank", "status 0", culprits=[1])


def test_all_ranks_failing_alike_is_one_finding(host):
    finished(host, 3, "w = world()\n1 / 0", status=1).first("unexplained-failure", culprits=[0, 1, 2], line=3)


@pytest.mark.parametrize("between", ["first.wait()", "pass"])
def test_two_groups_in_opposite_orders(host, between):
    script = f"""
        w = world()
        first, second = (w, w.split(0))[:: -1 if RANK == 2 else 1]
        first.all_reduce()
        {between}
        second.all_reduce(), second.wait()
    """
    hanging(host, 3, script).first("deadlock", culprits=[2])


def test_both_receive_first(host):
    hanging(host, 2, "w = world()\nw.receive(1 - RANK)\nw.send(1 - RANK)\nw.wait()").first("deadlock", culprits=[])


def test_a_collective_behind_a_kernel_that_never_ends(host):
    script = "w = world()\nif RANK == 1: extension().scale_on_stream(w.buffer, w.stream)\nw.all_reduce()\nw.wait()"
    report = hanging(host, 3, script, machine="--kernel scale:hang")
    assert report.first("stalled-collective", "scale", culprits=[1], severity="warning")["category"] == "code"


def test_a_collective_whose_transport_is_stuck(host):
    script = "w = world()\nw.all_reduce()\nw.wait()"
    report = hanging(host, 2, script, machine="--kernel nccl:hang", NCCL_P2P_LEVEL="NVL")
    assert report.first("stalled-collective", "NCCL_P2P_LEVEL=NVL", severity="warning")["category"] == "network"


def test_network_error(host):
    script = """
        w, state = world(), ctypes.c_int()
        w.all_reduce()
        while True: nccl.ncclCommGetAsyncError(w.comm, byref(state)), check(state.value), time.sleep(0.01)
    """
    report = finished(host, 3, script, status=1, machine="--nccl-error 2:system")
    assert report.first("network-error", culprits=[2])["category"] == "network"


def test_a_hardware_fault_takes_the_place_of_the_dead_rank(host):
    script = "w = world()\nextension().scale_on_stream(w.buffer, w.stream)\nw.wait()\nw.all_reduce()\nw.wait()"
    finished(host, 3, script, status=1, machine="--kernel scale:ecc:gpu=1").first("gpu-fault", "victims", culprits=[1])


@pytest.mark.parametrize("late", ["RANK == 2", "RANK == i % 3"])
def test_straggler(host, late):
    report = finished(host, 3, f"w = world()\nfor i in range(18): time.sleep(0.2 * ({late})), w.all_reduce(), w.wait()")
    assert [each["culprit_ranks"] for each in report.problems] == ([[2]] if late == "RANK == 2" else [])


def test_an_absent_file_is_a_gap_and_not_a_corpse(host):
    report = finished(host, 3, "w = world()\nw.all_reduce()\nw.wait()")
    pids = {process["pid"]: process["rank"] for process in report["processes"]}
    victim = next(path for path in host.traces() if path.name != "trace.bin")
    victim.unlink()
    report = host.report()
    assert (report["verdict"], report.problems) == ("inconclusive", [])
    assert report["gaps"][0]["ranks"] == [pids[int(victim.name.split(".")[-2])]]
    assert host.tool("report").returncode == 3


SCHEDULE = """
w = world()
groups = [w, w.split(RANK % 2), w.split(RANK // 3)]
for index, (group, operation, count) in enumerate({steps}):
    strikes = (RANK, index) == {fault_at}
    if strikes and {fault!r} == "killed": os.kill(os.getpid(), 9)
    if strikes and {fault!r} == "stuck": time.sleep(1000)
    getattr(groups[group], operation)(count + (strikes and {fault!r} == "count"))
    if count % 3 == 0: w.wait()
w.wait()
"""


@pytest.mark.parametrize("seed", range(20))
def test_a_fault_planted_in_a_random_schedule_is_traced_to_its_rank(host, seed):
    choose = random.Random(seed)
    operations = ["all_reduce", "all_gather", "broadcast"]
    steps = [(choose.randrange(3), choose.choice(operations), choose.randrange(1, 50)) for _ in range(30)]
    steps.append((0, "all_reduce", 1))
    fault = [None, "count", "killed", "stuck"][seed % 4]
    rank = choose.randrange(6)
    script = SCHEDULE.format(steps=steps, fault=fault, fault_at=(rank, choose.randrange(30)))
    machine = "--gpu A100:80:32:6"
    if fault is None:
        finished(host, 6, script, machine=machine).assert_silent()
    elif fault == "count":
        finished(host, 6, script, machine=f"{machine} --mismatch finish").first("collective-mismatch", culprits=[rank])
    elif fault == "killed":
        finished(host, 6, script, status=1, machine=machine).first("dead-rank", culprits=[rank])
    else:
        hanging(host, 6, script, machine=machine).first("missing-rank", culprits=[rank], severity="warning")
