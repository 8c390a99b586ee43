"""gputrace check against cuobjdump, on the real libraries."""

from __future__ import annotations

import json
import re

from harness import CACHE, GPUTRACE, MIB, heading, measure, median_run, require, show

CUOBJDUMP = CACHE / "cuobjdump/packages/nvidia/cu13/bin/cuobjdump"
LIBRARIES = (
    "torch12/packages/torch/lib/libtorch_cuda.so",
    "torch13/packages/torch/lib/libtorch_cuda.so",
    "torch13/packages/nvidia/nccl/lib/libnccl.so.2",
    "torch13/packages/nvidia/cu13/lib/libcublasLt.so.13",
    "torch13/packages/nvidia/cudnn/lib/libcudnn_engines_precompiled.so.9",
)


def against_cuobjdump(rounds: int) -> None:
    heading("gputrace check against cuobjdump -lelf (CPU time; the files are in the page cache)")
    check = [GPUTRACE, "check", "--gpu", "sm_90", "--format", "json"]
    for name in LIBRARIES:
        path = CACHE / name
        pairs = [(measure([CUOBJDUMP, "-lelf", path]), measure([*check, path])) for _ in range(rounds)]
        theirs, ours = (median_run(runs) for runs in zip(*pairs))
        counts = json.loads(ours.output)["packages"][0]["libraries"][0]["architectures"]
        cubins = sum(count for architecture, count in counts.items() if architecture.startswith("sm_"))
        require(cubins == len(re.findall("^ELF file", theirs.output, re.MULTILINE)), f"the two disagree on {name}")
        ratio = theirs.cpu_s / ours.cpu_s
        figure = f"{ratio:.0f} times faster ({ours.cpu_s * 1e3:.0f} ms, {theirs.cpu_s:.2f} s)"
        show(f"{path.name}, {path.stat().st_size // MIB} MiB", figure)
    whole = median_run([measure([*check, CACHE / "torch13"]) for _ in range(rounds)])
    show("a whole environment with PyTorch", f"{whole.cpu_s:.2f} s")
