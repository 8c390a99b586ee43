"""Help, and completion in the real shells."""

import os
import pty
import re
import shlex
import subprocess

import pytest
from harness import GPUTRACE


def commands(host, *parents):
    listing = host.tool(*parents, "--help").stdout.partition("Subcommands:")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\w+)", listing, re.MULTILINE):
        yield (*parents, name)
        yield from commands(host, *parents, name)


def test_every_command_has_examples_that_use_its_own_options(host):
    found = list(commands(host))
    assert {("run",), ("check",), ("kernel", "install")} <= set(found)
    for command in found:
        options, _, examples = host.tool("help", *command).stdout.partition("Examples:\n")
        assert f"gputrace {' '.join(command)}" in examples, command
        if command != ("run",):
            assert all(option in options for option in re.findall(r" (--[a-z-]+)", examples)), command


def test_a_wrong_command_gets_the_right_one(host):
    assert "gputrace run python" in host.tool("python", "train.py").stderr
    assert "gputrace report trace.bin" in host.tool("trace.bin").stderr
    assert host.tool("chek").returncode == 2


# What is typed before the tab, and the line after it.
COMPLETIONS = {
    "gputrace che": "gputrace check",
    "gputrace kernel i": "gputrace kernel install",
    "gputrace check --dr": "gputrace check --driver",
    "gputrace check --gpu H1": "gputrace check --gpu H100",
    "gputrace report --format b": "gputrace report --format brief",
    "gputrace report --format=b": "gputrace report --format=brief",
    "gputrace explain no-k": "gputrace explain no-kernel-image",
    "gputrace report --stack tra": "gputrace report --stack trace.bin",
    "gputrace run --hang-timeout 5 gputrace-r": "gputrace run --hang-timeout 5 gputrace-report",
    "gputrace run --stall-timeout 5 gputrace-r": "gputrace run --stall-timeout 5 gputrace-report",
    "gputrace-report --fail-on w": "gputrace-report --fail-on warning",
}

# Ctrl-T moves the line into a file.
SHELLS = {
    "bash": (
        "bash --norc -i",
        """source <(gputrace completion bash); bind -x '"\\C-t": echo "$READLINE_LINE" >>lines; READLINE_LINE='""",
    ),
    "zsh": (
        "zsh -f -i",
        "autoload compinit; compinit -uD; source <(gputrace completion zsh); "
        'keep() { echo "$BUFFER" >>lines; BUFFER= }; zle -N keep; bindkey "^T" keep',
    ),
}


@pytest.fixture
def environment(host):
    (host.folder / "trace.bin").touch()
    return {"PATH": f"{GPUTRACE.parent}:/usr/bin:/bin", "HOME": str(host.folder), "TERM": "xterm"}


@pytest.mark.parametrize("shell", SHELLS)
def test_completion(host, environment, shell):
    command, setup = SHELLS[shell]
    keyboard, terminal = pty.openpty()
    os.set_blocking(keyboard, False)
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    # setsid makes the shell's session, so that the terminal can become its own.
    options = {"cwd": host.folder, "env": environment, "start_new_session": False}
    process = subprocess.Popen(["setsid", "--ctty", *command.split()], **options, **streams)
    host.started.append(process)
    lines = host.folder / "lines"

    def has_lines(count):
        try:
            os.read(keyboard, 65536)
        except BlockingIOError:
            return lines.exists() and lines.read_text().count("\n") == count

    os.write(keyboard, f"{setup}; touch lines\n".encode())
    host.wait_until(lambda: has_lines(0))
    for count, typed in enumerate(COMPLETIONS, 1):
        os.write(keyboard, f"{typed}\t\x14".encode())
        host.wait_until(lambda count=count: has_lines(count))
    assert [line.strip() for line in lines.read_text().splitlines()] == list(COMPLETIONS.values())


def test_completion_in_fish(host, environment):
    requests = "".join(f"; complete --do-complete={shlex.quote(typed)}; echo" for typed in COMPLETIONS)
    command = ["fish", "--no-config", "-c", f"gputrace completion fish | source{requests}"]
    answers = subprocess.check_output(command, cwd=host.folder, env=environment, text=True).split("\n\n")
    assert [answer.split()[0] for answer in answers[:-1]] == [line.split()[-1] for line in COMPLETIONS.values()]
