"""Jobs kept as packs, each beside its verdict. A pack fixes time and liveness, so it always reads alike."""

import hashlib
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

COMMITTED = Path(__file__).resolve().parents[1] / "fixtures/jobs"
JUDGEMENT = ("rule", "severity", "confidence", "category", "action", "culprit_ranks", "victim_ranks")
WORDING = ("summary", "evidence", "fix", "fingerprint")


def verdict_of(report):
    """What a report concludes, and in which words."""

    def of_finding(finding):
        place = finding["location"] or {}
        # Native code without debugging information has a file, which is its library, and no line.
        line = f"{Path(place['file']).name}:{place['line'] or '?'}" if place.get("file") else None
        return {name: finding[name] for name in JUDGEMENT + WORDING if name in finding} | {"line": line}

    return {
        "verdict": report["verdict"],
        **{name: value for name, value in (report["run"] or {}).items() if name in ("ending", "world_size")},
        "gaps": [gap["kind"] for gap in report["gaps"]],
        "findings": [of_finding(finding) for finding in report["findings"]],
    }


def without(names, verdict):
    def rest(fields):
        return {name: value for name, value in fields.items() if name not in names}

    return rest(verdict) | {"findings": [rest(finding) for finding in verdict["findings"]]}


def judgement(verdict):
    return without(WORDING, verdict)


@dataclass
class StoredJob:
    pack: Path

    @property
    def name(self):
        return self.pack.stem

    @property
    def record(self):
        """The test that ran the job, the flags of its report, and the verdict."""
        return json.loads(self.pack.with_suffix(".json").read_text())

    def save(self, record):
        self.pack.with_suffix(".json").write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")

    def report(self, tool):
        # From the root folder, no source file counts as nearby, so only the lines in the pack are shown.
        command = [tool, "report", "--format", "json", *self.record["flags"], self.pack.resolve()]
        result = subprocess.run(command, cwd="/", env={"TZ": "UTC"}, capture_output=True, text=True, timeout=120)
        if result.returncode not in (0, 1, 3):
            raise RuntimeError(f"gputrace ended with status {result.returncode}: {result.stderr}")
        return json.loads(result.stdout)

    def accept(self, tool):
        self.save(self.record | {"verdict": verdict_of(self.report(tool))})

    def remove(self):
        self.pack.unlink(missing_ok=True)
        self.pack.with_suffix(".json").unlink(missing_ok=True)


def jobs_in(folder):
    return [StoredJob(record.with_suffix(".pack")) for record in sorted(Path(folder).glob("*.json"))]


def name_of_test(test):
    """A file name that tells of the test. Ids can be long and odd, so a digest keeps them apart."""
    words = re.sub(r"\btest_|\.py\b", "", test.rpartition("/test_")[2] or test)
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', words)[:90].strip('-')}-{hashlib.sha256(test.encode()).hexdigest()[:4]}"


class JobStore:
    """Keeps one test's job in a folder, once for each different verdict that the test has seen."""

    def __init__(self, folder, test, host, tool, local_folders):
        self.folder, self.test, self.host, self.tool = Path(folder).resolve(), test, host, tool
        self.local_folders = sorted({str(form) for path in local_folders for form in (path, os.path.realpath(path))})
        self.kept = []
        self.folder.mkdir(parents=True, exist_ok=True)

    def keep_traces(self, report_arguments=()):
        choice, flags, words = [], [], iter(map(str, report_arguments))
        for word in words:
            if word == "--run":
                choice += [word, next(words)]
            elif word.startswith("-"):
                flags += [word] if word in ("--stack", "--list") or "=" in word else [word, next(words)]
            else:
                choice.append(word)
        if "--list" not in flags:
            self.keep(["pack", *choice, "--output"], flags)

    def keep_snapshot(self, pid):
        self.keep(["attach", pid, "--save"], [])

    def keep(self, command, flags):
        job = StoredJob(self.folder / f"{name_of_test(self.test)}-{len(self.kept)}.pack")
        job.remove()
        self.host.tool(*command, job.pack)
        # Some tests leave nothing that can be packed.
        if not job.pack.exists():
            return
        job.save({"test": self.test, "flags": flags, "local_folders": self.local_folders})
        job.accept(self.tool)
        verdict = judgement(job.record["verdict"])
        if verdict in self.kept:
            job.remove()
        else:
            self.kept.append(verdict)
