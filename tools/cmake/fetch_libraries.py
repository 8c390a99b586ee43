"""Installs the libraries that gputrace links, and their licences, from conda-forge: fetch_libraries.py FOLDER"""

import asyncio
import fcntl
import os
import shutil
import sys
import tempfile
from pathlib import Path

import rattler

# All are built for glibc 2.17. THIRD_PARTY_NOTICES.md names the same versions.
LIBRARIES = {
    "fmt": "9.1.0",
    "cli11": "2.3.2",
    "nlohmann_json": "3.12.0",
    "elfutils": "0.194",
    "libunwind": "1.8.3",
    "zstd": "1.5.7",
    "lz4-c": "1.10.0",
    "zlib": "1.3.1",
    "libzlib": "1.3.1",
    "liblzma": "5.8.1",
    "bzip2": "1.0.8",
}


async def fetch(folder: Path) -> None:
    channel = os.environ.get("GPUTRACE_CONDA_CHANNEL") or "conda-forge"
    specs = [f"{name} =={version}" for name, version in LIBRARIES.items()]
    solution = await rattler.solve([channel], specs, virtual_packages=rattler.VirtualPackage.detect())
    # The other packages serve only elfutils' own programs.
    records = [record for record in solution if record.name.normalized in LIBRARIES]
    with tempfile.TemporaryDirectory() as packages:
        await rattler.install(records, folder, cache_dir=Path(packages), show_progress=False)
        for record in records:
            name = record.name.normalized
            licences = Path(packages, f"{name}-{record.version}-{record.build}", "info", "licenses")
            shutil.copytree(licences, folder / "licenses" / name)


def main(folder: Path) -> None:
    stamp, wanted = folder / "installed.txt", repr(LIBRARIES)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return
        shutil.rmtree(folder, ignore_errors=True)
        asyncio.run(fetch(folder))
        stamp.write_text(wanted)


if __name__ == "__main__":
    status = 0
    try:
        main(Path(sys.argv[1]))
    except Exception as problem:  # rattler's errors share no base class.
        print(f"{type(problem).__name__}: {problem}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # rattler's threads can crash an interpreter that shuts down normally.
