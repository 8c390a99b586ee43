"""Writes what a run leaves behind: the results, the traces and the logs."""

import io
import json
import tarfile
import time
from collections import Counter
from pathlib import Path

from .machine import Machine
from .runner import Result

ARCHIVE_BYTES = 15 << 20  # Of content, which leaves room for headers within 16 MiB.
LOG_BYTES = 64 << 10
STATUS = {"failed": 1, "simulated-failure": 1, "skipped": 77}


def verdict(results: list[Result], complete: bool) -> str:
    outcomes = {result.outcome for result in results}
    for outcome in ("failed", "simulated-failure", "simulated"):
        if outcome in outcomes:
            return outcome
    if outcomes == {"skipped"}:
        return "skipped"
    return "passed" if complete and "skipped" not in outcomes else "incomplete"


def write_archive(path: Path, files: dict[str, bytes]) -> list[str]:
    """Returns the names of the largest files, if they had to be left out."""
    room, left_out = ARCHIVE_BYTES, []
    with tarfile.open(path, "w:gz") as archive:
        for name in sorted(files, key=lambda name: len(files[name])):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(files[name]), int(time.time())
            room -= member.size
            if room >= 0:
                archive.addfile(member, io.BytesIO(files[name]))
            else:
                left_out.append(name)
    return left_out


def save(results: list[Result], machine: Machine, out: Path, complete: bool) -> int:
    checks = machine.folder / "checks"
    # The label stays with a trace that is copied out as a fixture.
    origin = "simulated" if machine.simulated else "hardware" if machine.gpu else "none"
    packs = {f"{origin}-{path.name}": path.read_bytes() for path in checks.glob("*/*.pack")}
    logs = {
        str(path.relative_to(checks)): path.read_bytes()[-LOG_BYTES:]
        for path in checks.glob("*/*")
        if path.suffix in (".command", ".out", ".err") and path.stat().st_size > 0
    }
    left_out = write_archive(out / "traces.tar.gz", packs) + write_archive(out / "logs.tar.gz", logs)
    outcome = verdict(results, complete)
    document = {
        "verdict": outcome,
        "origin": origin,
        "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(machine.started)),
        "seconds": round(time.time() - machine.started, 1),
        "gputrace": machine.version,
        "machine": machine.facts,
        "checks": [vars(result) for result in results],
        "left_out": left_out,
    }
    (out / "results.json").write_text(json.dumps(document, indent=1) + "\n")
    counts = ", ".join(f"{count} {name}" for name, count in Counter(result.outcome for result in results).items())
    card = f"{machine.gpu['name']}, driver {machine.facts['driver']}" if machine.gpu else "no GPU"
    last = f"{outcome}: {counts} ({'simulated ' if machine.simulated else ''}{card})"
    (out / "summary.txt").write_text("\n".join([*(result.line() for result in results), last]) + "\n")
    print(f"{last}; results are in {out}")
    return STATUS.get(outcome, 0)
