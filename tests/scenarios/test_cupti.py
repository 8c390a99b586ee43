"""CUPTI on request: the stand-in, and NVIDIA's library as far as it goes without a GPU."""

import subprocess

import pytest
from harness import BUILD, CACHE, PROGRAMS, PYTHON, SOURCES, marked_line
from test_attach import await_ready
from test_inject import start_recording

STAND_IN = BUILD / "simulator/cupti/libcupti.so.13"
REAL = CACHE / "cuda13/packages/nvidia/cu13/lib/libcupti.so.13"
LAUNCHES = """
    from gpu import *
    check(cudart.cudaSetDevice(1))
    values, library = allocate(), extension()
    for _ in range(300):
        check(library.scale_into(values, values))
    check(cudart.cudaDeviceSynchronize())
    print("libcupti" in open("/proc/self/maps").read())
"""
SUBSCRIBE = f"""
    profiler, subscriber = ctypes.CDLL("{STAND_IN}"), c_void_p()
    callback = ctypes.CFUNCTYPE(None)(lambda: None)
    def subscribe():
        return profiler.cuptiSubscribe(byref(subscriber), callback, None)
"""
# Every call goes through a pointer that was looked up before the shim came.
STATIC_LOOP = f"""
    from gpu import *
    values, library = allocate(), extension("extension_private")
    {SUBSCRIBE}
    while not os.path.exists("stop"):
        check(library.scale_into(values, values))
        check(cudart.cudaStreamSynchronize(None))  # at: wait
        cudart.cudaMalloc(byref(c_void_p()), c_size_t(1 << 50))
        cudart.cudaGetLastError()
        open("ready", "w").close()
        time.sleep(0.01)
    print(subscribe())
"""


def link_real_library(host):
    """The simulator replaces it under its own path."""
    (link := host.folder / REAL.name).symlink_to(REAL)
    return link


def cupti_gap(report):
    (gap,) = [gap["message"] for gap in report["gaps"] if gap["kind"] == "cupti"]
    return gap


@pytest.mark.parametrize("value", ["", "0"])
def test_it_is_not_loaded_unless_asked_for(host, value):
    result = host.run(PYTHON, host.script(LAUNCHES), GPUTRACE_CUPTI=value, LD_LIBRARY_PATH=STAND_IN.parent, status=0)
    assert (result.stdout, result.stderr) == ("False\n", "")
    assert host.events("--kind", "kernel-run") == []


def test_kernels_get_the_times_at_which_they_ran(host):
    machine = "--kernel scale:slow=300:nth=1"
    result = host.run(PYTHON, host.script(LAUNCHES), machine=machine, GPUTRACE_CUPTI=STAND_IN, status=0)
    assert (result.stdout, result.stderr) == ("True\n", "")
    launches, runs = host.events("--kind", "launch"), host.events("--kind", "kernel-run")
    assert len(launches) == len(runs) == 300
    assert {(run["kernel"], run["device"]) for run in runs} == {(launches[0]["kernel"], 1)}
    assert runs[0]["duration_ns"] > 290e6
    assert runs[1]["time_ns"] - launches[0]["time_ns"] > 290e6
    report = host.report()
    report.assert_silent()
    assert report.gaps == []


def test_run_takes_a_flag_and_the_library_is_found_on_the_loaders_path(host):
    command = [BUILD / "bin/gputrace", "run", "--cupti", PYTHON, host.script(LAUNCHES)]
    host.run(*command, preload=None, LD_LIBRARY_PATH=STAND_IN.parent, status=0)
    assert len(host.events("--kind", "kernel-run")) == 300


@pytest.mark.parametrize(("cupti", "lines"), [("0", ["first", "second", "third"]), (STAND_IN, ["second", "third"])])
def test_kernels_that_were_seen_to_end_are_cleared_of_a_fault(host, cupti, lines):
    # Without debug information, the launches are told apart by their Python lines.
    subprocess.run(["strip", "-g", PROGRAMS / "libextension.so", "-o", host.folder / "libextension.so"], check=True)
    script = host.script(
        """
        from gpu import *
        values, library = allocate(), ctypes.CDLL("./libextension.so")
        library.scale_into(values, values)  # at: first
        library.scale_into(values, values)  # at: second
        library.scale_into(values, values)  # at: third
        check(cudart.cudaDeviceSynchronize())
        """
    )
    report = host.diagnose(PYTHON, script, machine="--kernel scale:illegal-address:nth=2", GPUTRACE_CUPTI=cupti)
    suspects = [suspect["location"] for suspect in report.first("delayed-error")["data"]["suspects"]]
    assert suspects == [f"job.py:{marked_line(script, 'at: ' + line)}" for line in lines]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("/nowhere/libcupti.so", "cannot be loaded from /nowhere/libcupti.so"),
        (BUILD / "programs/libnext_user.so", "cannot be loaded from"),
        ("maybe", "must be 0, 1 or the path"),
        ("./libcupti.so.13", "it refused to start"),
    ],
    ids=["absent", "another library", "bad value", "real"],
)
def test_without_it_the_job_and_the_recording_go_on(host, value, reason):
    link_real_library(host)
    result = host.run(PYTHON, host.script(LAUNCHES), GPUTRACE_CUPTI=value, status=0)
    (line,) = result.stderr.splitlines()
    report = host.report()
    assert reason in line
    assert reason in cupti_gap(report)
    report.assert_silent()
    assert report["processes"][0]["launches"] == 300


def test_a_profiler_that_holds_it_keeps_it(host):
    text = f"    from gpu import *{SUBSCRIBE}    assert subscribe() == 0{LAUNCHES}"
    script = host.script(text + "    assert profiler.cuptiUnsubscribe(subscriber) == 0")
    result = host.run(PYTHON, script, GPUTRACE_CUPTI=1, status=0)
    assert "a profiler or debugger holds it" in result.stderr
    assert "a profiler or debugger holds it" in cupti_gap(host.report())


def test_a_forked_child_leaves_its_parents_subscription_alone(host):
    forking = "    import sys\n    if os.fork() == 0: sys.exit(0)\n    assert os.wait()[1] == 0\n"
    host.run(PYTHON, host.script(LAUNCHES + forking + LAUNCHES), GPUTRACE_CUPTI=STAND_IN, status=0)
    assert len(host.events("--kind", "kernel-run")) == 600


def test_an_injection_sees_calls_that_it_cannot_redirect_and_then_lets_go(host):
    script = host.script(STATIC_LOOP)
    process = host.start(PYTHON, script, preload=None)
    await_ready(host)
    assert host.tool("attach", "--inject", "--duration", 0.2, process.pid).returncode == 0
    assert host.events("--kind", "launch") == []

    for enough in (3, 6):
        tool = start_recording(host, process, "--cupti")
        enough += len(host.events("--kind", "kernel-run"))
        host.wait_until(lambda enough=enough: len(host.events("--kind", "kernel-run")) > enough)
        tool.terminate()
        assert host.finish(tool).returncode == 0
    launches = host.events("--kind", "launch")
    assert {(launch["kernel"], launch["device"], launch["location"]["line"]) for launch in launches} == {
        ("scale", 0, marked_line(SOURCES / "extension.cu", "at: extension"))
    }
    assert {wait["location"]["line"] for wait in host.events("--kind", "sync-stream")} == {
        marked_line(script, "at: wait")
    }
    assert {(call["api"], call["result"]) for call in host.events("--kind", "other")} == {("cuMemAlloc_v2", 2)}
    (host.folder / "stop").touch()
    result = host.finish(process)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_a_call_seen_by_both_a_wrapper_and_cupti_is_one_event(host):
    process = host.start(PYTHON, host.script(STATIC_LOOP.replace("extension_private", "extension")), preload=None)
    await_ready(host)
    tool = start_recording(host, process, "--cupti")
    host.wait_until(lambda: len(host.events("--kind", "launch")) > 10)
    tool.terminate()
    host.finish(tool)
    kinds = [event["kind"] for event in host.events("--kind", "launch,sync-stream")]
    assert "sync-stream" in kinds
    assert all(one != other for one, other in zip(kinds, kinds[1:]))


def test_a_copy_that_the_job_has_loaded_is_used(host):
    script = host.script(
        f"""
        import ctypes
        ctypes.CDLL("{link_real_library(host)}")
        from gpu import *
        allocate()
        print(len({{line.split()[-1] for line in open("/proc/self/maps") if "libcupti" in line}}))
        """
    )
    assert host.run(PYTHON, script, GPUTRACE_CUPTI=STAND_IN, status=0).stdout == "1\n"
    assert "it refused to start" in cupti_gap(host.report())
