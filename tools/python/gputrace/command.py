"""Finds the gputrace command."""

import shutil
from importlib import metadata
from pathlib import Path


def find_command() -> str:
    """The gputrace that was installed with this module, even if its folder is not on PATH."""
    candidates = [Path(__file__).parents[1] / "bin/gputrace"]
    for package in metadata.distributions(name="gputrace"):
        candidates += [Path(file.locate()) for file in package.files or [] if file.name == "gputrace"]
    return next((str(path.resolve()) for path in candidates if path.is_file()), shutil.which("gputrace") or "gputrace")
