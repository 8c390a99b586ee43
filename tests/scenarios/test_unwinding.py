"""The native stacks that gputrace attach reads, where unwinding is hard."""

import subprocess

import pytest
from harness import marked_line
from test_attach import attach, await_ready

PROGRAM = """
    #include <fcntl.h>
    #include <signal.h>
    #include <sys/epoll.h>
    #include <time.h>
    #include <unistd.h>

    void inner(int signal) {
      creat("ready", 0600);
      for (;;) { WAIT; }
    }
    void middle(void) {
      ENTER;  // at: middle
    }
    int main(void) {
      signal(SIGILL, inner);
      middle();  // at: main
    }
"""


@pytest.mark.parametrize(
    ("wait", "enter", "flag"),
    [
        ("pause()", "inner(0)", "-fomit-frame-pointer"),
        ("pause()", "inner(0)", "-no-pie"),
        ("pause()", "inner(0)", "-fno-asynchronous-unwind-tables"),
        ("pause()", "__builtin_trap()", "-fomit-frame-pointer"),
        ("clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0})", "inner(0)", "-fomit-frame-pointer"),
        ("epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1)", "inner(0)", "-fomit-frame-pointer"),
    ],
    ids=["tables", "fixed-address", "frame-pointers-only", "signal-handler", "vdso", "not-stopped"],
)
def test_every_caller_is_found_with_its_line(host, wait, enter, flag):
    source = host.script(PROGRAM, name="job.c")
    command = ["gcc", "-g", flag, f"-DWAIT={wait}", f"-DENTER={enter}", source, "-o", host.folder / "job"]
    subprocess.run(command, check=True)
    job = host.start("./job", machine=None, preload=None)
    await_ready(host)
    (stack,) = attach(host, job.pid)["stacks"]
    own = [(frame["function"], frame["line"]) for frame in stack["frames"] if frame["file"] == str(source)]
    assert [function for function, _ in own] == ["inner", "middle", "main"], stack
    assert [line for _, line in own[1:]] == [marked_line(source, "at: middle"), marked_line(source, "at: main")]
