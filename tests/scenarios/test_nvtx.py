"""NVTX ranges from NVIDIA's real headers and from PyTorch."""

import subprocess

import pytest
from harness import BUILD, CACHE, PYTHON, SOURCES

pytestmark = pytest.mark.large
CUDA = CACHE / "cuda13/packages/nvidia/cu13"
HEADERS = {13: CACHE / "torch13/packages/nvidia/cu13/include", 12: CACHE / "torch12/packages/nvidia/nvtx/include"}
HEADERS[13.5] = CACHE / "newest_nccl/packages/nvidia/cu13/include"
SIMULATOR = BUILD / "simulator"
ANNOTATED = """
    #include <nvtx3/nvToolsExt.h>
    void annotate(void) { nvtxRangePushA("from a library"); nvtxRangePop(); }
"""


@pytest.fixture(scope="module")
def ranges(tmp_path_factory):
    program = tmp_path_factory.mktemp("nvtx") / "ranges"
    nvcc = [CUDA / "bin/nvcc", "-allow-unsupported-compiler", "-arch=sm_80", f"-Xcompiler=-idirafter{HEADERS[13]}"]
    subprocess.run([*nvcc, "-c", SOURCES / "ranges.cu", "-o", f"{program}.o"], check=True)
    runtime = [SIMULATOR / "libcudart.so.13", f"-Wl,-rpath,{SIMULATOR}"]
    subprocess.run(["g++", f"{program}.o", *runtime, "-ldl", "-pthread", "-o", program], check=True)
    return program


def library(host, name, source, *flags, headers=13):
    command = ["gcc", "-shared", "-fPIC", *flags, f"-I{HEADERS[headers]}", host.script(source, "library.c"), "-ldl"]
    subprocess.run([*command, "-o", host.folder / name], check=True)
    return host.folder / name


def edges(host, *arguments):
    events = host.events("--kind", "open-range,close-range", *arguments)
    return [f"{'+' if event['kind'] == 'open-range' else '-'}{event['name'] or ''}" for event in events]


def test_every_form_is_recorded_and_the_job_sees_no_difference(host, ranges):
    untraced = host.run(ranges, "forms", preload=None, status=0).stdout
    assert host.run(ranges, "forms", status=0).stdout == untraced == "-2 -2 (nil)\nno profiler\n"
    inner = ["wide é世😀", "extended", "registered", "registered wide", "domain wide", ""]
    assert edges(host) == [
        "-",
        "+outer",
        *(edge + name for name in inner for edge in "+-"),
        "-outer",
        *["+first", "+second", "-first", "-second"],
        *["+extended", "-extended"] * 2,
        "+left open",
    ]
    host.report().assert_silent()
    assert edges(host, "--device", 0) == edges(host, "--kernel", "scale") == []
    assert "NVTX range opens: outer" in host.tool("dump").stdout
    recorded = edges(host)
    assert host.tool("pack").returncode == host.tool("pack", "--redact", "-o", "redacted.pack").returncode == 0
    assert edges(host, "trace.pack") == recorded
    assert edges(host, "redacted.pack")[1] == "+_____"


@pytest.mark.parametrize("headers", [13, 13.5, pytest.param(12, marks=pytest.mark.matrix)])
@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O3 -fno-plt", "-Os"])
def test_the_loader_is_recognised_however_it_was_compiled(host, headers, flags):
    path = library(host, "libannotated.so", ANNOTATED, *flags.split(), headers=headers)
    host.run(PYTHON, "-c", f"from gpu import *; allocate(); ctypes.CDLL('{path}').annotate()", status=0)
    assert edges(host) == ["+from a library", "-from a library"]


def test_nccl_gets_no_tool(host):
    path = library(host, "libnccl_copy.so", ANNOTATED, "-O2")
    host.run(PYTHON, "-c", f"from gpu import *; allocate(); ctypes.CDLL('{path}').annotate()", status=0)
    assert edges(host) == []


def test_a_profiler_stays_in_charge(host, ranges):
    source = """
        #include <stdio.h>
        int InitializeInjectionNvtx2(void* table) { return puts("profiler attached"); }
    """
    profiler = library(host, "libprofiler.so", source)
    result = host.run(ranges, "forms", status=0, NVTX_INJECTION64_PATH=profiler)
    assert result.stdout == f"profiler attached\n-2 -2 (nil)\n{profiler}\n"
    assert edges(host) == [] and host.events("--kind", "launch")


def test_nothing_shows_to_a_program_that_looks_for_a_profiler(host):
    script = host.script("""
        import ctypes
        process = ctypes.CDLL(None)
        process.getenv.restype = ctypes.c_char_p
        assert process.getenv(b"NVTX_INJECTION64_PATH") is None
        assert process.getenv(b"OMP_NUM_THREADS") == b"1"
        assert not hasattr(process, "InitializeInjectionNvtx2")
    """)
    host.run(PYTHON, script, status=0)


@pytest.mark.parametrize(("task", "traces"), [("no-cuda", 0), ("fork", 1)])
def test_ranges_alone_make_no_trace(host, ranges, task, traces):
    host.run(ranges, task, status=0)
    assert len(host.traces()) == traces
    assert traces == 0 or edges(host) == []


def test_endless_names_leave_room_for_definitions(host, ranges):
    report = host.diagnose(ranges, "endless-names", status=0, GPUTRACE_BUFFER="1M")
    assert report.gaps == ["overwritten"]
    assert edges(host)[-3:] == ["+", "-", "+step #"]
    (launch,) = host.events("--kind", "launch")
    assert launch["kernel"] == "scale"


def test_pytorch(host, torch_python):
    script = host.script("""
        import torch
        values = torch.ones(4, device="cuda")
        with torch.cuda.nvtx.range("step {}", 1):
            values += 1
        torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("load"))
        print(torch.cuda.nvtx.range_push("last"))
        with torch.autograd.profiler.emit_nvtx():
            values.neg()
    """)
    assert host.run(torch_python, script, status=0).stdout == "-2\n"
    events = host.events("--kind", "open-range,launch,close-range")
    assert [event["kind"] for event in events[1:4]] == ["open-range", "launch", "close-range"]
    recorded = edges(host)
    assert recorded[:5] == ["+step 1", "-step 1", "+load", "-load", "+last"]
    assert recorded[5].startswith("+aten::neg")
