"""Builds the project with sanitizers, and runs the fuzzers. See docs/contributing/testing.md."""

import argparse
import fcntl
import hashlib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILDS = Path(os.environ.get("BUILD_DIR", ROOT / "build")) / "sanitized"
CACHE = Path(os.environ.get("GPUTRACE_CACHE", Path.home() / ".cache/gputrace"))
LONGEST_INPUT = {
    "device_code": 8192,
    "python_lines": 512,
    "mask": 256,
    "dump": 16384,
    "log": 8192,
    "pack": 32768,
    "package": 32768,
    "trace": 262144,
}
LIMITS = ["-timeout=60", "-rss_limit_mb=2048", "-malloc_limit_mb=1024"]


class Build(NamedTuple):
    compiler: str
    flags: str
    targets: list[str]


SANITIZED = {
    "address": Build(
        "clang++",
        "-O1 -gline-tables-only -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr,function"
        " -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS",
        [*(f"fuzz_{name}" for name in LONGEST_INPUT), "unit_tests"],
    ),
    "thread": Build("clang++", "-O0 -gline-tables-only -fsanitize=thread", ["race_tests"]),
    # The shim links no runtime, so undefined behaviour raises SIGILL. It forwards some calls by tail jumps.
    "shim": Build(
        "g++",
        "-O1 -g1 -foptimize-sibling-calls -fsanitize=undefined -fno-sanitize=vptr -fsanitize-undefined-trap-on-error",
        ["gputrace_shim"],
    ),
}


def build(name: str, targets: list[str]) -> None:
    folder = BUILDS / name
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "CMAKE_CXX_COMPILER": SANITIZED[name].compiler,
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_BUILD_TYPE": "Sanitized",
        "CMAKE_CXX_FLAGS": SANITIZED[name].flags,
        "GPUTRACE_TESTS": "ON",
        "GPUTRACE_CACHE": str(CACHE),
    }
    configure = ["cmake", "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"]
    configure += [f"-D{key}={value}" for key, value in settings.items()]
    ccache = {"CCACHE_DIR": str(CACHE / "ccache"), "CCACHE_BASEDIR": str(ROOT), "CCACHE_NOHASHDIR": "1"}
    # Tests that run side by side may all ask for one build.
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in (configure, ["cmake", "--build", str(folder), "--target", *targets]):
            result = subprocess.run(command, env=os.environ | ccache, stdout=subprocess.PIPE, text=True)
            if result.returncode != 0:
                sys.exit(result.stdout)


def committed_inputs(name: str) -> dict[str, bytes]:
    path = HERE / "corpus" / f"{name}.tar.xz"
    if not path.exists():
        return {}
    with tarfile.open(path) as archive:
        return {Path(entry.name).name: file.read() for entry in archive if (file := archive.extractfile(entry))}


def keep(name: str, files: list[Path]) -> None:
    """One archive for each fuzzer, since traces are mostly alike and compress well together."""
    inputs = committed_inputs(name)
    for file in files:
        inputs[hashlib.sha1(file.read_bytes()).hexdigest()[:12]] = file.read_bytes()
    with tarfile.open(HERE / "corpus" / f"{name}.tar.xz", "w:xz") as archive:
        for key, content in sorted(inputs.items()):
            entry = tarfile.TarInfo(key)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def fuzz(name: str, minutes: float) -> bool:
    """Runs the committed inputs, and then mutates them for that long."""
    build("address", [f"fuzz_{name}"])
    folder = BUILDS / "fuzzing" / name
    for part in ("committed", "found"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    inputs = committed_inputs(name)
    for key, content in inputs.items():
        (folder / "committed" / key).write_bytes(content)
    command = [str(BUILDS / f"address/tests/fuzz/fuzz_{name}"), *LIMITS]
    if minutes == 0:
        command += [f"committed/{key}" for key in inputs]
    else:
        command += [f"-max_total_time={max(round(minutes * 60), 1)}", f"-max_len={LONGEST_INPUT[name]}"]
        # The entropic schedule would spend most of the time counting this program's many features.
        command += ["-entropic=0", "-print_funcs=0", "-close_fd_mask=2"]
        command += ["-print_final_stats=1", f"-artifact_prefix={folder}/", "found", "committed"]
    return subprocess.run(command, cwd=folder, env={"UBSAN_OPTIONS": "print_stacktrace=1"} | os.environ).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fuzzers", nargs="*", metavar="FUZZER", help=f"{', '.join(LONGEST_INPUT)} (default: all)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--minutes", type=float, default=10, help="for each; 0 only replays the corpus (default: 10)")
    action.add_argument("--keep", type=Path, nargs="+", metavar="FILE", help="add inputs to one fuzzer's corpus")
    action.add_argument("--build", nargs="*", choices=SANITIZED, help="only make these builds (default: all)")
    options = parser.parse_args()
    if unknown := set(options.fuzzers) - set(LONGEST_INPUT):
        parser.error(f"there is no fuzzer {min(unknown)}")
    if options.keep and len(options.fuzzers) != 1:
        parser.error("--keep needs one fuzzer")
    if options.keep:
        keep(options.fuzzers[0], options.keep)
    elif options.build is not None:
        for name in options.build or SANITIZED:
            build(name, SANITIZED[name].targets)
    elif failed := [name for name in options.fuzzers or LONGEST_INPUT if not fuzz(name, options.minutes)]:
        print(f"faults found by: {', '.join(failed)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
