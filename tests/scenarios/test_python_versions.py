"""Call sites and exceptions on each supported CPython."""

import itertools
import subprocess

import pytest
from harness import CACHE, PYTHON, ROOT, SOURCES, marked_line

MINORS = range(9, 15)


@pytest.fixture(params=[None, *(pytest.param(minor, marks=pytest.mark.matrix) for minor in MINORS)])
def python(request):
    return CACHE / f"python3.{request.param}/bin/python" if request.param else PYTHON


@pytest.mark.matrix
@pytest.mark.parametrize("minor", MINORS)
@pytest.mark.parametrize(
    ("program", "table"),
    [
        ("python_offsets.c", "tracer/inspect/python_layout.hpp"),
        ("python_thread_offsets.c", "tools/attach/remote_python.cpp"),
    ],
    ids=["frames", "threads"],
)
def test_the_layout_tables_match_the_headers(tmp_path, minor, program, table):
    headers = CACHE / f"python3.{minor}/include/python3.{minor}"
    subprocess.run(["cc", f"-I{headers}", SOURCES / program, "-o", tmp_path / "offsets"], check=True)
    offsets = subprocess.check_output([tmp_path / "offsets"], text=True).split()
    assert f"{{{minor}, {', '.join(offsets)}}}" in (ROOT / table).read_text()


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
