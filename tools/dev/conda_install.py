"""Installs conda-forge packages into a folder: conda_install.py FOLDER SPEC..."""

import asyncio
import os
import sys

import rattler


async def install(folder: str, specs: list[str]) -> None:
    platform = rattler.Platform(os.environ.get("CONDA_SUBDIR") or str(rattler.Platform.current()))
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, platforms=[platform, "noarch"], virtual_packages=system)
    await rattler.install(records, folder, platform=platform, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down normally.
