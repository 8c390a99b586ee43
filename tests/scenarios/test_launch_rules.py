"""Launches beyond a limit, broken captures, and the kernels inside graphs."""

import pytest
from harness import PROGRAMS, SOURCES, marked_line

PROGRAM = PROGRAMS / "launches"


def at(mark):
    return marked_line(SOURCES / "launches.cu", f"// at: {mark}")


@pytest.mark.parametrize(
    ("scenario", "phrase", "requested", "limit"),
    [
        ("grid", "pool asks for grid.y = 70,000, but the limit is 65,535", 70000, 65535),
        ("empty", "grid.x = 0, but the least is 1", 0, 1),
        ("block", "2,048 threads in a block", 2048, 1024),
        ("bounds", "256 threads in a block of this kernel", 256, 128),
        ("shared", "cudaFuncAttributeMaxDynamicSharedMemorySize", 64 << 10, 48 << 10),
        ("opt-in", "bytes of shared memory", 200 << 10, 163 << 10),
        ("printed", "printed the error and went on, but that kernel never ran", 2048, 1024),
    ],
)
def test_a_launch_beyond_a_limit(host, scenario, phrase, requested, limit):
    data = host.diagnose(PROGRAM, scenario).first("launch-limit", phrase, line=at(scenario))["data"]
    assert (data["requested"], data["limit"]) == (requested, limit)


def test_the_dump_has_the_true_grid(host):
    host.run(PROGRAM, "grid")
    assert host.events("--kind", "launch")[0]["grid"] == [1, 70000, 1]


@pytest.mark.parametrize("scenario", ["largest", "opted-in", "probed", "tuned", "capture", "capture-local"])
def test_a_look_alike_is_silent(host, scenario):
    host.run(PROGRAM, scenario, status=0)
    host.report().assert_silent()


@pytest.mark.parametrize(
    ("scenario", "phrases"),
    [
        ("capture-wait", ["cudaStreamSynchronize broke the capture", "do not wait for the GPU"]),
        ("capture-thread", ["cudaMalloc of 4 KiB on another thread", "thread-local mode"]),
    ],
)
def test_the_call_that_broke_a_capture(host, scenario, phrases):
    host.diagnose(PROGRAM, scenario).first("capture-violation", *phrases, line=at(scenario))


def test_a_kernel_inside_a_graph_is_a_suspect_after_the_capture_was_overwritten(host):
    report = host.diagnose(PROGRAM, "capture", machine="--kernel lookup_index:assert:nth=4990", GPUTRACE_BUFFER="256K")
    assert not any(event.get("captured") for event in host.events("--kind", "launch")[1:])
    report.first("device-assert", "probably lookup_index", "(in a CUDA graph)", line=at("captured"))


def test_a_kernel_inside_a_graph_that_never_ends(host):
    host.start(PROGRAM, "capture", machine="--kernel lookup_index:hang")
    host.report_of_hang().first("stalled-kernel", "the first is lookup_index", line=at("captured"), severity="warning")
