"""Call sites and exceptions on each supported CPython."""

import itertools
import json
import subprocess

import pytest
from harness import CACHE, PROGRAMS, PYTHON, SOURCES, marked_line

FREE_THREADED = ["3.13t", "3.14t"]
VERSIONS = [*(f"3.{minor}" for minor in range(9, 16)), *FREE_THREADED]


@pytest.fixture(params=[None, *(pytest.param(version, marks=pytest.mark.matrix) for version in VERSIONS)])
def python(request):
    return CACHE / f"python{request.param}/bin/python" if request.param else PYTHON


PRINT_LAYOUT = """
import ctypes, sys
ctypes.CDLL(sys.argv[1]).print_layout(sys.version_info.minor, ctypes.pythonapi._PyRuntime)
"""


@pytest.mark.matrix
@pytest.mark.parametrize("version", VERSIONS)
def test_the_layout_matches_the_headers(tmp_path, version):
    folder = CACHE / f"python{version}"
    build = ["cc", f"-I{folder}/include/python{version}", SOURCES / "python_offsets.c", "-o", tmp_path / "offsets"]
    subprocess.run(build, check=True)
    used = subprocess.check_output([folder / "bin/python", "-c", PRINT_LAYOUT, PROGRAMS / "libpython_layout.so"])
    assert used == subprocess.check_output([tmp_path / "offsets"])


def test_attach_reads_each_threads_line(host, python):
    script = host.script("""
        import pathlib, threading, time, gpu
        def doze(ready):
            ready.wait()
            time.sleep(600)  # at: doze
        gpu.allocate()
        ready = threading.Barrier(3, action=pathlib.Path("ready").touch)
        for _ in range(2):
            threading.Thread(target=doze, args=(ready,)).start()
        doze(ready)
    """)
    job = host.start(python, script, preload=None)
    host.wait_until((host.folder / "ready").exists)

    def threads_at_the_line():
        stacks = json.loads(host.tool("attach", "--format", "json", job.pid).stdout)["stacks"]
        place = {"file": str(script), "line": marked_line(script, "at: doze"), "function": "doze", "language": "python"}
        return sum(stack["threads"] for stack in stacks if place in stack["frames"])

    assert any(threads_at_the_line() == 3 for _ in range(10))


@pytest.mark.matrix
@pytest.mark.parametrize("version", FREE_THREADED)
def test_threads_without_a_gil_keep_their_lines_while_they_change_each_others_variables(host, version):
    script = host.script("""
        import sys, threading, time, traceback
        from gpu import byref, c_void_p, cudart
        class Holder: pass
        items, table, holder, end = [], {}, Holder(), time.monotonic() + 4
        def churn():
            global replaced
            while time.monotonic() < end:
                items[:] = [Holder() for _ in range(40)]
                table.clear(), table.update({str(key): Holder() for key in range(40)})
                holder.part = replaced = [Holder()]
        def fail():
            raise ValueError(len([items, table, holder, replaced]))  # fault
        def report():
            while time.monotonic() < end:
                try: fail()
                except ValueError: traceback.format_exc()
        def call():
            for _ in range(50):
                cudart.cudaMalloc(byref(c_void_p()), 1)  # at: one
                cudart.cudaMalloc(byref(c_void_p()), 2)  # at: two
        replaced = None
        call()
        threads = [threading.Thread(target=work) for work in (churn, churn, report, report, *[call] * 20)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        assert not sys._is_gil_enabled()
    """)
    host.run(CACHE / f"python{version}/bin/python", script, status=0, PYTHONMALLOC="mimalloc_debug")
    lines = {(event["bytes"], event["location"]["line"]) for event in host.events("--kind", "allocate")}
    assert lines == {(1, marked_line(script, "at: one")), (2, marked_line(script, "at: two"))}
    raised_at = {event["location"]["line"] for event in host.events("--kind", "exception")}
    assert raised_at == {marked_line(script, "# fault")}


def test_call_sites(host, python):
    script = host.script(
        """
        import threading
        from gpu import byref, c_void_p, cudart, os
        os.environ["CUDA_VISIBLE_DEVICES"] = "1,2"  # at: mask
        cudart.cudaSetDevice(1)  # at: select
        def größe(size):
            yield cudart.cudaMalloc(byref(c_void_p()), size)  # at: generator
        class Worker:
            def __init__(self):
                cudart.cudaMalloc(byref(c_void_p()), 2)  # at: thread
        list(größe(1))
        thread = threading.Thread(target=Worker)
        thread.start(), thread.join()
        for number in range(3, 40):
            exec(compile("\\n" * number + f"cudart.cudaMalloc(byref(c_void_p()), {number})", "made.py", "exec"))
        """,
        name="tâche.py",
    )
    host.run(python, script, status=0)
    places = {(event["kind"], event.get("bytes")): event["location"] for event in host.events()}
    marks = {"mask-change": "mask", "start": "select", "select-device": "select"}
    for kind, mark in marks.items():
        assert places[kind, None] == {"file": str(script), "line": marked_line(script, mark), "function": "<module>"}
    assert places["allocate", 1] == {"file": str(script), "line": marked_line(script, "generator"), "function": "größe"}
    assert places["allocate", 2]["line"] == marked_line(script, "at: thread")
    # Code objects that reuse one another's addresses keep their own lines.
    assert [places["allocate", number]["line"] for number in range(3, 40)] == list(range(4, 41))


FAILING = """
    import threading, traceback, gpu
    gpu.allocate()
    def fail(rows, sizes):
        raise ValueError("no good")  # fault
"""
ENDINGS = {
    "uncaught": "fail(7, (2, 3))",
    "in a thread": "threading.Thread(target=fail, args=(7, (2, 3))).start()",
    "reported": "try: fail(7, (2, 3))\n    except ValueError: traceback.print_exc(); raise SystemExit(3)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_exceptions_are_recorded_and_left_as_they_were(host, python, ending):
    script = host.script(f"{FAILING}    {ENDINGS[ending]}\n")
    plain, traced = host.run(python, script, preload=None), host.run(python, script)
    assert (traced.returncode, traced.stderr) == (plain.returncode, plain.stderr)
    host.report().first("unexplained-failure", "ValueError: no good", line=marked_line(script, "# fault"))
    values = {value["name"]: value["value"] for value in host.events("--kind", "exception")[-1]["values"]}
    if any(version in str(python) for version in FREE_THREADED):
        assert values == {}
    else:
        assert (values["rows"], values["sizes"]) == ("7", "[2, 3]")


def test_lifetimes_are_unchanged_and_no_user_code_runs(host, python):
    script = host.script("""
        import gc, traceback, gpu
        gpu.allocate()
        gc.disable()
        class Noisy:
            def __del__(self): print("freed")
            def __getattribute__(self, name): print("asked for", name)
            def __str__(self): print("printed"); return ""
        def fail(kept):
            raise ValueError(kept)
        def attempt():
            held = Noisy()
            try:
                fail(held)
            except ValueError as error:
                traceback.extract_tb(error.__traceback__)
            del held
            print("after")
        attempt()
    """)
    assert host.run(python, script, status=0).stdout == "freed\nafter\n"
    assert host.events("--kind", "exception")[0]["type"] == "ValueError"
    host.report().assert_silent()


@pytest.mark.parametrize("difference", ["thread", "message", "type", "line"])
def test_exceptions_that_reuse_an_address_are_each_recorded_once(host, python, difference):
    script = host.script("""
        import sys, threading, time, traceback, gpu
        def fail(difference, number):
            kind = (ValueError, TypeError)[number % 2 if difference == "type" else 0]
            if difference == "line" and number % 2:
                raise kind(0)
            raise kind(number if difference == "message" else 0)
        def report(*arguments):
            try:
                fail(*arguments)
            except Exception:
                traceback.format_exc()
        gpu.allocate()
        began = time.monotonic()
        for number in range(40):
            if sys.argv[1] == "thread":
                thread = threading.Thread(target=report, args=("thread", number))
                thread.start(), thread.join()
            else:
                report(sys.argv[1], number)
        print(time.monotonic() - began)
    """)
    seconds = float(host.run(python, script, difference, status=0).stdout)
    recorded = [
        (event["thread"], event["message"], event["type"], event["location"])
        for event in host.events("--kind", "exception")
    ]
    assert len(list(itertools.groupby(recorded))) == 40
    # The shim records an exception again if it is still being formatted 20 ms later, as on a busy machine.
    assert len(recorded) - 40 <= seconds / 0.02 + 1


@pytest.mark.parametrize("handled", ["ValueError(77)", "ValueError('size')", "KeyError('size')"])
@pytest.mark.parametrize(
    ("wrapping", "culprit"),
    [("seen[0]", "handled"), ("repr(seen[1])", "handled"), ("'ValueError: 778 is no size'", "fatal")],
)
def test_a_short_message_is_the_cause_only_if_the_fatal_one_quotes_it(host, handled, wrapping, culprit):
    script = host.script(f"""
        import threading, traceback, gpu
        seen = []
        def fail():
            raise {handled}  # handled
        def work():
            try:
                fail()
            except Exception as error:
                seen.extend([traceback.format_exc(), error])
        gpu.allocate()
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        raise RuntimeError("stopped: " + {wrapping})  # fatal
    """)
    host.diagnose(PYTHON, script, status=1).first("unexplained-failure", line=marked_line(script, f"# {culprit}"))


def test_exceptions_as_control_flow_leave_nothing(host, python):
    script = host.script("import gpu\ngpu.allocate()\nfor i in range(100000):\n try: {}[i]\n except KeyError: pass")
    host.diagnose(python, script, status=0).assert_silent()
    assert host.events("--kind", "exception") == []


@pytest.mark.parametrize("options", [[], ["-X", "dev"]])
def test_a_rank_that_fails_before_cuda_gets_a_small_trace(host, python, options):
    script = host.script("import ctypes\nimport absent")
    host.run(python, *options, script, status=1)
    assert host.traces() == []
    host.diagnose(python, *options, script, status=1, RANK=1, WORLD_SIZE=2).first("dead-rank", "absent", line=2)
    assert host.traces()[0].stat().st_size < 1 << 20


def test_a_ranks_exit_status_is_not_put_down_to_an_exception_that_it_got_past(host, python):
    script = host.script("""
        import traceback, types, gpu
        try: 1 / 0
        except ZeroDivisionError: traceback.format_exc()
        gpu.allocate()
        raise SystemExit("bad arguments")
    """)
    report = host.diagnose(python, script, status=1, RANK=0, WORLD_SIZE=1)
    assert report.first("unexplained-failure")["summary"] == "the process exited with status 1"
    assert [event["type"] for event in host.events("--kind", "exception")] == ["ZeroDivisionError"]
