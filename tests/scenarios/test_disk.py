"""What traces take on disk is bounded, and what goes first is what is least useful."""

import os
import shutil
import time

import pytest
from harness import GPUTRACE, PROGRAMS, PYTHON

HELPER = PROGRAMS / "helper"
FAULTS = PROGRAMS / "faults_shared"
KIB, MIB = 1 << 10, 1 << 20


def on_disk(host):
    return sum(path.stat().st_blocks * 512 for path in host.folder.glob("*trace*"))


def runs(host):
    return [run["id"] for run in host.report("--list")["runs"]]


def run_as(host, name, *command, **variables):
    host.run(*command, GPUTRACE_RUN_ID=name, **variables)
    time.sleep(0.02)


def test_a_lone_probe_is_small_and_gets_its_report(host):
    report = host.diagnose(HELPER, "ask", 0, CUDA_VISIBLE_DEVICES="2,3", status=0)
    assert [trace.stat().st_size for trace in host.traces()] == [64 * KIB]
    assert (report["verdict"], report.gaps) == ("clean", [])
    assert report.of_rule("ordinal-remap")


def test_a_helper_leaves_a_file_only_if_it_has_something_to_tell(host):
    helpers = f"for _ in $(seq 20); do {HELPER} ask 0; done; {HELPER} ask 3; true"
    host.run("bash", "-c", f"{FAULTS} healthy; {helpers}", status=0)
    assert sorted(trace.stat().st_size for trace in host.traces()) == [64 * KIB, 32 * MIB]
    assert sorted(process["exit_code"] for process in host.report()["processes"]) == [0, 3]


def test_a_process_that_ends_gives_back_what_it_did_not_use(host):
    host.diagnose(FAULTS, "healthy", status=0).assert_silent()
    assert on_disk(host) < 512 * KIB


@pytest.mark.matrix
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("helper", ["ask 0", "ask 1", "allocate 0", "allocate 1"])
def test_ten_thousand_helpers(host, helper):
    job = host.start("bash", "-c", f"{FAULTS} healthy; for _ in $(seq 10000); do {HELPER} {helper}; done; true")
    assert job.wait(3000) == 0
    print(on_disk(host) / MIB, "MiB in", len(host.traces()), "files")
    assert on_disk(host) < 64 * MIB


def test_a_run_stays_within_its_limit_and_keeps_its_failure(host):
    helpers = f"for _ in $(seq 40); do {HELPER} allocate 0; done"
    result = host.run("bash", "-c", f"{FAULTS} other-gpu; {helpers}", GPUTRACE_LIMIT="2M", GPUTRACE_BUFFER="256K")
    assert (result.returncode, on_disk(host) <= 2 * MIB) == (0, True)
    report = host.report()
    report.first("wrong-device-operand")
    assert "removed-traces" in report.gaps


def test_live_processes_beyond_the_limit_get_shorter_traces_and_then_none(host):
    script = host.script("""
        from gpu import *
        open(f"ready{os.getpid()}", "w").close() if allocate() else None
        time.sleep(1000)
    """)
    job = host.start("bash", "-c", f"for _ in $(seq 8); do {PYTHON} {script} & done; wait", GPUTRACE_LIMIT="4M")
    host.wait_until(lambda: len(list(host.folder.glob("ready*"))) == 8)
    assert on_disk(host) <= 4 * MIB
    assert "shrunk" in host.report().gaps
    assert "GPUTRACE_LIMIT" in job.log.with_suffix(".err").read_text()


def test_the_last_free_space_is_left_to_the_job(host):
    (host.folder / "small").mkdir()
    script = host.script("""
        from gpu import *
        for _ in range(12):
            ready, done = os.pipe()
            if os.fork() == 0:
                allocate(), os.write(done, b"."), time.sleep(1000)
            os.read(ready, 1)
        print(len(os.listdir("small")), open("small/checkpoint", "wb").write(bytes(9 << 20)))
    """)
    mount = f"mount -t tmpfs -o size=40m none small && exec {PYTHON} {script}"
    result = host.run("unshare", "-rm", "sh", "-c", mount, GPUTRACE_OUTPUT="small/", status=0)
    traces, written = map(int, result.stdout.split())
    assert (traces >= 6, written) == (True, 9 * MIB)


def test_a_file_that_a_killed_process_left_half_made_is_removed(host):
    half_made = host.folder / f".trace.{os.uname().nodename}.99.00c0de.bin"
    half_made.write_bytes(bytes(64 * KIB))
    (host.folder / ".trace.mine.bin").touch()
    host.run(FAULTS, "healthy", status=0)
    assert [path.name for path in host.folder.glob(".*trace*")] == [".trace.mine.bin"]


def test_healthy_runs_failed_runs_and_probes_are_counted_apart(host):
    run_as(host, "failed", FAULTS, "other-gpu", GPUTRACE_KEEP=1)
    for number in range(3):
        run_as(host, f"healthy{number}", FAULTS, "healthy", GPUTRACE_KEEP=1)
    for number in range(3):
        run_as(host, f"probe{number}", HELPER, "ask", 0, GPUTRACE_KEEP=1)
    assert runs(host) == ["probe2", "probe1", "healthy2", "failed"]


def test_a_plain_report_passes_over_probes(host):
    run_as(host, "failed", FAULTS, "other-gpu")
    for number in range(5):
        run_as(host, f"probe{number}", HELPER, "ask", 0)
    report = host.report()
    report.first("wrong-device-operand")
    assert any("--run probe4" in gap["message"] for gap in report["gaps"])
    host.report("--run", "probe4").assert_silent()
    shutil.copy(host.folder / "trace.bin", host.folder / "trace.saved.bin")
    assert host.report("trace.saved.bin")["run"]["id"] == "probe4"


def test_a_probe_that_finds_no_gpu_hides_a_healthy_run_but_not_a_failed_one(host):
    for scenario, shown in ("healthy", "probe"), ("other-gpu", "job"):
        run_as(host, f"job-{scenario}", FAULTS, scenario)
        run_as(host, f"probe-{scenario}", FAULTS, "fall-back", CUDA_VISIBLE_DEVICES="-1")
        assert host.report()["run"]["id"] == f"{shown}-{scenario}"


def test_a_job_array_keeps_its_failed_tasks(host):
    for task in range(10):
        slurm = {"SLURM_JOB_ID": 100 + task, "SLURM_ARRAY_JOB_ID": 100, "SLURM_ARRAY_TASK_ID": task}
        run_as(host, f"task{task}", FAULTS, "healthy" if task % 2 else "other-gpu", GPUTRACE_KEEP=1, **slurm)
    assert runs(host) == ["task9", "task8", "task7", "task6", "task4", "task2", "task0"]


@pytest.mark.parametrize("value", ["true", "Yes", " 1\r", '"on"'])
def test_switches_as_people_write_them(host, value):
    assert host.run(FAULTS, "healthy", GPUTRACE_DISABLE=value, status=0).stderr == ""
    assert host.traces() == []


@pytest.mark.parametrize(("value", "mebibytes"), [("64Mi", 64), ("0.5G", 512), ("1.5 MB", 1.5), ("'2m'", 2)])
def test_sizes_as_people_write_them(host, value, mebibytes):
    assert host.run(FAULTS, "healthy", GPUTRACE_BUFFER=value, status=0).stderr == ""
    assert (host.folder / "trace.bin").stat().st_size == mebibytes * MIB


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(host):
    home = host.folder / "home"
    result = host.run(GPUTRACE, "run", FAULTS, "other-gpu", preload=None, HOME=home, GPUTRACE_OUTPUT="~/traces/")
    assert "error[wrong-device-operand]" in result.stderr
    assert ((home / "traces/trace.bin").exists(), (host.folder / "~").exists()) == (True, False)
