"""Scores verdicts from logs alone and dumps alone, on real PyTorch that ran on the simulator without the shim."""

from __future__ import annotations

import argparse
import io
import json
import os
import re
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
CACHE = Path(os.environ.get("GPUTRACE_CACHE", Path.home() / ".cache/gputrace"))
PROGRAM = ROOT / "tests/programs/torch/untraced_job.py"
STORED = ROOT / "tests/fixtures/untraced-jobs.tar.xz"
RELEASES = {"2.10": "torch12", "2.16": "torch13"}
VIEWS = {"logs": ["job.log"], "dumps": ["dump_*"], "both": ["job.log", "dump_*"]}


@dataclass(frozen=True)
class Job:
    rule: str | None  # That a trace gives.
    culprits: tuple[int, ...] = (1,)
    machine: tuple[str, ...] = ()
    fault: str = ""


def kernel(effect: str, rule: str) -> Job:
    return Job(rule, machine=("--kernel", f"exp_kernel:{effect}"), fault="kernel")


def nccl(error: str, words: str, rule: str, culprits: tuple[int, ...] = (1,)) -> Job:
    return Job(rule, culprits, ("--nccl-error", error, "--nccl-says", words), "none")


JOBS = {
    "healthy": Job(None),
    "healthy-caught": Job(None),
    "count": Job("collective-mismatch"),
    "type": Job("collective-mismatch"),
    "extra-barrier": Job("collective-mismatch"),
    "opposite-orders": Job("deadlock"),
    "stuck": Job("missing-rank"),
    "stuck-in-pair": Job("missing-rank"),
    "stuck-in-gloo": Job("missing-rank"),
    "no-send": Job("missing-rank"),
    "leaves": Job("dead-rank"),
    "raises": Job("dead-rank"),
    "import": Job("dead-rank"),
    "loader": Job("dead-rank"),
    "killed": Job("dead-rank"),
    "crashes": Job("dead-rank"),
    "memory": Job("out-of-memory"),
    "wrong-device": Job("wrong-device-operand"),
    "same-gpu": Job("duplicate-gpu", (0, 1, 2)),
    "bad-address": kernel("illegal-address", "delayed-error"),
    "assertion": kernel("assert", "device-assert"),
    "ecc": kernel("ecc", "gpu-fault"),
    "endless-kernel": kernel("hang", "stalled-kernel"),
    "shared-memory": nccl(
        "1:system:0",
        "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888), error: No space left on "
        "device (28)",
        "host-limit",
    ),
    "infiniband": nccl(
        "1:remote:6",
        "NET/IB: Got completion from peer 192.0.2.7<41234> with status=12 opcode=0 len=0 vendor err 129 (Recv)",
        "network-error",
        (),
    ),
}


def without_local_names(content: bytes, folder: Path) -> bytes:
    def plain(text: bytes) -> bytes:
        names = {folder: "/job", PROGRAM.parent: "/job", ROOT: "/source", CACHE: "/opt", Path.home(): "/home"}
        for path, name in names.items():
            text = text.replace(bytes(path), name.encode())
        return text.replace(socket.gethostname().encode(), b"node1")

    def plain_string(found: re.Match[bytes]) -> bytes:
        (length,) = struct.unpack("<I", found[1])
        text = plain(found[2][:length])
        return b"X" + struct.pack("<I", len(text)) + text + found[2][length:]

    return re.sub(rb"(?s)X(.\0\0\0)(/[ -~]+)", plain_string, content) if content[:1] == b"\x80" else plain(content)


def run(release: str, name: str, folder: Path) -> None:
    job = JOBS[name]
    folder.mkdir(parents=True)
    command = [BUILD / "simulator/simulate", *job.machine, "--", CACHE / RELEASES[release] / "bin/python"]
    command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3"]
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/dump_",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1500",
    }
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"} | variables
    with open(folder / "job.log", "wb") as log:
        # A job that no watchdog ends meets its scheduler's time limit.
        words = ["timeout", "--foreground", "150", *map(str, command), str(PROGRAM), job.fault or name]
        subprocess.run(words, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    for path in folder.iterdir():
        written = path.stat()
        path.write_bytes(without_local_names(path.read_bytes(), folder))
        os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))


def store(folder: Path) -> None:
    with tarfile.open(STORED, "w:xz") as archive:
        for path in sorted(folder.glob("*/*/*")):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size, entry.mtime = path.stat().st_size, path.stat().st_mtime
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


def unpack(folder: Path) -> None:
    subprocess.run(["tar", "xf", STORED, "-C", folder], check=True)


def report(folder: Path, view: str) -> Any:
    """None if the job left no such file."""
    files = [path.name for pattern in VIEWS[view] for path in sorted(folder.glob(pattern))]
    command = [str(BUILD / "bin/gputrace"), "report", "--format", "json", *files]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout) if files else None


def grade(job: Job, found: Any) -> str:
    """A rank that has died looks absent to the others, and one with a failed GPU stalled: those are `rank only`."""
    if found is None:
        return "no file"
    problems = [finding for finding in found["findings"] if finding["severity"] != "note"]
    if not problems:
        return "right" if job.rule is None else "inconclusive" if found["verdict"] == "inconclusive" else "wrong"
    first = problems[0]
    culprits = set(first["culprit_ranks"])
    if job.rule is None or (job.culprits and not culprits <= set(job.culprits)):
        return "wrong and proven" if first["confidence"] == "proven" else "wrong"
    if first["rule"] == job.rule:
        return "right" if bool(culprits) == bool(job.culprits) else "kind only"
    names_no_cause = first["rule"] in ("missing-rank", "stalled-kernel", "dead-rank")
    if culprits and (names_no_cause or first["data"].get("cause") == "unknown"):
        return "rank only"
    return "inconclusive" if first["rule"] == "stalled-collective" else "wrong"


def grades(folder: Path) -> dict[tuple[str, str, str], str]:
    return {
        (job.parent.name, job.name, view): grade(JOBS[job.name], report(job, view))
        for job in sorted(folder.glob("*/*"))
        for view in VIEWS
    }


def show(results: dict[tuple[str, str, str], str]) -> None:
    for release, name in sorted({key[:2] for key in results}):
        print(f"{release} {name:<18}" + "".join(f"{view}: {results[release, name, view]:<18}" for view in VIEWS))
    for release in RELEASES:
        for view in VIEWS:
            counts = Counter(value for key, value in results.items() if (key[0], key[2]) == (release, view))
            print(f"PyTorch {release}, {view}: " + ", ".join(f"{count} {name}" for name, count in counts.most_common()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench untraced-accuracy", description=__doc__)
    parser.add_argument("--run", nargs="*", metavar="JOB", help="run these jobs (default: all), not the stored ones")
    parser.add_argument("--store", action="store_true", help="keep the jobs that were run as the stored ones")
    options = parser.parse_args()
    if unknown := set(options.run or []) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}; the jobs are {', '.join(JOBS)}")
    with tempfile.TemporaryDirectory(prefix="gputrace-untraced-") as name:
        folder = Path(name)
        wanted = [] if options.run is None else [(release, job) for release in RELEASES for job in options.run or JOBS]
        if len(wanted) < len(RELEASES) * len(JOBS):
            unpack(folder)
        for release, job in wanted:
            subprocess.run(["rm", "-rf", folder / release / job], check=True)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda pair: run(pair[0], pair[1], folder / pair[0] / pair[1]), wanted))
        if options.store:
            store(folder)
        results = grades(folder)
    show(results)
    return int("wrong and proven" in results.values())


if __name__ == "__main__":
    sys.exit(main())
