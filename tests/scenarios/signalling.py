"""Starts a job with or without `gputrace run`, and signals it in the ways that shells, launchers and schedulers do."""

import contextlib
import ctypes
import fcntl
import os
import signal
import struct
import termios
from pathlib import Path

from harness import GPUTRACE, PROGRAMS, PYTHON, descendants
from process_tree import require_ours, status_fields

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
KEYS = {signal.SIGINT: b"\x03", signal.SIGQUIT: b"\x1c", signal.SIGTSTP: b"\x1a"}
libc = ctypes.CDLL(None, use_errno=True)

# Starts a command as a shell with job control does, and prints what such a shell learns of it.
PARENT = """
    import os, resource, signal, sys
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        for number in signal.SIGPIPE, signal.SIGXFSZ:
            signal.signal(number, signal.SIG_DFL)
        os.execvp(sys.argv[1], sys.argv[1:])
    while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
        print("stopped", os.WSTOPSIG(status), flush=True)
    print("ended", os.waitstatus_to_exitcode(status))
"""


def state(pid):
    return "".join(status_fields(pid)[:1])


def lines_of(process):
    return Path(f"{process.log}.out").read_text().split("\n")[:-1]


def send(pid, number, value=0):
    if not value:
        return os.kill(pid, number)
    require_ours(pid)
    assert libc.sigqueue(pid, number, ctypes.c_void_p(value)) == 0


class Terminal:
    def __init__(self):
        self.keyboard, self.device = os.openpty()
        os.set_blocking(self.keyboard, False)
        # A session's leader gets the first terminal that it opens.
        self.launcher = ["sh", "-c", f'exec "$@" <>{os.ttyname(self.device)}', "sh"]
        self.columns = 80
        self.shown = b""

    def type(self, keys):
        os.write(self.keyboard, keys)

    def cause(self, number):
        if number != signal.SIGWINCH:
            return self.type(KEYS[number])
        self.columns += 1
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("4H", 24, self.columns, 0, 0))

    def screen(self):
        with contextlib.suppress(BlockingIOError):
            self.shown += os.read(self.keyboard, 65536)
        return self.shown.decode(errors="replace")

    def hang_up(self):
        for descriptor in self.keyboard, self.device:
            os.close(descriptor)


class Job:
    """A command whose first line is "pid N". `top` is the process that its launcher knows, and `pid` its own."""

    def __init__(self, host, command, wrapper, launcher=(), terminal=None, has_parent=False, machine=None):
        self.host, self.terminal = host, terminal
        words = [*(terminal.launcher if terminal else []), *launcher, *wrapper, *command]
        self.process = host.start(*words, machine=machine, preload=None)
        self.pid = int(host.wait_until(lambda: lines_of(self.process), pause=0.002)[0].split()[1])
        self.top = descendants(self.process.pid)[0] if has_parent else self.process.pid

    def lines(self):
        return lines_of(self.process)[1:]

    def await_line(self, line):
        self.host.wait_until(lambda: line in self.lines() or self.process.poll() is not None, pause=0.005)
        assert line in self.lines()

    def await_state(self, pid, states):
        self.host.wait_until(lambda: state(pid) in list(states), pause=0.005)

    def deliver(self, way, number, value=0):
        if way == "top":
            send(self.top, number, value)
        elif way == "main thread":
            require_ours(self.top)
            assert libc.tgkill(self.top, self.top, number) == 0
        elif way == "job":
            send(self.pid, number, value)
        elif way == "group":
            os.killpg(os.getpgid(self.top), number)
        elif way == "terminal":
            self.terminal.cause(number)
        else:
            tree = [self.top, *descendants(self.top)]
            for pid in {"parents first": tree, "children first": tree[::-1]}[way]:
                with contextlib.suppress(ProcessLookupError):
                    send(pid, number, value)


class SignalLog(Job):
    """A job that handles every signal."""

    def __init__(self, host, wrapper, *arguments, **options):
        super().__init__(host, [PROGRAMS / "signal_log", *arguments], wrapper, **options)
        self.marks = self.taken = 0

    def received(self):
        """The (signal, value) pairs since the last call. The wrapper keeps the order, so none comes after the mark."""
        self.marks += 1
        mark = f"{signal.SIGRTMAX} {-self.marks}"
        send(self.top, signal.SIGRTMAX, -self.marks)
        self.await_line(mark)
        lines = self.lines()
        new, self.taken = lines[self.taken :], len(lines)
        return [tuple(map(int, line.split())) for line in new if line != mark]


class Sleeper(Job):
    """A job that handles no signal, under a parent that prints each stop and the end."""

    def __init__(self, host, wrapper):
        parent = [PYTHON, "-S", host.script(PARENT, "parent.py")]
        super().__init__(host, ["sh", "-c", "echo pid $$; exec sleep 1000"], wrapper, parent, has_parent=True)
        # The shell has handlers of its own.
        host.wait_until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n", pause=0.002)

    def history(self):
        self.host.finish(self.process)
        return self.lines()


BARE, WRAPPED = [], [GPUTRACE, "run"]
