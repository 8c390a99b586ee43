"""A pytest plugin that keeps the tests' processes from outliving them, and their signals from reaching a stranger.

Pytest adopts the orphans of whatever it starts, so every process of a test stays its descendant, whichever session it
moves to. The plugin replaces parts of subprocess and os, so that this holds for tests that use no harness too.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest
from process_tree import children, end_descendants, is_gone, require_ours, send_signal, status_fields

CLONE_NEWNS, CLONE_NEWPID = 0x20000, 0x20000000
MS_REC, MS_PRIVATE = 0x4000, 0x40000
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# Unless it is 0, the run gets a PID namespace. It is 0 inside one, for xdist's workers and for runs within runs.
NAMESPACE_VARIABLE = "TEST_PID_NAMESPACE"

libc = ctypes.CDLL(None, use_errno=True)
started: list[subprocess.Popen[Any]] = []
# Children that belong to a fixture of several tests, such as the browser.
shared: set[int] = set()


def machine_allows_pid_namespace() -> bool:
    trial = ["unshare", "--pid", "--fork", "--mount-proc", "true"]
    return shutil.which("unshare") is not None and subprocess.run(trial, capture_output=True).returncode == 0


def check(result: int, action: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), f"cannot {action}")


def wait_for(child: int) -> int:
    """Returns the child's status as a shell would, and meanwhile reaps any orphans."""
    # The terminal sends Ctrl-C to pytest too, which then ends in good order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while (ended := os.wait())[0] != child:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def enter_pid_namespace() -> None:
    """Returns in a grandchild. The child is the namespace's init: when it ends, the kernel kills all that is left."""
    # The simulator deletes temporary folders whose pid it cannot see, which must not be those of another run.
    scratch = tempfile.mkdtemp(prefix="tests-")
    os.chmod(scratch, 0o1777)
    check(libc.unshare(CLONE_NEWPID | CLONE_NEWNS), "make a PID namespace")
    if init := os.fork():
        leave_after(init, scratch)
    check(libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0), "tie the namespace to its parent")
    check(libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None), "make the mounts private")
    check(libc.mount(b"proc", b"/proc", b"proc", 0, None), "mount /proc")
    if tests := os.fork():
        os._exit(wait_for(tests))
    os.environ.update({NAMESPACE_VARIABLE: "0", "TMPDIR": scratch})


def leave_after(init: int, scratch: str) -> NoReturn:
    status = wait_for(init)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(status)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main() -> None:
    if os.environ.get(NAMESPACE_VARIABLE) != "0" and machine_allows_pid_namespace():
        sys.stdout.flush()
        enter_pid_namespace()


def pytest_configure(config: pytest.Config) -> None:
    check(libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "adopt orphans")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    config.add_cleanup(end_descendants)


@pytest.fixture(scope="session", autouse=True)
def own_sessions_and_checked_signals() -> Iterator[None]:
    plain_start, plain_killpg = subprocess.Popen.__init__, os.killpg

    def start(process: subprocess.Popen[Any], *arguments: Any, **options: Any) -> None:
        options.setdefault("start_new_session", options.get("process_group") is None)
        plain_start(process, *arguments, **options)
        started.append(process)

    def killpg(group: int, number: int) -> None:
        for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
            if status_fields(pid)[2:3] == [str(group or os.getpgrp())]:
                with contextlib.suppress(ProcessLookupError):
                    require_ours(pid)
        plain_killpg(group, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start)
        patch.setattr(os, "kill", send_signal)
        patch.setattr(os, "killpg", killpg)
        yield


def reap_orphans() -> None:
    """Does what init would do. A child that a test started itself is left for the test to wait for."""
    awaited = {process.pid for process in started if process.returncode is None}
    for pid in set(children(os.getpid())) - awaited - shared:
        if is_gone(pid):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
    if fixturedef.scope == "function":
        return (yield)
    before = set(children(os.getpid()))
    try:
        return (yield)
    finally:
        own = set(children(os.getpid())) - before
        shared.update(own)
        fixturedef.addfinalizer(lambda: shared.difference_update(own))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        end_descendants(spared=shared)
        started[:] = [process for process in started if process.poll() is None]
        reap_orphans()
