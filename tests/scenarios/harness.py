"""Runs programs under the real shim on the simulated host, and reads the reports."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import containment
from process_tree import descendants as descendants
from process_tree import end_descendants
from process_tree import is_gone as is_gone

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "tests/programs"
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
CACHE = Path(os.environ.get("GPUTRACE_CACHE", Path.home() / ".cache/gputrace"))
SHIM = BUILD / "lib/libgputrace.so"
GPUTRACE = BUILD / "bin/gputrace"
PROGRAMS = BUILD / "programs"
# What the jobs run on. It differs from the tests' own for a build for another processor.
PYTHON = os.environ.get("TEST_JOBS_PYTHON", sys.executable)
IS_EMULATED = "TEST_JOBS_PYTHON" in os.environ
BUSY_HOST = "--gpu A100:80:32:8 --held 0:15.6"
PATIENCE = 240


def marked_line(path, mark):
    (number,) = [n for n, line in enumerate(Path(path).read_text().splitlines(), 1) if line.endswith(mark)]
    return number


class Report(dict):
    @property
    def problems(self):
        return [finding for finding in self["findings"] if finding["severity"] != "note"]

    @property
    def gaps(self):
        return [gap["kind"] for gap in self["gaps"]]

    def of_rule(self, rule):
        return [finding for finding in self["findings"] if finding["rule"] == rule]

    def outline(self):
        """What a failed assertion shows."""
        names = ("severity", "rule", "culprit_ranks", "step", "location", "summary", "evidence", "fix")
        findings = [" | ".join(str(finding[name]) for name in names) for finding in self["findings"]]
        return "\n".join([*findings, *map(str, self["gaps"])])

    def first(self, rule, *phrases, line=None, culprits=None, severity="error", alone=True):
        """Asserts what the first finding is and says, and returns it."""
        shown = self.outline()
        assert self["findings"], self["gaps"]
        finding = self["findings"][0]
        assert (finding["rule"], finding["severity"]) == (rule, severity), shown
        text = "\n".join([finding["summary"], *finding["evidence"], finding["fix"]])
        for phrase in phrases:
            assert phrase in text, text
        if line is not None:
            assert finding["location"]["line"] == line, shown
        if culprits is not None:
            assert finding["culprit_ranks"] == culprits, shown
        if alone:
            assert all(other["severity"] != "error" for other in self["findings"][1:]), shown
        return finding

    def assert_silent(self):
        assert (self.problems, self["verdict"]) == ([], "clean"), self.outline()


class Host:
    """A working folder, and the processes that a test starts in it."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        self.store = None  # A JobStore, if the run keeps its jobs.
        self.services = set()  # The pids of servers that the jobs use, which kill_all spares.
        stray = ("GPUTRACE_", "CUDA_VISIBLE", "CUDA_DEVICE", "NCCL_", "SLURM_", "LD_PRELOAD")
        # Frameworks are installed without bytecode, and their first import must be able to keep it.
        stray += ("PYTHONDONTWRITEBYTECODE",)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(stray)}
        self.environment |= {
            "PROGRAMS": str(PROGRAMS),
            "PYTHONPATH": str(SOURCES / "python/site-packages"),
            "OMP_NUM_THREADS": "1",
        }

    def script(self, text, name="job.py"):
        (self.folder / name).write_text(textwrap.dedent(text))
        return self.folder / name

    def start(self, *command, machine="", preload=SHIM, output=None, **variables):
        options = machine.split() if isinstance(machine, str) else machine
        simulate = [] if machine is None else [BUILD / "simulator/simulate", *options, "--"]
        preloading = ["env", f"LD_PRELOAD={preload}"] if preload else []
        log = self.folder / f"process{len(self.started)}"
        with open(f"{log}.out", "w") as out, open(f"{log}.err", "w") as err:
            process = subprocess.Popen(
                [str(word) for word in [*simulate, *preloading, *command]],
                cwd=self.folder,
                env=self.environment | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=output or out,
                stderr=err,
            )
        process.log = log
        self.started.append(process)
        return process

    def finish(self, process):
        self.wait_until(lambda: process.poll() is not None, pause=0.01)
        out, err = (Path(f"{process.log}.{stream}").read_text(errors="replace") for stream in ("out", "err"))
        if IS_EMULATED:
            # This machine's own `env` and `sh` cannot load the other processor's libraries, and say so.
            err = "".join(line for line in err.splitlines(True) if not line.startswith("ERROR: ld.so: object"))
        print(err[-3000:], file=sys.stderr)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, *command, status=None, **options):
        result = self.finish(self.start(*command, **options))
        assert status is None or result.returncode == status, result.stderr
        return result

    def diagnose(self, *command, **options):
        self.run(*command, **options)
        return self.report()

    def ranks(self, size, text, **options):
        """Starts a script that uses the gpu module on that many ranks."""
        script = self.script("from gpu import *\n" + textwrap.dedent(text))
        return self.start(PYTHON, SOURCES / "python/launch.py", size, PYTHON, script, **options)

    def tool(self, *arguments, **variables):
        return subprocess.run(
            [GPUTRACE, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def report(self, *arguments):
        result = self.tool("report", "--format", "json", *arguments)
        assert result.returncode in (0, 1, 3), result.stderr
        if self.store:
            self.store.keep_traces(arguments)
        return Report(json.loads(result.stdout))

    def events(self, *arguments):
        result = self.tool("dump", "--format", "jsonl", *arguments)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def traces(self):
        return sorted(self.folder.glob("trace*.bin"))

    def wait_until(self, condition, pause=0.02):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(pause)
            containment.reap_orphans()
        return result

    def report_when(self, condition):
        """The first report of a live job that meets the condition."""

        def attempt():
            live = self.started[-1].poll() is None
            result = self.tool("report", "--format", "json")
            report = Report(json.loads(result.stdout))
            met = result.returncode != 2 and condition(report)
            assert met or live, self.finish(self.started[-1]).stderr + result.stdout
            return report if met else None

        report = self.wait_until(attempt, pause=0.4)
        if self.store:
            self.store.keep_traces()
        return report

    def report_of_hang(self):
        return self.report_when(lambda report: report.problems)

    def kill_all(self):
        """Kills the test's jobs, with their orphans, as if at one instant."""
        end_descendants(spared=self.services | containment.shared)
        for process in self.started:
            process.wait(PATIENCE)
        containment.reap_orphans()
