"""Small jobs under `gputrace run`, for the tests of the machine's faults, and of time and memory."""

import json
import textwrap

from harness import GPUTRACE, PYTHON, SOURCES, marked_line

PRELUDE = "from gpu import *\nfrom habits import *\n"


def command_for(host, text, ranks):
    job = host.script(PRELUDE + textwrap.dedent(text))
    return [PYTHON, job] if ranks is None else [PYTHON, SOURCES / "python/launch.py", ranks, PYTHON, job]


def under_run(host, text, machine="", ranks=None, options=(), around=(), status=None, **variables):
    command = [*around, GPUTRACE, "run", *options, "--", *command_for(host, text, ranks)]
    host.run(*command, machine=machine, preload=None, status=status, **variables)
    return host.report()


def preloaded(host, text, machine="", ranks=None, **variables):
    return host.diagnose(*command_for(host, text, ranks), machine=machine, **variables)


def fault_line(host):
    return marked_line(host.folder / "job.py", "# fault")


def kind_of(finding):
    return finding["category"], finding["action"], finding["confidence"]


def packed(host, *options):
    assert host.tool("pack", "-o", "job.pack", *options).returncode == 0
    return host.report("job.pack")


def trained(host, text, machine="", ranks=None, run=under_run, **options):
    """A job that has a `trainer`."""
    return run(host, "from training import *\ntrainer = Trainer()\n" + textwrap.dedent(text), machine, ranks, **options)


def figures(host, *command, status=0):
    result = host.tool(*command, "--format", "json")
    assert result.returncode == status, result.stderr + result.stdout
    return json.loads(result.stdout)
