"""Packs gputrace and the hardware suite into BUILD_DIR/gputrace-hardware.tar.gz."""

import argparse
import re
import subprocess
import sys
import tarfile
from pathlib import Path

NAME = "gputrace-hardware"
# These belong with the dynamic linker of the machine that runs the tool.
GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|util|resolv))\.so")


def tool_libraries(tool: Path) -> dict[str, Path]:
    listing = subprocess.run(["ldd", str(tool)], capture_output=True, text=True, check=True).stdout
    if "not found" in listing:
        sys.exit(f"bundle: {tool} lacks a library:\n{listing}")
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing) if not GLIBC.match(name)}


def contents(build: Path) -> dict[str, Path]:
    files = {name: build / name for name in ("bin/gputrace", "lib/libgputrace.so")}
    for path in files.values():
        if not path.is_file():
            sys.exit(f"bundle: {path} is missing; build it first")
    # A folder of their own, so that no job can pick them up along with the shim.
    files |= {f"lib/tool/{name}": path for name, path in tool_libraries(files["bin/gputrace"]).items()}
    here = Path(__file__).resolve().parent
    for pattern in ("run_suite.py", "suite/*.py", "programs/*.py", "programs/*.cu"):
        files |= {str(path.relative_to(here)): path for path in sorted(here.glob(pattern))}
    return files


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, metavar="BUILD_DIR")
    parser.add_argument("--limit", type=float, default=50, metavar="MB", help="fail above this size (default: 50)")
    options = parser.parse_args()
    files = contents(options.build)
    bundle = options.build / f"{NAME}.tar.gz"
    with tarfile.open(bundle, "w:gz", compresslevel=4, dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, f"{NAME}/{name}", filter=without_owner)
        link = tarfile.TarInfo(f"{NAME}/bin/gputrace-report")
        link.type, link.linkname = tarfile.SYMTYPE, "gputrace"
        archive.addfile(link)
    megabytes = bundle.stat().st_size / 1e6
    if megabytes > options.limit:
        bundle.unlink()
        sys.exit(f"bundle: {megabytes:.1f} MB is over the limit of {options.limit:g} MB")
    print(f"wrote {bundle}: {megabytes:.1f} MB")


if __name__ == "__main__":
    main()
