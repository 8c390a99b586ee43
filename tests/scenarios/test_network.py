"""Traces that are bound for a network file system."""

import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import CACHE, GPUTRACE, PROGRAMS, PYTHON, SHIM, descendants

FAULTS = PROGRAMS / "faults_shared"
ERROR, PUBLISHED, DESTINATION = 1040, 1044, 1056  # Where these fields of the SpoolNote lie in a spool file.
pytestmark = pytest.mark.usefixtures("network")

# Makes as many allocations as each line of its input says.
ON_DEMAND = """
    from gpu import *
    count = 0
    for line in open("orders"):
        for _ in range(int(line)):
            count += 1
            cudart.cudaFree(allocate(count))
        print(count, flush=True)
"""


class Job:
    def __init__(self, host, network, **options):
        self.host = host
        os.mkfifo(host.folder / "orders")
        self.process = host.start(PYTHON, host.script(ON_DEMAND), **network.options, **options)
        self.orders = os.open(host.folder / "orders", os.O_RDWR)
        self.count = 0

    def allocate(self, count):
        self.count += count
        os.write(self.orders, f"{count}\n".encode())
        output = self.process.log.with_suffix(".out")
        self.host.wait_until(lambda: output.read_text().endswith(f"{self.count}\n"))

    def end(self):
        os.close(self.orders)
        return self.host.finish(self.process)

    def kill(self):
        self.process.kill()
        self.end()


def sizes(events):
    return [event["bytes"] for event in events if event["kind"] == "allocate"]


def wait_for_copy(host, network, count):
    host.wait_until(lambda: network.copies() and sizes(network.events_elsewhere()) == list(range(1, count + 1)), 0.2)


def test_a_copy_gives_the_same_report_as_a_local_trace(host, network):
    script = "w = world()\nw.all_reduce(11 if RANK == 1 else 10)\nw.wait()"
    assert host.finish(host.ranks(3, script, machine="--mismatch finish", **network.options)).stderr == ""
    network.wait_until_delivered()
    report = network.report_elsewhere()
    report.first("collective-mismatch", culprits=[1], line=3)
    assert ([process["exit_code"] for process in report["processes"]], report.gaps) == ([0] * 3, [])
    assert host.report(network.folder / "trace.bin").first("collective-mismatch")["location"]["source"]
    assert host.tool("pack", network.folder, "-o", "all.pack").returncode == 0
    host.report("all.pack").first("collective-mismatch", culprits=[1], line=3)
    assert [copy.stat().st_mode & 0o777 for copy in network.store.iterdir()] == [0o600] * 3


def test_a_stall_holds_up_no_start_fork_kill_wait_or_exit(host, network):
    """The folder is reached through a link, and the job's output is a pipe that all must let go of."""
    (host.folder / "link").symlink_to(network.folder)
    script = host.script("""
        from gpu import *
        ready, tell = os.pipe()
        if (child := os.fork()) == 0:
            allocate(1), os.write(tell, b"!"), time.sleep(1000)
        os.read(ready, 1), os.kill(child, 9), os.wait(), allocate(2)
        print("done")
    """)
    network.stall()
    options = network.options | {"GPUTRACE_OUTPUT": "absent/../link/" if network.server else "link/"}
    process = host.start(PYTHON, script, output=subprocess.PIPE, **options)
    assert (process.communicate(timeout=200)[0], host.finish(process).stderr) == (b"done\n", "")
    assert sizes(host.events(network.spool)) == [1, 2]
    network.resume()
    network.wait_until_delivered()
    assert sizes(network.events_elsewhere()) == [1, 2]
    endings = {(process["exit_code"], process["signal"]) for process in network.report_elsewhere()["processes"]}
    assert endings == {(0, None), (None, signal.SIGKILL)}


def test_a_job_whose_working_folder_stalls_goes_on_and_so_do_readers_of_other_traces(host, network):
    os.mkfifo(host.folder / "go")
    job = f'cd "{network.folder}"; echo >{host.folder}/go; read <{host.folder}/go; exec {FAULTS} healthy'
    process = host.start("bash", "-c", job, **network.options | {"GPUTRACE_OUTPUT": ""})
    (host.folder / "go").read_text()
    network.stall()
    (host.folder / "go").write_text("\n")
    assert host.finish(process).returncode == 0
    host.diagnose(FAULTS, "healthy", status=0).assert_silent()
    network.resume()
    network.wait_until_delivered()
    assert network.report_elsewhere()["processes"][0]["launches"] == 1


def test_a_stall_in_the_middle_loses_nothing(host, network):
    job = Job(host, network)
    job.allocate(10)
    wait_for_copy(host, network, 10)
    network.stall()
    job.allocate(6000)
    assert job.end().returncode == 0
    network.resume()
    network.wait_until_delivered()
    assert sizes(network.events_elsewhere()) == list(range(1, 6011))
    assert network.report_elsewhere().gaps == []


def test_another_host_follows_the_job_and_learns_of_its_death(host, network):
    job = Job(host, network)
    job.allocate(3000)
    wait_for_copy(host, network, 3000)
    host.wait_until(lambda: network.report_elsewhere()["processes"][0]["state"] == "running")
    assert descendants(job.process.pid) == []
    (copier,) = host.wait_until(lambda: len(found := network.copiers()) == 1 and found)

    def header():
        with open(network.copies()[0], "rb") as copy:
            return copy.read(1024)

    before = network.bytes_written_by(copier)
    job.allocate(1)
    wait_for_copy(host, network, 3001)
    # The header's page is renewed each time; all else that changed is a few pages, of the hundred in use.
    renewed = header()
    host.wait_until(lambda: header() != renewed)
    assert 0 < network.bytes_written_by(copier) - before < 160 << 10

    job.allocate(5)
    job.kill()
    network.wait_until_delivered()
    assert sizes(network.events_elsewhere()) == list(range(1, 3007))
    assert network.report_elsewhere()["processes"][0]["state"] == "killed"


def test_a_hang_is_diagnosed_from_another_host(host, network):
    script = "w = world()\nw.all_reduce()\nif RANK == 1: time.sleep(1000)\nw.all_reduce()\nw.wait()"
    host.ranks(2, script, **network.options)
    host.wait_until(lambda: len(network.copies()) == 2)
    report = host.wait_until(lambda: (report := network.report_elsewhere()).problems and report, 0.5)
    report.first("missing-rank", culprits=[1], severity="warning")


@pytest.mark.parametrize("buffer", ["256K", "1M"])
def test_a_reader_elsewhere_sees_no_torn_event_and_no_hole_in_a_flood(host, network, buffer):
    process = host.start(FAULTS, "flood", GPUTRACE_BUFFER=buffer, output=subprocess.DEVNULL, **network.options)
    host.wait_until(network.copies)
    newest = set()

    def check():
        launches = network.events_elsewhere("--kind", "launch")
        assert all(launch["shared_bytes"] == launch["grid"][0] % 4096 for launch in launches)
        for thread in (1, 2):
            numbers = [launch["grid"][0] for launch in launches if launch["block"][0] == thread]
            # The first launch is kept apart, as is a chunk that its thread was still writing to.
            assert numbers == sorted(set(numbers))
            assert sum(later != earlier + 1 for earlier, later in itertools.pairwise(numbers)) <= 3
        newest.add(max((launch["grid"][0] for launch in launches), default=0))
        return len(newest) > 2

    host.wait_until(check, pause=0)
    process.kill()
    host.finish(process)
    original = host.events("--kind", "launch", network.folder)
    network.wait_until_delivered()
    assert [launch["grid"] for launch in network.events_elsewhere("--kind", "launch")] == [
        launch["grid"] for launch in original
    ]
    assert "damaged" not in network.report_elsewhere().gaps


def test_when_the_copier_is_killed_too_the_node_still_has_everything(host, network):
    job = Job(host, network)
    job.allocate(2)
    wait_for_copy(host, network, 2)
    network.kill_copiers()
    job.allocate(3)
    job.kill()
    assert sizes(network.events_elsewhere()) == [1, 2]
    assert sizes(host.events(network.folder / "trace.bin")) == [1, 2, 3, 4, 5]
    assert host.report(network.folder)["processes"][0]["state"] == "killed"

    # The next job on the node delivers it, and a trace of which nothing had arrived is found as well.
    (leftover,) = network.spooled()
    saved = leftover.read_bytes()
    host.run(FAULTS, "healthy", status=0, **network.options | {"GPUTRACE_OUTPUT": f"{network.folder}/next/"})
    network.wait_until_delivered()
    assert sizes(network.events_elsewhere()) == [1, 2, 3, 4, 5]
    leftover.write_bytes(saved[:PUBLISHED] + bytes(4) + saved[PUBLISHED + 4 :])
    network.copies()[0].unlink()
    assert sizes(host.events(network.folder / "trace.bin")) == [1, 2, 3, 4, 5]


def test_a_copy_that_was_removed_does_not_come_back(host, network):
    job = Job(host, network)
    job.allocate(2)
    wait_for_copy(host, network, 2)
    network.kill_copiers()
    job.kill()
    network.copies()[0].unlink()
    host.run(FAULTS, "healthy", status=0, **network.options)
    network.wait_until_delivered()
    assert len(list(network.store.iterdir())) == 1


def test_what_cannot_be_delivered_costs_one_line_and_does_not_pile_up(host, network):
    job = Job(host, network, GPUTRACE_BUFFER="256K")
    (network.control / "refuse").touch()
    job.allocate(2)
    network.kill_copiers()
    job.kill()
    (leftover,) = network.spooled()
    content = bytearray(leftover.read_bytes())
    content[PUBLISHED : PUBLISHED + 4] = bytes(4)
    content[DESTINATION : DESTINATION + 14] = b"/proc/absent/\0"
    for number in range(40):
        (network.spool / f"trace.{number}.0.bin").write_bytes(content)
    leftover.unlink()

    script = host.script(f"""
        import glob, struct
        from gpu import *
        allocate(1)
        (spool,) = glob.glob(f"local/*/trace.{{os.getpid()}}.????????????????.bin")
        while struct.unpack_from("iI", open(spool, "rb").read(2048), {ERROR}) == (0, 0):
            time.sleep(0.01)
    """)
    result = host.run(PYTHON, script, status=0, **network.options)
    host.wait_until(lambda: not network.copiers())
    assert len(network.spooled()) in (32, 33)
    if network.server:
        (line,) = result.stderr.splitlines()
        assert "Read-only file system. It stays in " in line
        assert sizes(host.events(line.rpartition(" ")[2], "--run", host.report(network.folder)["run"]["id"])) == [1]


def test_old_runs_are_removed_there_too(host, network):
    for number in range(3):
        host.run(FAULTS, "healthy", GPUTRACE_KEEP=1, GPUTRACE_RUN_ID=f"run{number}", **network.options)
        network.wait_until_delivered()
    assert [run["id"] for run in host.report("--list", network.folder)["runs"]] == ["run2", "run1"]


def test_gputrace_run_records_the_signal(host, network):
    script = host.script("from gpu import *\nallocate()\nos.kill(os.getpid(), 9)")
    options = network.options | {"preload": network.options.get("preload")}
    assert "SIGKILL" in host.run(GPUTRACE, "run", PYTHON, script, status=-9, **options).stderr
    network.wait_until_delivered()
    assert signal.SIGKILL in [process["signal"] for process in network.report_elsewhere()["processes"]]


def test_a_stall_does_not_hold_up_a_gputrace_run_that_has_nothing_to_report(host, network):
    network.stall()
    options = network.options | {"preload": network.options.get("preload"), "RANK": 1, "WORLD_SIZE": 2}
    host.run(GPUTRACE, "run", FAULTS, "healthy", status=0, **options)
    network.resume()
    network.wait_until_delivered()
    assert network.report_elsewhere()["processes"][0]["launches"] == 1


@pytest.mark.matrix
def test_the_copier_runs_on_the_jobs_own_glibc_2_28(host, network):
    libraries, python = CACHE / "glibc2.28/x86_64-conda-linux-gnu/sysroot/lib64", CACHE / "python3.12"
    search = f"{libraries}:{python}/lib:{CACHE}/cuda12/packages/nvidia/cuda_runtime/lib"
    script = host.script("import ctypes\nassert ctypes.CDLL('libcudart.so.12').cudaSetDevice(0) == 0")
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", search, python / "bin/python", script]
    options = network.options | {"preload": None, "LD_PRELOAD": network.options.get("preload", SHIM)}
    host.run(*command, machine=None, status=1, **options)
    network.wait_until_delivered()
    network.report_elsewhere().first("driver-too-old", line=2)


@pytest.mark.parametrize("trouble", ["planted link", "open to all", "absent"])
def test_an_unsafe_spool_folder_is_not_used(host, network, trouble):
    if trouble == "planted link":
        network.spool.symlink_to(network.control)
    elif trouble == "open to all":
        network.spool.mkdir()
        network.spool.chmod(0o777)
    else:
        network.local.rmdir()
    (line,) = host.run(FAULTS, "healthy", status=0, **network.options).stderr.splitlines()
    assert "Set GPUTRACE_SPOOL" in line
    assert list(host.folder.rglob("*.bin")) == []


def test_a_file_system_without_shared_mappings_and_the_default_spool(host):
    del host.environment["GPUTRACE_SPOOL"]
    script = host.script("""
        from gpu import *
        allocate(5)
        print(*{line.split()[5] for line in open("/proc/self/maps") if line.endswith(".bin\\n")})
    """)
    preload = f"{SHIM}:{PROGRAMS}/libno_shared_mappings.so"
    result = host.run(PYTHON, script, preload=preload, NO_SHARED_MAPPINGS=host.folder, status=0)
    spool_file = Path(result.stdout.strip())
    assert (result.stderr, spool_file.parent.name) == ("", f"gputrace-{os.geteuid()}")
    host.wait_until(lambda: not spool_file.exists())
    assert sizes(host.events()) == [5]


def test_attach_finds_all_ranks_of_a_spooled_job(host, network):
    script = "w = world()\nif RANK == 1: open('ready', 'w').close(); time.sleep(99)\nw.all_reduce(10)\nw.wait()"
    launcher = host.ranks(3, script, **network.options)
    host.wait_until((host.folder / "ready").exists)

    def names_the_rank():
        report = json.loads(host.tool("attach", launcher.pid, "--format", "json").stdout)
        return [(found["rule"], found["culprit_ranks"]) for found in report["findings"][:1]] == [("missing-rank", [1])]

    host.wait_until(names_the_rank, 1)
