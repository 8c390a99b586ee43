"""Who is blamed in jobs as they really run: with work in flight, watchdogs, recovery and several worlds."""

import os
import signal
import textwrap
import time

import pytest
from harness import GPUTRACE, PYTHON, SOURCES, marked_line

PRELUDE = "from gpu import *\nfrom habits import *\n"
LAUNCH = SOURCES / "python/launch.py"


def start(host, size, text, **options):
    job = host.script(PRELUDE + textwrap.dedent(text))
    return host.start(PYTHON, LAUNCH, size, PYTHON, job, **options)


def finished(host, size, text, **options):
    host.finish(start(host, size, text, **options))
    return host.report()


def hanging(host, size, text, **options):
    """The report once the first finding has stopped changing, since the ranks' waits become long one by one."""
    start(host, size, text, **options)
    seen = []

    def is_steady(report):
        seen.append([(one["rule"], one["culprit_ranks"], one["victim_ranks"]) for one in report.problems])
        return bool(seen[-1]) and seen[-3:] == [seen[-1]] * 3

    return host.report_when(is_steady)


def fault_line(host):
    return marked_line(host.folder / "job.py", "# fault")


def outcome(report, finding):
    return finding["confidence"], finding["victim_ranks"], report["run"]["ending"]


@pytest.mark.parametrize(("death", "words"), [("os.abort()", "SIGABRT"), ("raise ConnectionResetError(104)", "Reset")])
def test_work_in_flight_does_not_make_a_failed_rank_a_victim(host, death, words):
    text = f"""
        w = connected_world()
        launch("long", w.stream), w.all_reduce(), watch(w.stream), time.sleep(1.5)
        if RANK == 1: {death}  # fault
        w.wait()
    """
    report = finished(host, 2, text, machine="--kernel long:slow=8000")
    finding = report.first("dead-rank", words, culprits=[1], line=fault_line(host))
    assert outcome(report, finding) == ("proven", [0], "failed")


def test_a_watchdog_that_aborts_makes_its_rank_a_victim(host):
    text = """
        w = connected_world()
        if RANK == 1: stuck()
        w.all_reduce(), watch(w.stream, timeout=2), w.wait()
    """
    report = finished(host, 3, text)
    finding = report.first("missing-rank", "never joined", culprits=[1])
    assert outcome(report, finding) == ("proven", [0, 2], "hung")


def test_a_rank_that_arrives_after_the_timeout_is_the_culprit(host):
    text = """
        w = connected_world()
        if RANK == 1: time.sleep(4)
        w.all_reduce(), watch(w.stream, timeout=2), w.wait()
    """
    finished(host, 2, text, LET_RANKS_GO_ON=1).first("missing-rank", "only after", culprits=[1])


def test_one_bug_on_all_ranks_has_no_victim(host):
    text = """
        import atexit
        w = connected_world()
        atexit.register(time.sleep, 0 if RANK == 1 else 30)
        int("many")  # fault
    """
    report = finished(host, 3, text)
    finding = report.first("unexplained-failure", "ValueError", culprits=[0, 1, 2], line=fault_line(host))
    assert outcome(report, finding) == ("proven", [], "failed")


@pytest.mark.parametrize("kernel", ["cross_device_reduce", "exchange_halos"])
def test_a_kernel_that_spins_for_a_peer_is_not_the_culprit(host, kernel):
    text = f"""
        w = connected_world()
        launch("{kernel}", w.stream), w.wait()
        if RANK == 1: stuck()
        launch("{kernel}", w.stream), w.wait()
    """
    report = hanging(host, 2, text, machine=f"--kernel {kernel}:hang:nth=2")
    assert report.first("missing-rank", kernel, culprits=[1], severity="warning")["victim_ranks"] == [0]


@pytest.mark.parametrize("work", ["launch('endless', w.stream)", "cudart.cudaGraphLaunch(graph, w.stream)"])
def test_a_kernel_that_never_ends_keeps_its_rank_from_a_collective(host, work):
    text = f"""
        w = connected_world()
        graph = graph_of(w.stream, lambda: launch("endless", w.stream))
        {work}  # fault
        w.wait(), step(w)
    """
    report = hanging(host, 3, text, machine="--kernel endless:hang:gpu=1")
    # A graph's kernel is placed where it was captured.
    line = fault_line(host) - ("graph" in work)
    finding = report.first("stalled-kernel", "endless", culprits=[1], line=line, severity="warning")
    assert outcome(report, finding) == ("probable", [0, 2], "running")


def test_a_long_kernel_that_ends_is_healthy(host):
    report = finished(
        host, 2, "w = connected_world()\nlaunch('long', w.stream), step(w)", machine="--kernel long:slow=6000"
    )
    report.assert_silent()
    assert report["run"]["ending"] == "succeeded"


def test_a_kernel_is_not_blamed_for_the_time_that_it_stood_behind_a_collective(host):
    text = """
        w = connected_world()
        if RANK == 1: time.sleep(9), step(w), stuck()
        w.all_reduce(), watch(w.stream), launch("endless", w.stream), w.wait()
    """
    start(host, 2, text, machine="--kernel endless:hang:gpu=0")
    report = host.report_when(lambda report: "stalled-kernel" in [one["rule"] for one in report.problems])
    waited = report.first("stalled-kernel", culprits=[0], severity="warning")["data"]["waited_seconds"]
    (wait,) = [one for one in host.events("--rank", 0, "--kind", "sync-stream") if "duration_ns" not in one]
    assert waited < (time.time_ns() - wait["time_ns"]) / 1e9 - 5


@pytest.mark.parametrize(("fault", "rule"), [("stuck()", "missing-rank"), ("name = 'endless'", "stalled-kernel")])
def test_kernels_behind_a_collective_are_not_blamed_once_the_event_between_them_is_overwritten(host, fault, rule):
    text = f"""
        w, compute, name = connected_world(), side_stream(), "gemm"
        if RANK == 2: {fault}
        w.all_reduce()
        check(cudart.cudaEventRecord(event := handle(cudart.cudaEventCreateWithFlags, 2), w.stream))
        check(cudart.cudaStreamWaitEvent(compute, event, 0))
        for _ in range(6000): handle(cudart.cudaEventCreateWithFlags, 2)
        launch(name, compute)
        check(cudart.cudaStreamSynchronize(compute))
        step(w)
    """
    report = hanging(host, 3, text, machine="--kernel endless:hang", GPUTRACE_BUFFER="256K")
    assert "overwritten" in [gap["kind"] for gap in report["gaps"]]
    assert [one["rule"] for one in report.problems] == [rule]
    assert report.first(rule, culprits=[2], severity="warning")["victim_ranks"] == [0, 1]


def test_a_kernel_that_hangs_in_a_graph_is_no_network_fault(host):
    text = """
        w = connected_world()
        cudart.cudaGraphLaunch(graph_of(w.stream, lambda: (launch("endless", w.stream), w.all_reduce())), w.stream)
        w.wait()
    """
    report = hanging(host, 2, text, machine="--kernel endless:hang:gpu=1")
    assert report.first("stalled-collective", "graph", culprits=[], severity="warning")["category"] == "unknown"


def test_a_kernel_that_was_not_waited_for_is_not_therefore_unfinished(host):
    text = """
        w = connected_world()
        launch("gemm", w.stream)
        if RANK != 2: w.wait()
        step(w)
    """
    report = hanging(host, 4, text, machine="--kernel nccl:hang:nth=2")
    report.first("stalled-collective", culprits=[], severity="warning")


def test_a_transfer_that_both_ranks_have_called_can_stall(host):
    text = "w = connected_world()\n(w.receive if RANK else w.send)(1 - RANK), w.wait()"
    hanging(host, 2, text, machine="--kernel nccl:hang:nth=2").first(
        "stalled-collective", "rank 1 its other side", severity="warning"
    )


def test_a_wait_through_the_legacy_stream(host):
    text = """
        w = world()
        step(w)
        if RANK == 1: stuck()
        w.all_reduce(), cudart.cudaMemcpy(ctypes.create_string_buffer(8), w.buffer, c_size_t(8), 2)
    """
    hanging(host, 2, text).first("missing-rank", culprits=[1], severity="warning")


def test_a_rank_that_never_makes_the_first_call_of_a_non_blocking_communicator(host):
    text = """
        w = world()
        until_ready(w)
        if RANK == 1: stuck()
        w.all_reduce(), until_ready(w), w.wait()
    """
    hanging(host, 2, text, NCCL_COMM_BLOCKING=0).first("missing-rank", "all_reduce", culprits=[1], severity="warning")


def test_a_subgroup_that_never_forms(host):
    text = """
        w = connected_world()
        if RANK == 2: stuck()
        if RANK == 1: group("pair", 2, 0)
        step(w)
    """
    assert hanging(host, 4, text).first("missing-rank", culprits=[2], severity="warning")["victim_ranks"] == [0, 1, 3]


def test_a_split_that_has_returned_does_not_excuse_a_rank_from_the_next(host):
    text = "w = connected_world()\nw.split(0)\nif RANK == 1: stuck()\nw.split(0 if RANK else -1)"
    assert hanging(host, 3, text).first("missing-rank", culprits=[1], severity="warning")["victim_ranks"] == [0, 2]


def test_a_window_that_one_rank_does_not_register(host):
    text = """
        w = connected_world()
        if RANK == 0: stuck()
        memory = handle(nccl.ncclMemAlloc, c_size_t(4096))
        nccl.ncclCommWindowRegister(w.comm, memory, c_size_t(4096), byref(c_void_p()), 1)
    """
    hanging(host, 2, text).first("missing-rank", "registration", culprits=[0], severity="warning")


def test_a_graph_holds_up_the_teardown(host):
    text = """
        w = connected_world()
        cudart.cudaGraphLaunch(graph_of(w.stream, w.all_reduce), w.stream), w.wait()
        nccl.ncclCommDestroy(w.comm)  # fault
    """
    hanging(host, 2, text).first("stalled-collective", "graphs", line=fault_line(host), severity="warning")


def test_nccl_that_is_linked_statically(host):
    text = """
        link_nccl_statically()
        w = connected_world()
        if RANK == 1: stuck()
        w.all_reduce(), watch(w.stream, timeout=2), w.wait()
    """
    report = finished(host, 2, text)
    assert outcome(report, report.first("missing-rank", culprits=[1])) == ("probable", [0], "hung")


def test_a_posted_receive_does_not_make_a_cycle(host):
    text = """
        w = connected_world()
        control = group("control", 2, RANK)
        (control.receive if RANK else control.send)(1 - RANK), control.wait()
        if RANK == 1: control.receive(0), watch(control.stream), stuck()
        step(w)
    """
    hanging(host, 2, text).first("missing-rank", culprits=[1], severity="warning")


def test_one_late_thread_of_a_process_with_several_gpus_is_no_cycle(host):
    text = """
        import threading
        comms = (c_void_p * 2)()
        check(nccl.ncclCommInitAll(comms, 2, None))
        def work(device):
            cudart.cudaSetDevice(device)
            own = Communicator(c_void_p(comms[device]), side_stream())
            step(own)
            if device == 1: stuck()
            step(own)
        for device in range(2): threading.Thread(target=work, args=[device]).start()
    """
    hanging(host, 1, text).first("missing-rank", "cuda:1", severity="warning")


RECOVERY = """
    w = connected_world()
    if RANK == 3: os.kill(os.getpid(), 9)
    w.all_reduce(), time.sleep(0.5)
    {leave}
    cudart.cudaStreamSynchronize(w.stream)
    rest = group("rest", 3, RANK)
    step(rest)
    if RANK == {stuck}: stuck()
    step(rest)
"""


@pytest.mark.parametrize(
    "leave", ["nccl.ncclCommAbort(w.comm)", "nccl.ncclCommRevoke(w.comm, 0), nccl.ncclCommDestroy(w.comm)"]
)
def test_a_death_that_the_job_got_over_is_a_note(host, leave):
    report = finished(host, 4, RECOVERY.format(leave=leave, stuck=None), LET_RANKS_GO_ON=1)
    report.assert_silent()
    assert [note["culprit_ranks"] for note in report.of_rule("dead-rank")] == [[3]]
    assert report["run"]["ending"] == "succeeded"


def test_a_hang_after_recovery_has_its_own_culprit(host):
    text = RECOVERY.format(leave="nccl.ncclCommAbort(w.comm)", stuck=1)
    finding = hanging(host, 4, text, LET_RANKS_GO_ON=1).first("missing-rank", culprits=[1], severity="warning")
    assert finding["victim_ranks"] == [0, 2]


def test_a_network_error_is_closed_by_a_new_communicator(host):
    text = """
        w = connected_world()
        w.all_reduce(), time.sleep(0.5), state_of(w), nccl.ncclCommAbort(w.comm)
        step(group("again", SIZE, RANK))
        stuck()
    """
    start(host, 2, text, machine="--nccl-error 1:system:2")
    host.report_when(lambda report: [one["collectives"] for one in report["processes"]][:2] == [3, 3])
    assert [event["result"] for event in host.events("--kind", "communicator-error")] == [2]
    host.report().assert_silent()


def test_a_killed_worker_among_engines_without_ranks(host):
    text = """
        check(cudart.cudaSetDevice(RANK))
        time.sleep(0.5 * (RANK // 2))
        engine = group(f"engine{RANK // 2}", 2, RANK % 2)
        step(engine)
        if RANK == 3: os.kill(os.getpid(), 9)
        if RANK == 2: step(engine)
        stuck()
    """
    report = hanging(host, 4, text, NO_RANK_VARIABLES=1, LET_RANKS_GO_ON=1)
    (culprit,) = report.first("dead-rank", "SIGKILL", culprits=[1])["culprits"]
    (process,) = [one for one in report["processes"] if one["id"] == culprit["process"]]
    assert (process["signal"], process["world"]) == (signal.SIGKILL, culprit["world"])
    assert sorted((one["world"], one["rank"]) for one in report["processes"][:4]) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_rank_that_ends_its_job_after_a_childs_death_is_not_the_dead_one(host):
    """As Lightning's first rank does, which has started the others."""
    text = """
        import subprocess, sys, threading
        if RANK == 0:
            child = subprocess.Popen([sys.executable, __file__], env=os.environ | {"TEST_RANK": "1"})
            threading.Thread(target=lambda: (child.wait(), os.kill(os.getpid(), 9))).start()
        w = connected_world()
        if RANK == 1: os.kill(os.getpid(), 9)
        step(w)
    """
    host.run(GPUTRACE, "run", PYTHON, host.script(PRELUDE + textwrap.dedent(text)), preload=None, TEST_SIZE=2)
    assert host.report().first("dead-rank", culprits=[1])["victim_ranks"] == [0]


def test_in_a_tie_the_rank_that_broke_its_pattern_is_accused(host):
    text = "w = world()\nfor i in range(6): w.all_reduce(11 if (RANK, i) == (0, 5) else 10), w.wait()"
    finding = finished(host, 2, text, machine="--mismatch finish").first("collective-mismatch", culprits=[0])
    assert finding["confidence"] == "probable"


def test_a_caught_error_outranks_the_vote(host):
    text = """
        w = connected_world()
        if RANK > 0: cudart.cudaMalloc(byref(c_void_p()), c_size_t(1 << 50)), cudart.cudaGetLastError()
        w.all_reduce(1 if RANK > 0 else 10), w.wait()
    """
    finished(host, 3, text, machine="--mismatch finish").first(
        "collective-mismatch", "ran out of memory", culprits=[1, 2]
    )


def test_ranks_that_wait_behind_a_mismatch_get_no_finding_of_their_own(host):
    text = """
        w = connected_world()
        three = w.split(0 if RANK < 3 else -1)
        if three: step(three), three.all_reduce(10 + (RANK == 1)), three.wait()
        step(w), stuck()
    """
    start(host, 4, text)
    report = host.report_when(lambda report: report["run"]["ending"] == "hung")
    assert [one["rule"] for one in report.problems] == ["collective-mismatch"]
    assert report.first("collective-mismatch", culprits=[1])["victim_ranks"] == [0, 2, 3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_job_that_is_stopped_from_outside_has_not_failed(host, number):
    job = host.script(PRELUDE + "w = connected_world()\nwhile True: step(w), time.sleep(0.001)")
    process = host.start(GPUTRACE, "run", PYTHON, LAUNCH, 3, PYTHON, job, preload=None)
    host.report_when(lambda report: sum(one["collectives"] > 20 for one in report["processes"]) == 3)
    os.killpg(process.pid, number)
    host.finish(process)
    host.kill_all()
    report = host.report()
    assert (report.problems, report["run"]["ending"]) == ([], "interrupted")


@pytest.mark.parametrize("ending", ["raise SignalException", "raise KeyboardInterrupt", "sys.exit(1)"])
def test_a_launcher_that_finds_one_rank_dead_of_sigterm_may_have_been_told_to_stop_too(host, ending):
    job = host.script(PRELUDE + "w = connected_world()\nwhile True: step(w), time.sleep(0.001)")
    launcher = f"""
        import os, subprocess, sys
        class SignalException(Exception): pass
        ranks = [
            subprocess.Popen(sys.argv[1:], env=os.environ | dict(RANK=n, TEST_RANK=n, WORLD_SIZE="2", TEST_SIZE="2"))
            for n in "01"
        ]
        ranks[1].wait(), ranks[0].terminate(), ranks[0].wait()
        {ending}
    """
    process = host.start(PYTHON, host.script(launcher, "launcher.py"), PYTHON, job)
    report = host.report_when(lambda report: sum(one["collectives"] > 20 for one in report["processes"]) == 2)
    os.kill(next(one["pid"] for one in report["processes"] if one["rank"] == 1), signal.SIGTERM)
    host.finish(process)
    report = host.report()
    if ending.startswith("raise"):
        assert (report.problems, report["run"]["ending"]) == ([], "interrupted")
    else:
        assert report.first("dead-rank", "killed by SIGTERM", culprits=[1])["confidence"] == "probable"


def test_a_long_wait_that_is_cut_off_from_outside_is_only_a_warning(host):
    job = host.script(
        PRELUDE + "w = connected_world()\nif RANK == 0: stuck()\nw.broadcast(), watch(w.stream), w.wait()"
    )
    process = host.start(GPUTRACE, "run", PYTHON, LAUNCH, 2, PYTHON, job, preload=None)
    host.report_of_hang()
    # Only polls date this death, and the last recorded one may be a second old.
    time.sleep(2)
    os.killpg(process.pid, signal.SIGTERM)
    host.finish(process)
    report = host.report()
    finding = report.first("missing-rank", "stopped", culprits=[0], severity="warning")
    assert outcome(report, finding) == ("probable", [1], "interrupted")


def test_a_rank_that_is_stopped_inside_a_collective_is_the_culprit(host):
    text = """
        import signal, threading
        w = connected_world()
        if RANK == 0: time.sleep(1.5)
        if RANK == 2: threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        step(w), step(w)
    """
    finding = hanging(host, 3, text).first("missing-rank", "rank 2 is stopped", culprits=[2], severity="warning")
    assert finding["victim_ranks"] == [0, 1]


def test_ctrl_c_that_only_one_rank_is_free_to_act_on_is_no_failure(host):
    text = """
        w = connected_world()
        if RANK == 0: time.sleep(0.5), os._exit(130)
        step(w)
    """
    report = finished(host, 3, text)
    assert (report.problems, report["run"]["ending"]) == ([], "interrupted")


def test_a_loop_that_stops_is_a_note_and_an_idle_server_is_nothing(host):
    loop = "w = connected_world()\nfor _ in range(5): launch('gemm', w.stream), step(w)\n"
    start(host, 1, loop + "os.read(os.pipe()[0], 1)  # fault")
    report = host.report_when(lambda report: report.of_rule("stalled-job"))
    report.assert_silent()
    assert report.of_rule("stalled-job")[0]["location"]["line"] == fault_line(host)
    host.kill_all()

    start(host, 1, loop + "import asyncio\nopen('idle', 'w').close()\nasyncio.new_event_loop().run_forever()")
    host.wait_until((host.folder / "idle").exists)
    host.run("sleep", 7, machine=None, preload=None)
    assert host.report().of_rule("stalled-job") == []


def test_a_restarted_job_says_why(host):
    job = host.script(PRELUDE + "w = connected_world()\nif RANK == 1 and os.environ['FAILS']: 1 / 0\nstep(w)")
    for fails in ("yes", ""):
        (host.folder / "world.group").unlink(missing_ok=True)
        host.run(PYTHON, LAUNCH, 2, PYTHON, job, FAILS=fails, GPUTRACE_RUN_ID="job")
    report = host.report()
    report.assert_silent()
    before = report["run"]["previous_attempt"]
    assert (before["attempt"], before["ending"], before["rule"], before["culprit_ranks"]) == (
        0,
        "failed",
        "dead-rank",
        [1],
    )
    assert "ZeroDivisionError" in host.tool("report").stdout


def test_a_run_that_the_report_leaves_out_is_named(host):
    for run in ("first", "second"):
        (host.folder / run).mkdir()
        host.run(PYTHON, "-c", "from gpu import *; allocate()", GPUTRACE_RUN_ID=run, GPUTRACE_OUTPUT=f"{run}/")
    report = host.report("first/trace.bin", "second/trace.bin")
    assert [gap["message"].split()[5] for gap in report["gaps"] if gap["kind"] == "other-runs"] == ["first,"]
