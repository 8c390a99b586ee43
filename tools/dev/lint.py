"""Checks, or with --fix corrects, the style of every file in the repository: lint.py CACHE [--fix]"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/lint"


def files(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    return [name for name in subprocess.check_output(command, text=True).splitlines() if Path(name).exists()]


def passes(*command: object) -> bool:
    return subprocess.run([str(word) for word in command]).returncode == 0


def tidy_unit(entry: dict[str, str], passed: Path, tool: bytes) -> bool:
    """Runs clang-tidy, unless it has already passed this very text with these settings."""
    words = shlex.split(entry["command"])
    output = words.index("-o")
    preprocess = [*words[:output], "-E", "-C", "-dD", "-P", entry["file"]]
    text = subprocess.check_output(preprocess, cwd=entry["directory"])
    marker = passed / hashlib.sha256(tool + text.replace(bytes(ROOT), b"")).hexdigest()
    if marker.exists():
        return True
    command = ["clang-tidy", "--quiet", "-p", str(BUILD), "--extra-arg=-Wno-unknown-warning-option", entry["file"]]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        marker.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def tidy(cache: Path) -> bool:
    passed = cache / "clang-tidy"
    passed.mkdir(exist_ok=True)
    tool = subprocess.check_output(["clang-tidy", "--version"]) + (ROOT / ".clang-tidy").read_bytes()
    sources = {str(ROOT / name) for name in files("*.cpp", "*.c")}
    entries = {entry["file"]: entry for entry in json.loads((BUILD / "compile_commands.json").read_text())}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(lambda name: tidy_unit(entries[name], passed, tool), sources & entries.keys())))


def main(cache: Path, fix: bool) -> bool:
    os.chdir(ROOT)
    ruff, mypy = cache / "checks/bin/ruff", cache / "checks/bin/mypy"
    native = files("*.cpp", "*.hpp", "*.c", "*.h", "*.cu", "*.cuh")
    if fix:
        return all([passes("clang-format", "-i", *native), passes(ruff, "check", "--fix"), passes(ruff, "format")])
    # Tests, and the programs that they run, need no annotations.
    untyped = ("/programs/", "/scenarios/", "/test_")
    typed = [name for name in files("*.py") if not any(part in name for part in untyped)]
    folders = sorted({Path(name).parent for name in typed})

    def is_well_typed(folder: Path) -> bool:
        # The cache is outside the checkout, so that a fresh one need not analyse pytest and the standard library again.
        names = [name for name in typed if Path(name).parent == folder]
        return passes(mypy, "--strict", "--cache-dir", cache / "mypy", *names)

    return all(
        [
            passes("clang-format", "--dry-run", "-Werror", *native),
            passes(ruff, "check"),
            passes(ruff, "format", "--check"),
            *(is_well_typed(folder) for folder in folders),
            passes("shellcheck", "-x", "dev", ".ci/run", *files("*.sh")),
            tidy(cache),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), "--fix" in sys.argv) else 1)
