"""The suite leaves no process behind and signals no stranger. Most tests here watch a small suite of their own."""

import os
import signal
import subprocess
import textwrap

import pytest
from containment import machine_allows_pid_namespace
from harness import PYTHON, ROOT
from process_tree import descendants, is_gone

PREAMBLE = """
import os, signal, subprocess, time
from pathlib import Path
import pytest
from process_tree import NotOurProcess, is_gone

def leave_orphan():
    '''Like a worker of torchrun, it has a session of its own. Its parent has gone when this returns.'''
    subprocess.run("setsid sleep 1000 >/dev/null 2>&1 & echo $! >orphan.new; mv orphan.new orphan", shell=True)
    return orphan()

def orphan():
    return int(Path("orphan").read_text())
"""


def start_suite(host, text, *options, namespace=0):
    suite = host.script(PREAMBLE + textwrap.dedent(text), name="test_inner.py")
    command = [PYTHON, "-m", "pytest", "-c", ROOT / "tests/pytest.ini", "--confcutdir", host.folder, *options, suite]
    return host.start(*command, machine=None, preload=None, TMPDIR=host.folder, TEST_PID_NAMESPACE=namespace)


def run_suite(host, text, *options, **settings):
    return host.finish(start_suite(host, text, *options, **settings)).stdout


def test_each_job_has_its_own_session(host):
    for job in (host.start("sleep", 1000, machine=None, preload=None), subprocess.Popen(["sleep", "1000"])):
        assert os.getsid(job.pid) == job.pid


def test_kill_all_reaches_a_worker_whose_launcher_has_gone(host):
    launcher = host.run("sh", "-c", "setsid sleep 1000 & echo $!", machine=None, preload=None, status=0)
    worker = int(launcher.stdout)
    assert not is_gone(worker)
    host.kill_all()
    assert not os.path.exists(f"/proc/{worker}")


def test_what_a_test_leaves_is_gone_before_the_next_but_a_shared_server_stays(host):
    suite = """
        @pytest.fixture(scope="module")
        def server():
            return subprocess.Popen(["sleep", "1000"])

        def test_first(server):
            assert not is_gone(leave_orphan())

        def test_second(server):
            assert is_gone(orphan()) and server.poll() is None
    """
    assert "2 passed" in run_suite(host, suite)
    assert descendants(os.getpid()) == []


def test_a_job_that_never_ends_fails_its_test_and_is_ended(host, request):
    suite = """
        def test_hangs():
            leave_orphan()
            subprocess.run(["sleep", "1000"])
    """
    output = run_suite(host, suite, "--timeout", 3)
    assert "Timeout" in output and "1 failed" in output
    assert descendants(os.getpid()) == []
    assert float(request.config.getini("timeout")) > 0


def test_a_process_that_the_test_did_not_start_is_not_signalled(host):
    bystander = host.start("sleep", 1000, machine=None, preload=None)
    suite = f"""
        @pytest.mark.parametrize("send", ["kill", "killpg"])
        def test_refused(send):
            with pytest.raises(NotOurProcess):
                getattr(os, send)({bystander.pid}, signal.SIGKILL)

        @pytest.mark.parametrize("send", ["kill", "killpg"])
        def test_allowed(send):
            job = subprocess.Popen(["sleep", "1000"])
            getattr(os, send)(job.pid, signal.SIGTERM)
            assert job.wait() == -signal.SIGTERM
    """
    assert "4 passed" in run_suite(host, suite)
    assert bystander.poll() is None


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("namespace", [0, 1])
def test_a_run_that_is_ended_takes_its_jobs_along(host, namespace, workers):
    """Only a namespace can clean up after SIGKILL."""
    run = start_suite(host, "def test_waits(): leave_orphan(), time.sleep(1000)", "-n", workers, namespace=namespace)
    host.wait_until((host.folder / "orphan").exists)
    run.send_signal(signal.SIGKILL if namespace and machine_allows_pid_namespace() else signal.SIGTERM)
    host.finish(run)
    host.wait_until(lambda: all(map(is_gone, descendants(os.getpid()))))


def test_the_run_has_its_own_pid_namespace_where_the_machine_allows(host):
    suite = "def test_fails(): os.symlink(os.readlink('/proc/self/ns/pid'), 'namespace'), 1 / 0"
    assert host.finish(start_suite(host, suite, namespace=1)).returncode == 1
    is_apart = os.readlink(host.folder / "namespace") != os.readlink("/proc/self/ns/pid")
    assert is_apart == machine_allows_pid_namespace()


@pytest.mark.parametrize(
    ("tier", "outcome"), [("quick", "1 passed, 2 de"), ("main", "2 passed, 1 de"), ("all", "3 pa")]
)
def test_tiers_deselect(host, tier, outcome):
    suite = """
        @pytest.mark.parametrize("marker", [None, *(pytest.param(m, marks=m) for m in MARKERS)])
        def test_each(marker): pass
    """.replace("MARKERS", "(pytest.mark.large, pytest.mark.matrix)")
    assert outcome in run_suite(host, suite, "--tier", tier)
