"""Builds a wheel and a tarball: dist.py CACHE OUTPUT_FOLDER PROCESSOR

For this machine's processor they need only glibc 2.28. For AArch64 on another, they have Debian's libraries, and need
the glibc that those do.
"""

from __future__ import annotations

import io
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OLDEST_GLIBC_MINOR = 28


def run(*command: object, environment: dict[str, str] | None = None) -> str:
    words = [sys.executable, "-m", *map(str, command)]
    result = subprocess.run(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}dist: {command[0]} failed")
    return result.stdout


def fill_wheelhouse(folder: Path) -> None:
    """Keeps pyproject.toml's build requirements, so that later builds download nothing."""
    table = (ROOT / "pyproject.toml").read_text().partition("build-backend")[0]
    requirements = re.findall(r'^  "(.+)",$', table, re.MULTILINE)
    stamp = folder / "installed.txt"
    wanted = "\n".join([sys.version, *requirements])
    if not stamp.exists() or stamp.read_text() != wanted:
        run("pip", "download", "--no-cache-dir", "--dest", folder, *requirements)
        stamp.write_text(wanted)


def own_compiler(cache: Path, scratch: Path) -> dict[str, str]:
    tools = cache / "portable_compiler/bin" / f"{platform.machine()}-conda-linux-gnu"
    # conda's own specs would write the compiler's folder into every binary's library path.
    specs = scratch / "specs"
    specs.write_bytes(subprocess.check_output([f"{tools}-gcc", "-dumpspecs"]))
    return {
        "LDFLAGS": f"-specs={specs}",
        "CC": f"{tools}-gcc",
        "CXX": f"{tools}-g++",
        "GPUTRACE_LIBRARIES": "conda-forge",
    }


def build_variables(cache: Path, scratch: Path, is_cross: bool = False) -> dict[str, str]:
    cross_compiler = {
        "CMAKE_TOOLCHAIN_FILE": str(ROOT / "tools/cmake/Aarch64.cmake"),
        "GPUTRACE_LIBRARIES": "debian",
    }
    return {
        **(cross_compiler if is_cross else own_compiler(cache, scratch)),
        "CMAKE_C_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CCACHE_DIR": str(cache / "ccache"),
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_NOHASHDIR": "1",
        "GPUTRACE_CACHE": str(cache),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(cache / "wheelhouse"),
    }


def glibc_minor_needed(wheel: Path, is_cross: bool) -> int:
    verdict = " ".join(run("auditwheel", "show", wheel).split())
    # Debian's libraries find each other only through the command's RPATH, so auditwheel takes them for missing.
    words = "constrains the platform tag to" if is_cross else "is consistent with the following platform tag:"
    tag = re.search(rf'{words} "manylinux_2_(\d+)_', verdict)
    if tag is None or (int(tag[1]) > OLDEST_GLIBC_MINOR and not is_cross):
        sys.exit(f"dist: the wheel needs more than glibc 2.{OLDEST_GLIBC_MINOR}. auditwheel says: {verdict}")
    return max(int(tag[1]), OLDEST_GLIBC_MINOR)


def retag(folder: Path, platform_tag: str) -> Path:
    """Returns the new name of the folder's one wheel."""
    run("wheel", "tags", "--remove", "--platform-tag", platform_tag, *folder.glob("*.whl"))
    return next(folder.glob("*.whl"))


def write_tarball(wheel: Path, output: Path, processor: str) -> Path:
    """Holds the very files of the wheel, laid out as pip would."""
    release = "-".join(wheel.name.split("-")[:2])
    tarball = output / f"{release}-linux-{processor}.tar.gz"
    with zipfile.ZipFile(wheel) as source, tarfile.open(tarball, "w:gz") as archive:
        for entry in source.infolist():
            place = re.fullmatch(rf"{re.escape(release)}\.data/(scripts|data)/(.*[^/])", entry.filename)
            if place is None or place[2] == "libexec/gputrace/libgputrace.so":
                continue
            member = tarfile.TarInfo(f"{release}/{'bin/' if place[1] == 'scripts' else ''}{place[2]}")
            member.mode = 0o755 if entry.external_attr >> 16 & 0o100 else 0o644
            member.mtime = int(time.mktime((*entry.date_time, 0, 0, -1)))
            if place[2] == "gputrace-report":
                member.type, member.linkname = tarfile.SYMTYPE, "gputrace"
                archive.addfile(member)
            else:
                member.size = entry.file_size
                archive.addfile(member, io.BytesIO(source.read(entry)))
    return tarball


def main(cache: Path, output: Path, processor: str) -> None:
    is_cross = processor != platform.machine()
    fill_wheelhouse(cache / "wheelhouse")
    # An activated conda environment's flags would tie the result to that environment.
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("FLAGS")}
    # CMake remembers the compiler of an earlier `pip install .`.
    shutil.rmtree(ROOT / "build-wheel", ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        variables = inherited | build_variables(cache, Path(scratch), is_cross)
        run("pip", "wheel", "--no-deps", "--wheel-dir", scratch, ROOT, environment=variables)
        # pip has tagged it for this machine's processor, and auditwheel goes by the tag.
        built = retag(Path(scratch), f"linux_{processor}")
        tagged = retag(Path(scratch), f"manylinux_2_{glibc_minor_needed(built, is_cross)}_{processor}")
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(parents=True)
        wheel = Path(shutil.move(tagged, output))
    for path in (wheel, write_tarball(wheel, output, processor)):
        print(f"wrote {path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
