"""The project's own code under AddressSanitizer, UBSan and ThreadSanitizer. tests/fuzz/run.py makes the builds."""

import subprocess

import pytest
from harness import BUILD, PROGRAMS, PYTHON, ROOT

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(3600)]
FUZZERS = sorted(path.stem.removeprefix("fuzz_") for path in (ROOT / "tests/fuzz").glob("fuzz_*.cpp"))


def passes(*command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def built(name):
    passes(PYTHON, ROOT / "tests/fuzz/run.py", "--build", name)
    return BUILD / "sanitized" / name


@pytest.mark.parametrize("fuzzer", FUZZERS)
def test_the_corpus_is_replayed_without_a_fault(fuzzer):
    assert "Executed committed/" in passes(PYTHON, ROOT / "tests/fuzz/run.py", fuzzer, "--minutes", "0")


def test_unit_tests_under_address_and_undefined_behaviour_sanitizers():
    assert "PASSED" in passes(built("address") / "tests/unit_tests", "--gtest_brief=1")


def test_shared_state_under_thread_sanitizer():
    assert "PASSED" in passes(built("thread") / "tests/race_tests", "--gtest_brief=1")


@pytest.fixture(scope="module")
def shim():
    """Undefined behaviour in it ends the job with SIGILL."""
    return built("shim") / "lib/libgputrace.so"


@pytest.mark.parametrize("runtime", ["shared", "static"])
@pytest.mark.parametrize(
    ("scenario", "rule"),
    [("other-gpu", "wrong-device-operand"), ("other-stream", "wrong-device-stream"), ("fill-up", "out-of-memory")]
    + [("late-mask", "mask-set-too-late"), ("fault-then-burst", "wrong-device-operand")],
)
def test_the_shim_under_ubsan_in_faulty_programs(host, shim, runtime, scenario, rule):
    result = host.run(PROGRAMS / f"faults_{runtime}", scenario, preload=shim, GPUTRACE_BUFFER="256K")
    assert (result.returncode >= 0, host.report()["findings"][0]["rule"]) == (True, rule)


@pytest.mark.parametrize("program", ["forms_shared", "forms_static", "forms_per_thread"])
def test_the_shim_under_ubsan_in_every_form_of_launch(host, shim, program):
    report = host.diagnose(PROGRAMS / program, preload=shim, status=0)
    assert report["processes"][0]["launches"] > 0


def test_the_shim_under_ubsan_with_python_and_nccl(host, shim):
    script = """
        w, sizes = world(), [1, 2]
        w.split(RANK % 2).all_gather(), w.broadcast(), w.all_reduce(11 if RANK == 2 else 10), w.wait()
        raise ValueError(sizes)
    """
    host.finish(host.ranks(3, script, preload=shim, machine="--mismatch finish"))
    report = host.report()
    assert (report["findings"][0]["rule"], report["findings"][0]["culprit_ranks"]) == ("collective-mismatch", [2])
    assert "SIGILL" not in str(report) and host.events("--kind", "exception")
