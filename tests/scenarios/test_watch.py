"""gputrace watch, and the watching that gputrace run does."""

import fcntl
import os
import pty
import re
import struct
import termios
from pathlib import Path

import pytest
from harness import GPUTRACE, PYTHON, SOURCES, descendants, is_gone, marked_line
from test_attach import STUCK

MISMATCH = """
    w = world()
    w.all_reduce(), w.wait()
    w.all_reduce(11 if RANK == 1 else 10), w.wait()  # at: fault
"""
LATE = """
    w = world()
    w.all_reduce(), w.wait()
    while RANK == 1 and not os.path.exists("go"): time.sleep(0.05)  # at: late
    w.all_reduce(), w.wait()
    while not os.path.exists("stop"): time.sleep(0.05)
"""


def watch(host, size, **options):
    host.wait_until(lambda: len(host.traces()) == size)
    return host.start(GPUTRACE, "watch", "--interval", 0.2, machine=None, preload=None, **options)


def run(host, size, text, *options):
    script = host.script("if True:\n    from gpu import *" + text)
    return host.start(
        GPUTRACE, "run", *options, PYTHON, SOURCES / "python/launch.py", size, PYTHON, script, preload=None
    )


def await_output(host, process, stream, pattern):
    return host.wait_until(lambda: re.search(pattern, Path(f"{process.log}.{stream}").read_text())).string


def test_watch_shows_rows_and_names_the_culprit_once(host):
    host.ranks(3, MISMATCH)
    watcher = watch(host, 3)
    line = marked_line(host.folder / "job.py", "at: fault")
    await_output(host, watcher, "out", rf"error\[collective-mismatch\]: rank 1 .*job.py:{line}")
    row = rf"\n1 +cuda:1 +0 +2: all_reduce\(sum\) of 11 x float32 +job.py:{line} +waiting"
    text = await_output(host, watcher, "out", f"(?s)({row}.*){{3}}")
    assert text.count("error[collective-mismatch]: rank 1 ") == 1
    assert "\033" not in text


def test_watch_shows_a_wait_that_ends_as_a_wait(host):
    host.ranks(2, LATE)
    watcher = watch(host, 2)
    await_output(host, watcher, "out", r"waiting\[missing-rank\]: rank 1 ")
    (host.folder / "go").touch()
    await_output(host, watcher, "out", "the wait has ended")
    (host.folder / "stop").touch()
    result = host.finish(watcher)
    assert result.returncode == 0
    assert "error[" not in result.stdout
    assert "no problems found" in result.stdout


def test_watch_shows_where_a_quiet_rank_is_now(host):
    host.ranks(2, STUCK)
    watcher = watch(host, 2)
    waits, sleeps = (marked_line(host.folder / "job.py", mark) for mark in ("at: wait", "at: stuck"))
    await_output(host, watcher, "out", rf"\n0 .*job.py:{waits} +waiting.*\n1 .*job.py:{sleeps} +no call")


def test_watch_redraws_a_terminal(host):
    host.ranks(2, LATE)
    reader, terminal = pty.openpty()
    watch(host, 2, output=terminal)
    os.close(terminal)
    seen = b""
    while seen.count(b"\033[H\033[Jrank") < 2:
        seen += os.read(reader, 4096)
    os.close(reader)
    assert b"last collective" in seen


@pytest.mark.parametrize("columns", [80, 50])
def test_watch_fits_the_terminal(host, columns):
    host.ranks(2, LATE, CUDA_VISIBLE_DEVICES="3,2")
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    watch(host, 2, output=terminal)
    os.close(terminal)
    seen = b""
    while not (screen := re.search(rb"(?s)gputrace: waiting[^\n]*\n(.*?)\033", seen)):
        seen += os.read(reader, 4096)
    os.close(reader)
    rows = screen[1].decode().splitlines()
    assert (len(rows), max(map(len, rows))) == (3, columns)
    assert f":{marked_line(host.folder / 'job.py', '# at: late')} " in rows[2]


def test_a_wait_that_comes_again_is_news_only_if_it_lasts_much_longer(host):
    checkpoints = """
    w = world()
    for step in range(3):
        w.all_reduce(), w.wait()
        while RANK == 0 and not os.path.exists(f"go{step}"): time.sleep(0.05)
    """
    host.ranks(2, checkpoints)
    watcher = watch(host, 2)
    first = await_output(host, watcher, "out", r"waiting\[missing-rank\]")
    assert "may only be busy" in first and "stuck" not in first
    (host.folder / "go0").touch()
    await_output(host, watcher, "out", "the wait has ended")
    text = await_output(host, watcher, "out", r"(?s)the wait has ended.*waiting\[missing-rank\]")
    ended, _, again = text.partition("the wait has ended")
    waited = [list(map(float, re.findall(r"waiting ([\d.]+) s", part))) for part in (ended, again.split("waiting[")[0])]
    assert max(waited[1]) >= 2 * max(waited[0]) - 2


def test_watch_without_a_trace(host):
    result = host.tool("watch")
    assert result.returncode == 2
    assert "gputrace attach" in result.stderr


def test_run_announces_a_hang_and_leaves_the_job_alone(host):
    process = run(host, 3, MISMATCH)
    await_output(host, process, "err", r"gputrace: error\[collective-mismatch\]: rank 1 ")
    assert process.poll() is None
    assert len(descendants(process.pid)) == 7  # The launcher, its ranks, two witnesses and the listener for Xids.


def test_run_ends_a_hung_job_after_reporting(host):
    process = run(host, 2, LATE, "--hang-timeout", 6, "--")
    host.wait_until(lambda: len(host.traces()) >= 2)
    job = descendants(process.pid)
    result = host.finish(process)
    assert result.returncode == 124
    assert re.search(r"(?s)error\[missing-rank\]: rank 1 .*ending the job", result.stderr)
    cause, place = result.stderr.splitlines()[-2:]
    assert cause.startswith("gputrace: hung[missing-rank]: rank 1 ")
    assert place == f"gputrace: rank 1 was then at job.py:{marked_line(host.folder / 'job.py', '# at: late')}"
    host.wait_until(lambda: all(map(is_gone, job)))


def test_run_does_not_end_a_job_that_is_slow_or_idle(host):
    slow = """
    w = world()
    for _ in range(3): time.sleep(0.5 * RANK), w.all_reduce(), w.wait()
    time.sleep(7)
    """
    result = host.finish(run(host, 2, slow, "--hang-timeout=1"))
    assert (result.returncode, result.stderr) == (0, "")


def test_run_refuses_a_bad_timeout(host):
    assert host.tool("run", "--hang-timeout", "soon", "true").returncode == 2
    assert "give a command" in host.tool("run", "--hang-timeout", "5").stderr
