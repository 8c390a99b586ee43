"""The build refuses an include that points up, and processor-specific code outside its folder."""

import subprocess

import pytest
from harness import ROOT


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("shim/cuda/a.cpp", '#include "shim/base/lock.hpp"', None),
        ("shim/base/a.cpp", '#include "shim/cuda/kernels.hpp"', "may not have"),
        ("shim/cuda/a.cpp", '#include "tracer/reader/trace.hpp"', "may not have"),
        ("shim/cuda/a.cpp", "#if defined(__x86_64__)", "may not depend on the processor"),
        ("shim/new/a.cpp", "", "is in none of the layers"),
        ("analyzers/rules/a.cpp", '#include "analyzers/model/job.hpp"', None),
        ("analyzers/rules/a.cpp", '#include "tracer/format/events.hpp"', "may not have"),
    ],
)
def test_layers(tmp_path, file, text, complaint):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text + "\n")
    folder = file.split("/")[0]
    settings = [f"-DROOT={tmp_path}", f"-DFOLDER={folder}", f"-DLAYERS={ROOT / folder}/Layers.cmake"]
    command = ["cmake", *settings, "-P", ROOT / "tools/cmake/CheckLayers.cmake"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode != 0) == (complaint is not None)
    assert (complaint or "") in " ".join(result.stderr.split())
