"""What was recorded survives, and what was not is named."""

import os
import re

import pytest
from harness import PROGRAMS, PYTHON

AWKWARD = PROGRAMS / "awkward"
FAULTS = PROGRAMS / "faults_shared"


@pytest.mark.parametrize(
    ("rounds", "buffer", "launches"),
    [(1000, "256K", 3000), pytest.param(50, "32M", 300_000, marks=pytest.mark.matrix)],
)
def test_kills_lose_no_committed_event_and_tear_none(host, rounds, buffer, launches):
    result = host.run(PROGRAMS / "kill_storm", rounds, launches, GPUTRACE_BUFFER=buffer, status=0)
    done, wrapped = map(int, result.stdout.split())
    assert done == rounds
    assert wrapped > rounds // 10


@pytest.mark.parametrize("spooled", [False, True])
def test_64_processes_of_two_jobs_start_at_once(host, request, spooled):
    network = request.getfixturevalue("network") if spooled else None
    script = host.script("""
        from gpu import *
        start, go = os.pipe()
        for number in range(32):
            if os.fork() == 0:
                os.close(go), os.read(start, 1), allocate(int(os.environ["FIRST"]) + number), os._exit(0)
        open(os.environ["FIRST"], "w").close()
        while not (os.path.exists("100") and os.path.exists("200")):
            time.sleep(0.001)
        os.close(go)
        assert [os.wait()[1] for _ in range(32)] == [0] * 32
    """)
    options = {"GPUTRACE_BUFFER": "256K"} | (network.options if network else {})
    for job in [host.start(PYTHON, script, FIRST=first, machine="--gpu H100:90:80", **options) for first in (100, 200)]:
        result = host.finish(job)
        assert (result.returncode, result.stderr) == (0, "")
    folder = network.store if network else host.folder
    if network:
        network.wait_until_delivered()
    runs = host.report("--list", folder)["runs"]
    sizes = [sorted(e["bytes"] for e in host.events("--kind", "allocate", "--run", run["id"], folder)) for run in runs]
    assert sorted(sizes) == [list(range(100, 132)), list(range(200, 232))]
    assert len([name for name in os.listdir(folder) if name.endswith(".bin")]) == 64


def gap(report, kind):
    (message,) = [gap["message"] for gap in report["gaps"] if gap["kind"] == kind]
    return message


@pytest.mark.parametrize(("table", "scenario"), [("allocations",) * 2, ("handles",) * 2, ("events", "threads")])
def test_a_full_table_is_named(host, table, scenario):
    message = gap(host.diagnose(AWKWARD, f"many-{scenario}", GPUTRACE_BUFFER="256K", status=0), "dropped")
    assert re.search(rf"so \d+ {table} were not recorded", message)
    assert ("GPUTRACE_BUFFER" in message) == (table != "handles")


def test_too_many_captured_collectives_are_named(host):
    script = """
        w = world()
        cudart.cudaStreamBeginCapture(w.stream, 0)
        for _ in range(100_000):
            w.all_reduce()
    """
    assert host.finish(host.ranks(1, script)).returncode == 0
    report = host.report()
    assert "captured collectives" in gap(report, "dropped")
    assert report["verdict"] == "inconclusive"


def test_overwritten_exceptions_are_named(host):
    script = host.script("""
        import traceback
        from gpu import *
        def fail(number):
            raise ValueError(str(number) * 1000)
        allocate()
        for number in range(60):
            try:
                fail(number)
            except ValueError:
                traceback.format_exc(), time.sleep(0.025)
    """)
    report = host.diagnose(PYTHON, script, GPUTRACE_BUFFER="256K", status=0)
    lost = int(re.search(r"\d+", gap(report, "overwritten-exceptions")).group())
    assert 0 < len(host.events("--kind", "exception")) < 60 <= lost + len(host.events("--kind", "exception"))


@pytest.mark.parametrize("count", [20, 5000])
@pytest.mark.parametrize("action", ["report(number)", "extension('thrower').throw_and_catch()"])
def test_exceptions_above_the_rate_limit_are_named_and_the_fatal_one_is_kept(host, action, count):
    script = host.script(f"""
        import traceback
        from gpu import *
        kept = []
        def fail(number):
            raise ValueError(number)
        def report(number):
            try:
                fail(number)
            except ValueError as error:
                kept.append((error, traceback.format_exc()))
        allocate()
        for number in range({count}):
            {action}
        raise KeyError("the last straw")
    """)
    report = host.diagnose(PYTHON, script, status=1)
    report.first("unexplained-failure", "the last straw")
    assert ("skipped-exceptions" in report.gaps) == (count > 64)


@pytest.mark.parametrize(("count", "mask"), [(64, None), (72, None), (72, "70,71")])
def test_gpus_beyond_the_table_are_named_and_raise_no_alarm(host, count, mask):
    script = host.script("""
        from gpu import *
        count = ctypes.c_int()
        check(cudart.cudaGetDeviceCount(byref(count)))
        for device in (0, count.value - 1):
            check(cudart.cudaSetDevice(device))
            x = allocate()
            check(extension().scale_into(x, x))
            check(cudart.cudaDeviceSynchronize())
    """)
    variables = {"CUDA_VISIBLE_DEVICES": mask} if mask else {}
    report = host.diagnose(PYTHON, script, machine=f"--gpu A100:80:32:{count}", status=0, **variables)
    report.assert_silent()
    assert ("unlisted-gpus" in report.gaps) == (count > 64)


def test_an_ordinal_beyond_the_table_is_invalid_only_if_cuda_lacks_it(host):
    script = host.script("from gpu import *\ncheck(cudart.cudaSetDevice(72))")
    host.diagnose(PYTHON, script, machine="--gpu A100:80:32:72").first("invalid-ordinal", "sees 72 GPUs")
    script = host.script(
        "from gpu import *\ncheck(cudart.cudaSetDevice(0) or cudart.cudaDeviceEnablePeerAccess(70, 0))"
    )
    report = host.diagnose(PYTHON, script, machine="--gpu A100:80:32:70 --gpu H100:90:80:2", status=1)
    report.first("unexplained-failure", "cudaDeviceEnablePeerAccess")


def test_first_failures_beyond_the_table_are_counted(host):
    script = host.script("from gpu import *\nallocate()\n" + "cudart.cudaSetDevice(99)\n" * 520 + "allocate()")
    assert "8 lasting copies of first failures" in gap(host.diagnose(PYTHON, script, status=0), "dropped")


def test_links_under_each_name_that_the_writer_may_take_are_left_alone(host):
    (host.folder / "precious").write_text("mine")
    plant = f'ln -s absent trace.bin; ln -s precious "trace.$(hostname).$$.bin"; exec {FAULTS} healthy'
    assert host.run("bash", "-c", plant, status=0).stderr == ""
    assert ((host.folder / "precious").read_text(), (host.folder / "absent").exists()) == ("mine", False)
    assert [trace.is_symlink() for trace in host.traces()].count(True) == 2
    assert host.report(".")["processes"][0]["launches"] == 1


@pytest.mark.parametrize("output", ["public/link/", "public/link/sub/trace.bin", "public/link"])
def test_a_link_to_a_folder_is_followed_only_if_it_cannot_have_been_planted(host, output):
    public, private = host.folder / "public", host.folder / "private"
    public.mkdir(), private.mkdir(), public.chmod(0o777)
    (public / "link").symlink_to(private)
    # Only root can give a link away.
    if os.geteuid() == 0:
        os.lchown(public / "link", 4321, 4321)
        complaint = host.run(FAULTS, "healthy", GPUTRACE_OUTPUT=output, status=0).stderr
        assert list(private.iterdir()) == []
        assert "another user's link" in complaint or list(public.glob("link.*"))
        os.lchown(public / "link", 0, 0)
    assert host.run(FAULTS, "healthy", GPUTRACE_OUTPUT=output, status=0).stderr == ""
    assert len(list(private.rglob("trace.bin"))) == 1
