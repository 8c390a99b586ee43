"""A job under `gputrace run` gets the signals that it would get without, and ends and stops in the same way."""

import contextlib
import os
import random
import re
import signal
import time
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGRTMIN, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGWINCH

import pytest
from harness import GPUTRACE, PROGRAMS, PYTHON, descendants, is_gone
from signalling import BARE, CATCHABLE, KEYS, WRAPPED, Job, SignalLog, Sleeper, Terminal, state

DELIVERIES = int(os.environ.get("TEST_SIGNAL_DELIVERIES", "120"))
SEED = int(os.environ.get("TEST_SIGNAL_SEED", "1"))
WAYS = ["top", "group", "parents first", "children first"]
SUSPENDING = [SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, SIGSTOP]
HARMLESS = [signal.SIGCHLD, SIGCONT, signal.SIGURG, SIGWINCH]
FAULTS = PROGRAMS / "faults_shared"


def random_deliveries(generator, count, has_terminal):
    number = None
    for _ in range(count):
        way = generator.choice([*WAYS, "job", *["terminal"] * has_terminal])
        choices = [*KEYS, SIGWINCH] if way == "terminal" else CATCHABLE
        # Two of one kind in quick succession may merge, as docs/limits.md says.
        number = generator.choice([other for other in choices if other != number])
        has_value = way not in ("group", "terminal") and generator.random() < 0.5
        yield way, number, generator.randrange(1, 2**31) if has_value else 0


@pytest.mark.timeout(600 + DELIVERIES)
@pytest.mark.parametrize("has_terminal", [False, True])
def test_random_deliveries_arrive_as_they_do_without_the_wrapper(host, has_terminal):
    jobs = [SignalLog(host, wrapper, terminal=Terminal() if has_terminal else None) for wrapper in (BARE, WRAPPED)]
    differences = []
    for way, number, value in random_deliveries(random.Random(2 * SEED + has_terminal), DELIVERIES // 2, has_terminal):
        for job in jobs:
            before = len(job.lines())
            job.deliver(way, number, value)
            # The terminal acts on a key in its own time.
            host.wait_until(lambda job=job, way=way, before=before: way != "terminal" or len(job.lines()) > before)
        bare, wrapped = (job.received() for job in jobs)
        assert bare == [(number, value)]
        if wrapped != bare:
            differences.append((way, number, value, wrapped))
    assert differences == []


def test_every_signal_that_is_sent_to_the_wrapper_is_passed_on(host):
    # With no GPU the Xid listener ends at once, and the SIGCHLD for that could merge with the one sent here.
    job = SignalLog(host, WRAPPED, launcher=["env", "GPUTRACE_NVML=0"])
    # These cancel each other while they are pending.
    numbers = [number for number in CATCHABLE if number != SIGCONT]
    for batch in numbers, [SIGCONT]:
        for number in batch:
            job.deliver("top", number, number)
        assert sorted(job.received()) == [(number, number) for number in batch]


def test_real_time_signals_are_counted_and_keep_their_order(host):
    job = SignalLog(host, WRAPPED)
    for value in range(1, 201):
        job.deliver("top", SIGRTMIN, value)
        job.deliver("top", SIGRTMIN)
        job.deliver("group", SIGRTMIN)
    assert [value for _, value in job.received() if value] == list(range(1, 201))
    assert job.lines().count(f"{SIGRTMIN} 0") == 400


def test_a_signal_that_could_be_a_crash_is_not_overtaken_by_later_ones(host):
    job = SignalLog(host, WRAPPED)
    # The wrapper then finds them all at once, as it does on a busy machine.
    job.deliver("top", SIGSTOP)
    job.await_state(job.top, "T")
    job.deliver("main thread", signal.SIGABRT)
    for _ in range(500):
        job.deliver("top", SIGRTMIN)
    job.deliver("top", SIGCONT)
    assert [number for number, _ in job.received() if number != SIGCONT] == [signal.SIGABRT] + [SIGRTMIN] * 500


@pytest.mark.parametrize("number", [number for number in [*CATCHABLE, SIGKILL] if number <= SIGRTMIN + 1])
def test_a_job_without_handlers_ends_in_the_same_way(host, number):
    histories = []
    for wrapper in BARE, WRAPPED:
        job = Sleeper(host, wrapper)
        job.deliver(WAYS[number % len(WAYS)], number)
        if number in SUSPENDING:
            job.await_line(f"stopped {number}")
            job.deliver("group", SIGCONT)
        if number in SUSPENDING + HARMLESS:
            job.deliver("top", SIGTERM)
        histories.append(job.history())
    assert histories[0] == histories[1]
    assert histories[0][-1] == f"ended {-(SIGTERM if number in SUSPENDING + HARMLESS else number)}"


@pytest.mark.parametrize("number", [SIGTSTP, SIGSTOP])
def test_job_and_wrapper_stop_and_continue_together(host, number):
    job = Sleeper(host, WRAPPED)
    pairs = [(stop, resume) for stop in ("top", "group", "job") for resume in ("top", "group", "job")]
    pairs += [("parents first", "children first"), ("children first", "parents first")]
    for count, (stop, resume) in enumerate(pairs, 1):
        job.deliver(stop, number)
        job.await_state(job.pid, "T")
        host.wait_until(lambda count=count: len(job.lines()) == count)
        # A witness may not have seen so short a stop.
        time.sleep(0.3)
        job.deliver(resume, SIGCONT)
        job.await_state(job.pid, "S")
        job.await_state(job.top, "S")
        time.sleep(0.3)
    job.deliver("top", SIGTERM)
    assert job.history() == [f"stopped {number}"] * len(pairs) + [f"ended {-SIGTERM}"]


def test_a_wrapper_that_is_stopped_just_before_it_looks_at_the_job_still_passes_on_sigcont(host):
    source = """
        #define _GNU_SOURCE
        #include <errno.h>
        #include <signal.h>
        #include <string.h>
        #include <sys/wait.h>
        pid_t waitpid(pid_t pid, int* status, int options) {
          static int looks;
          if (pid == -1 && strcmp(program_invocation_short_name, "gputrace") == 0 && looks++ == 0) raise(SIGSTOP);
          return wait4(pid, status, options, 0);
        }
    """
    host.run("cc", "-shared", "-fPIC", host.script(source, "stop.c"), "-o", "stop.so", preload=None, status=0)
    top = host.start("env", "LD_PRELOAD=./stop.so", *WRAPPED, "sleep", "1000", machine=None, preload=None).pid
    host.wait_until(lambda: state(top) == "T")
    (job,) = host.wait_until(lambda: [pid for pid in descendants(top) if state(pid) == "T"])
    os.kill(top, SIGCONT)
    host.wait_until(lambda: state(job) == "S")


def test_a_stop_that_is_taken_back_at_once_leaves_the_job_running(host):
    job = Sleeper(host, WRAPPED)
    job.deliver("top", SIGTSTP)
    time.sleep(0.03)
    job.deliver("group", SIGCONT)
    job.deliver("top", SIGTERM)
    assert job.history()[-1] == f"ended {-SIGTERM}"


def test_the_wrapper_ends_when_its_stopped_job_is_killed(host):
    job = Sleeper(host, WRAPPED)
    job.deliver("job", SIGSTOP)
    job.await_line(f"stopped {SIGSTOP}")
    job.deliver("job", SIGKILL)
    assert job.history()[-1] == f"ended {-SIGKILL}"


def test_a_timeout_still_ends_a_job_that_was_frozen_by_itself(host):
    script = host.script("""
        import signal
        from gpu import *
        from habits import *
        launch("gemm", world().stream)
        os.kill(os.getpid(), signal.SIGSTOP)
    """)
    host.run(*WRAPPED, "--stall-timeout=1", PYTHON, script, preload=None, status=124)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_killing_the_wrapper_leaves_no_process(host, is_stopped):
    job = SignalLog(host, WRAPPED)
    family = descendants(job.top)
    if is_stopped:
        job.deliver("parents first", SIGSTOP)
    job.deliver("top", SIGKILL)
    host.wait_until(lambda: all(map(is_gone, family)))


def test_the_job_outlives_a_crash_of_the_wrapper(host):
    source = """
        #define _GNU_SOURCE
        #include <errno.h>
        #include <pthread.h>
        #include <signal.h>
        #include <string.h>
        #include <unistd.h>
        static void* crash(void* nowhere) {
          sigset_t others;
          sigfillset(&others), sigdelset(&others, SIGSEGV), pthread_sigmask(SIG_BLOCK, &others, 0);
          while (access("crash", F_OK) != 0) usleep(10000);
          return *(void* volatile*)nowhere;
        }
        __attribute__((constructor)) static void start(void) {
          pthread_t thread;
          if (strcmp(program_invocation_short_name, "gputrace") == 0) pthread_create(&thread, 0, crash, 0);
        }
    """
    host.run("cc", "-shared", "-fPIC", host.script(source, "crash.c"), "-o", "crash.so", preload=None, status=0)
    job = SignalLog(host, WRAPPED, launcher=["prlimit", "--core=0", "env", "LD_PRELOAD=./crash.so"])
    witnesses = set(descendants(job.top)) - {job.pid}
    (host.folder / "crash").touch()
    assert host.finish(job.process).returncode == -signal.SIGSEGV
    host.wait_until(lambda: all(map(is_gone, witnesses)))
    job.deliver("job", SIGUSR1)
    host.wait_until(lambda: job.lines() or is_gone(job.pid))
    assert job.lines() == [f"{SIGUSR1} 0"]


def test_signals_still_pass_once_the_witnesses_are_killed(host):
    # Without NVML, the Xid listener would end while the processes are looked through.
    job = SignalLog(host, ["env", "GPUTRACE_NVML=0", *WRAPPED], terminal=Terminal())
    witnesses = [pid for pid in descendants(job.top) if Path(f"/proc/{pid}/comm").read_text() == "sig-witness\n"]
    assert len(witnesses) == 2
    for witness in witnesses:
        os.kill(witness, SIGKILL)
        host.wait_until(lambda witness=witness: is_gone(witness))
    job.deliver("terminal", SIGINT)
    job.await_line(f"{SIGINT} 0")
    job.deliver("top", SIGTERM)
    assert job.received() == [(SIGINT, 0), (SIGTERM, 0)]


@pytest.mark.parametrize("leads_group", [True, False])
def test_a_job_that_moves_to_a_group_of_its_own(host, leads_group):
    launcher = [] if leads_group else ["bash", "-c", 'trap : USR1 USR2 HUP TERM; "$@" & while :; do wait; done', "bash"]
    results = []
    for wrapper in BARE, WRAPPED:
        job = SignalLog(host, wrapper, "leave", launcher=launcher, has_parent=not leads_group)
        for way, number in zip(WAYS, [SIGUSR1, signal.SIGUSR2, SIGHUP, SIGTERM], strict=True):
            if way == "group":
                os.killpg(job.process.pid, number)
            else:
                job.deliver(way, number)
        results.append(sorted(job.received()))
    assert results[0] == results[1]
    assert len(results[0]) == (4 if leads_group else 3)


@pytest.mark.parametrize(
    ("entry", "pattern"), [("comm", "gputrace"), ("cmdline", "gputrace\0run"), ("cmdline", "signal_log")]
)
def test_a_signal_to_the_processes_that_match_a_name_arrives_once(host, entry, pattern):
    job = SignalLog(host, WRAPPED)
    for pid in [job.top, *descendants(job.top)]:
        # The Xid listener ends by itself on a machine without NVML.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if pattern in Path(f"/proc/{pid}/{entry}").read_text():
                os.kill(pid, SIGTERM)
    assert job.received() == [(SIGTERM, 0)]


def test_timeout_signals_its_child_and_then_the_group_and_the_job_gets_one(host):
    job = SignalLog(host, WRAPPED, launcher=["timeout", "1000"], has_parent=True)
    os.kill(job.process.pid, signal.SIGALRM)
    job.await_line(f"{SIGCONT} 0")
    received = job.received()
    assert sorted(received) == [(SIGTERM, 0), (SIGCONT, 0)]


def test_a_signal_for_the_jobs_parent_goes_there(host):
    script = 'trap "echo parent" USR1; "$@" sh -c \'kill -USR1 $PPID; sleep 0.5; echo job\'; echo $?'
    for wrapper in BARE, WRAPPED:
        assert host.run("sh", "-c", script, "sh", *wrapper, machine=None, preload=None).stdout == "job\nparent\n0\n"


def test_a_hangup_reaches_the_job_of_a_session_leader(host):
    for wrapper in BARE, WRAPPED:
        job = SignalLog(host, wrapper, terminal=Terminal())
        job.terminal.hang_up()
        job.await_line(f"{SIGCONT} 0")
        assert job.received() == [(SIGHUP, 0), (SIGCONT, 0)]


def test_the_job_inherits_mask_dispositions_timer_and_descriptors(host):
    launcher = """
        import os, signal, sys
        for number in signal.SIGCHLD, signal.SIGHUP, signal.SIGSEGV, signal.SIGRTMIN:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGBUS, signal.SIGRTMAX])
        signal.alarm(5000)
        os.close(0)
        os.execvp(sys.argv[1], sys.argv[1:])
    """
    job = """
        import os, signal
        print([line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn"))])
        print(signal.alarm(0) > 0, os.listdir("/proc/self/fd"))
        exit(7)
    """
    launch, script = host.script(launcher, "launch.py"), host.script(job)
    bare, wrapped = (
        host.run(PYTHON, launch, *wrapper, PYTHON, script, machine=None, preload=None, status=7).stdout
        for wrapper in (BARE, WRAPPED)
    )
    assert wrapped == bare
    assert "True" in bare


def test_job_control_in_an_interactive_shell(host):
    terminal = Terminal()
    shell = ["sh", "-c", "exec bash --norc --noprofile --noediting -i +o history -b >&0 2>&0"]
    host.start(*terminal.launcher, *shell, machine=None, preload=None)

    def answer(keys, pattern):
        start = len(terminal.screen())
        terminal.type(keys.encode())
        return host.wait_until(lambda: re.search(pattern, terminal.screen()[start:]))

    job = int(answer(f"{GPUTRACE} run sh -c 'echo pid $$; exec sed s/ping/pong/'\n", r"pid (\d+)\s")[1])
    answer("ping\n", "pong")
    answer("\x1a", "Stopped")
    assert state(job) == "T"
    answer("bg\n", "Stopped")
    answer("jobs -l\n", "tty input")
    answer("fg\n", "gputrace run")
    answer("ping\n", "pong")
    answer("\x03", r"[$#] $")
    answer("echo status $?\n", "status 130")


@pytest.mark.parametrize(
    ("way", "number"), [("children first", SIGTERM), ("top", signal.SIGUSR1), ("group", signal.SIGXCPU)]
)
def test_the_report_knows_which_signal_came_from_outside(host, way, number):
    script = host.script("import gpu, os, time\ngpu.allocate()\nprint('pid', os.getpid(), flush=True)\ntime.sleep(999)")
    job = Job(host, [PYTHON, script], WRAPPED, launcher=["prlimit", "--core=0"], machine="")
    job.deliver(way, number)
    assert host.finish(job.process).returncode == -number
    report = host.report()
    assert (report.problems, report["run"]["ending"]) == ([], "interrupted")
    assert [event["signal"] for event in host.events("--kind", "signal") if event["action"] == "died"] == [number]


def start_with_report_held_up(host, *launcher):
    """The job fails, and the wrapper's stderr is a full pipe."""
    os.mkfifo(host.folder / "errors")
    pipe = os.open(host.folder / "errors", os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, bytes(1 << 24))
    command = ["sh", "-c", 'exec "$@" 2>errors', "sh", *WRAPPED, "sh", "-c", f"exec {FAULTS} other-gpu 2>&1"]
    process = host.start(*launcher, *command, preload=None)
    host.wait_until(lambda: "pipe_write" in Path(f"/proc/{process.pid}/wchan").read_text())
    return process, pipe


def test_ctrl_c_ends_the_last_report_and_keeps_the_status(host):
    terminal = Terminal()
    process, _ = start_with_report_held_up(host, *terminal.launcher)
    terminal.cause(SIGINT)
    assert host.finish(process).returncode == 1


def test_a_launchers_signal_ends_a_last_report_that_is_stuck(host):
    process, _ = start_with_report_held_up(host)
    process.terminate()
    assert host.finish(process).returncode == 1


def test_a_launchers_signal_leaves_time_for_the_last_report(host):
    process, pipe = start_with_report_held_up(host)
    process.terminate()
    time.sleep(0.2)
    os.read(pipe, 1 << 24)
    assert host.finish(process).returncode == 1
    assert b"error[wrong-device-operand]" in os.read(pipe, 1 << 24)
