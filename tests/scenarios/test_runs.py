"""Which processes form a run, and which attempt each belongs to."""

import json
import signal
import struct
import textwrap

import pytest
from harness import GPUTRACE, PYTHON, SHIM, SOURCES, descendants

LAUNCH = SOURCES / "python/launch.py"
# Each start of a job gets its own TURN, so that it does not find an earlier start's NCCL id.
PRELUDE = """
import signal, subprocess, sys
from pathlib import Path
from gpu import *
TURN = os.environ.get("TURN", "")
def shared_id(name, makes_it):
    if makes_it and not os.path.exists(name):
        check(nccl.ncclGetUniqueId(byref(made := UniqueId())))
        Path(name + ".new").write_bytes(bytes(made))
        os.rename(name + ".new", name)
    wait_for(name)
    return UniqueId.from_buffer_copy(Path(name).read_bytes())
def join(name, size=SIZE, rank=RANK):
    check(cudart.cudaSetDevice(int(os.environ.get("FIRST_GPU", 0)) + RANK))
    stream = handle(cudart.cudaStreamCreate)
    joined = Communicator(handle(nccl.ncclCommInitRank, size, shared_id(f"{name}{TURN}.id", rank == 0), rank), stream)
    joined.all_reduce(), joined.wait()
    return joined
def mark(name):
    open(name, "w").close()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
STEP = "join('world')"
PROBE = "import gpu; gpu.allocate()"


def program(host, text, name="job.py"):
    return host.script(PRELUDE + textwrap.dedent(text), name)


def launch(host, size, script, **options):
    return host.start(PYTHON, LAUNCH, size, PYTHON, script, **options)


def runs(host, *paths):
    """The number of processes and the attempts of each run, newest first."""
    return [(run["processes"], run["attempts"]) for run in host.report("--list", *paths)["runs"]]


def pids(host, *arguments):
    return {process["pid"] for process in host.report(*arguments)["processes"]}


def sizes_allocated(host, *arguments):
    """Tests mark a process by a small allocation."""
    return sorted(event["bytes"] for event in host.events("--kind", "allocate", *arguments) if 0 < event["bytes"] < 99)


def test_jobs_that_share_a_later_communicator_are_one_run(host):
    script = program(
        host,
        """
        role = os.environ["ROLE"]
        join(role)
        if RANK == 0:
            join("weights", 2, int(role == "server"))
        """,
    )
    machine = f"--state {host.folder}/state"
    jobs = [
        launch(host, 2, script, machine=machine, ROLE=role, FIRST_GPU=first, GPUTRACE_OUTPUT=f"{role}/")
        for role, first in [("trainer", 0), ("server", 2)]
    ]
    assert [host.finish(job).returncode for job in jobs] == [0, 0]
    assert runs(host, "trainer", "server") == [(4, [0])]
    for role in ("trainer", "server"):
        assert host.tool("pack", role, "-o", f"{role}.pack").returncode == 0
    assert runs(host, "trainer.pack", "server.pack") == [(4, [0])]


@pytest.mark.parametrize(("variables", "expected"), [({}, [(2, [0])] * 2), ({"GPUTRACE_RUN_ID": "job"}, [(4, [0])])])
def test_worlds_that_run_side_by_side(host, variables, expected):
    script = program(host, "join('world'), mark(f'ready{TURN}{RANK}'), wait_for('end')")
    jobs = []
    for turn in "ab":
        jobs.append(launch(host, 2, script, TURN=turn, **variables))
        host.wait_until(lambda turn=turn: len(list(host.folder.glob(f"ready{turn}*"))) == 2)
    assert runs(host) == expected
    (host.folder / "end").touch()
    assert [host.finish(job).returncode for job in jobs] == [0, 0]
    assert runs(host) == expected


def test_a_fixed_nccl_address_does_not_join_runs(host):
    script = program(host, STEP)
    for _ in range(2):
        # The second start finds the first one's id, which is what NCCL_COMM_ID brings about.
        assert host.finish(launch(host, 1, script, NCCL_COMM_ID="127.0.0.1:1")).returncode == 0
    assert runs(host) == [(1, [0])] * 2


@pytest.mark.parametrize("exported", ["RANK=0", "RANK=0 WORLD_SIZE=2"])
def test_a_rank_that_is_exported_in_the_shell_joins_no_runs(host, exported):
    command = f"{GPUTRACE} run {PYTHON} -c '{PROBE}'"
    host.run("bash", "-c", f"export {exported}; {command}; {command}; true", preload=None, status=0)
    assert runs(host) == [(1, [0])] * 2


@pytest.mark.parametrize("last", ["& wait", "; true"])
def test_ranks_that_a_shell_starts_one_by_one_are_one_run(host, last):
    script = program(host, "allocate(), mark(os.environ['RANK']), wait_for('0'), wait_for('1')")
    command = f"WORLD_SIZE=2 {GPUTRACE} run {PYTHON} {script}"
    host.run("bash", "-c", f"RANK=1 {command} & RANK=0 {command} {last}; wait", preload=None, status=0)
    assert runs(host) == [(2, [0])]


def test_a_parent_that_only_mentions_the_shim_joins_no_runs(host):
    command = f"LD_PRELOAD=$MY_SHIM {PYTHON} -c '{PROBE}'"
    host.run("bash", "-c", f"{command}; {command}; true", preload=None, status=0, MY_SHIM=SHIM)
    assert runs(host) == [(1, [0])] * 2


def test_a_script_that_launches_twice_does_not_mix_the_two(host):
    script = program(host, "join('world'), allocate(int(TURN))")
    command = f"{PYTHON} {LAUNCH} 2 {PYTHON} {script}"
    host.run("bash", "-c", f"TURN=1 {command}; TURN=2 {command}; true", status=0)
    assert runs(host) == [(4, [0, 1])]
    assert [sizes_allocated(host, "--attempt", attempt) for attempt in (0, 1)] == [[1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("first", "second", "size"),
    [
        ({}, {}, 2),
        ({"MASTER_ADDR": "a", "MASTER_PORT": 1}, {"MASTER_ADDR": "a", "MASTER_PORT": 2}, 3),
        ({"NO_RANK_VARIABLES": 1}, {"NO_RANK_VARIABLES": 1}, 2),
    ],
    ids=["alike", "resized", "without-ranks"],
)
def test_a_second_start_under_one_id_is_a_new_attempt(host, first, second, size):
    script = program(host, "join('world'), allocate(int(TURN))\nassert TURN == '2' or RANK == 0\nwait_for('go')")
    assert host.finish(launch(host, 2, script, GPUTRACE_RUN_ID="job", TURN=1, **first)).returncode == 1
    failed = pids(host)
    (host.folder / "go").touch()
    assert host.finish(launch(host, size, script, GPUTRACE_RUN_ID="job", TURN=2, **second)).returncode == 0
    assert runs(host) == [(len(failed) + size, [0, 1])]
    assert (host.report()["run"]["attempt"], sizes_allocated(host)) == (1, [2] * size)
    assert (pids(host, "--attempt", 0), pids(host) & failed) == (failed, set())

    assert host.tool("pack", "-o", "all.pack").returncode == 0
    assert (runs(host, "all.pack"), pids(host, "all.pack")) == (runs(host), pids(host))
    assert host.tool("pack", "--attempt", 0, "-o", "first.pack").returncode == 0
    assert pids(host, "first.pack") == failed


def test_a_single_process_that_is_started_again_under_one_id(host):
    for size in (1, 2):
        host.run(
            GPUTRACE, "run", PYTHON, "-c", f"import gpu; gpu.allocate({size})", preload=None, GPUTRACE_RUN_ID="job"
        )
    assert (runs(host), sizes_allocated(host)) == ([(2, [0, 1])], [2])


def move_to_host(path, name, skew_seconds):
    """Rewrites a trace's header as if another host, with another clock, had written it."""
    host_at, times_at = 120, (272, 312, 328)
    header = bytearray(path.read_bytes()[:704])
    struct.pack_into("72s", header, host_at, name)
    for offset in times_at:
        struct.pack_into("<q", header, offset, struct.unpack_from("<q", header, offset)[0] + skew_seconds * 10**9)
    with open(path, "r+b") as file:
        file.write(header)


@pytest.mark.parametrize("skew", [-8, 8])
def test_agents_with_their_own_clocks_and_restart_counts(host, skew):
    script = program(host, "join('world'), allocate(int(TURN))")
    for turn, counts in enumerate([(0, 0), (1, 0), (1, 0)], 1):
        nodes = [
            host.start(
                PYTHON,
                script,
                machine=f"--state {host.folder}/state{turn}",
                GPUTRACE_RUN_ID="job",
                GPUTRACE_OUTPUT=f"node{rank}/",
                TORCHELASTIC_RESTART_COUNT=count,
                TURN=turn,
                **{"RANK": rank, "TEST_RANK": rank, "WORLD_SIZE": 2, "TEST_SIZE": 2},
            )
            for rank, count in enumerate(counts)
        ]
        assert [host.finish(node).returncode for node in nodes] == [0, 0]
    for path in (host.folder / "node1").iterdir():
        move_to_host(path, b"other", skew)
    assert runs(host, ".") == [(6, [0, 1, 2])]
    assert [sizes_allocated(host, ".", "--attempt", attempt) for attempt in range(3)] == [[1, 1], [2, 2], [3, 3]]


def test_helpers_that_come_and_go_begin_no_attempt(host):
    script = program(
        host,
        f"""
        join("world")
        for _ in range(2):
            subprocess.run([sys.executable, "-c", "{PROBE}"], check=True)
            subprocess.run(["sh", "-c", sys.executable + " -c '{PROBE}; exit(1)'; true"], check=True)
        """,
    )
    rank = f"{PYTHON} -c '{PROBE}'; {PYTHON} {script}; {PYTHON} -c '{PROBE}'; true"
    host.run(PYTHON, LAUNCH, 2, "sh", "-c", rank, status=0, GPUTRACE_BUFFER="256K")
    assert runs(host) == [(14, [0])]


def test_a_replacement_that_joins_the_survivors_begins_no_attempt(host):
    script = program(
        host,
        """
        if "REPLACEMENT" not in os.environ:
            join("world")
            if RANK == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        join("mended")
        """,
    )
    rank = f"WORLD_SIZE=2 TEST_SIZE=2 MASTER_ADDR=here {PYTHON} {script}"
    job = f"RANK=0 {rank} & export RANK=1 TEST_RANK=1; {rank}; REPLACEMENT=1 {rank}; wait"
    host.run("bash", "-c", job, status=0)
    assert runs(host) == [(4, [0])]
    assert host.tool("pack", "-o", "job.pack").returncode == 0
    assert runs(host, "job.pack") == [(4, [0])]


@pytest.mark.parametrize("calls_cuda", [False, True])
def test_a_launcher_under_srun_belongs_to_every_attempt(host, calls_cuda):
    worker = program(host, "join('world')\nif RANK == 1: os.kill(os.getpid(), signal.SIGKILL)")
    agent = program(
        host,
        f"""
        if {calls_cuda}:
            cudart.cudaGetDeviceCount(byref(ctypes.c_int()))
        for count in "01":
            shared = os.environ | dict(WORLD_SIZE="2", TEST_SIZE="2", TORCHELASTIC_RESTART_COUNT=count, TURN=count)
            command = [sys.executable, "{worker}"]
            for rank in [subprocess.Popen(command, env=shared | dict(RANK=n, TEST_RANK=n)) for n in "01"]:
                rank.wait()
        print(os.getpid())
        """,
        "agent.py",
    )
    slurm = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2}
    launcher = int(host.run(PYTHON, agent, status=0, **slurm).stdout)
    assert runs(host) == [(5, [0, 1])]
    for attempt in (0, 1):
        processes = host.report("--attempt", attempt)["processes"]
        assert (len(processes), launcher in [process["pid"] for process in processes]) == (3, True)
        assert [process["signal"] for process in processes if process["rank"] == 1] == [signal.SIGKILL]


def attached(host, *arguments):
    result = host.tool("attach", "--format", "json", *arguments)
    assert result.returncode in (0, 1, 3), result.stderr
    return {process["pid"] for process in json.loads(result.stdout)["processes"]}


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_attach_keeps_workers_that_a_task_of_srun_spawned(host, method):
    script = program(
        host,
        f"""
        import multiprocessing
        def work(role):
            if role == "worker":
                allocate()
            mark(f"{{role}}.{{os.getpid()}}"), wait_for("end")
        if __name__ == "__main__":
            for role in ("worker", "worker", "loader"):
                multiprocessing.get_context("{method}").Process(target=work, args=[role]).start()
        """,
    )
    task = host.start(PYTHON, script, preload=None, SLURM_PROCID=1, SLURM_STEP_NUM_TASKS=2)
    host.wait_until(lambda: len([*host.folder.glob("worker.*"), *host.folder.glob("loader.*")]) == 3)
    workers = {int(path.suffix[1:]) for path in host.folder.glob("worker.*")}
    assert attached(host, task.pid) == {task.pid, *workers}


def test_attach_takes_one_job_with_two_worlds_but_not_two_jobs(host):
    script = program(host, "allocate(), mark(f'ready{os.getpid()}'), wait_for('end')")
    world = f"MASTER_ADDR=here {PYTHON} {LAUNCH} 2 {PYTHON} {script}"
    job = host.start("bash", "-c", f"MASTER_PORT=1 {world} & MASTER_PORT=2 {world} & wait", preload=None)
    host.wait_until(lambda: len(list(host.folder.glob("ready*"))) == 4)
    ranks = {int(path.name.removeprefix("ready")) for path in host.folder.glob("ready*")}
    assert attached(host, job.pid) == ranks
    result = host.tool("attach", *(set(descendants(job.pid)) - ranks))
    assert (result.returncode, "are both rank" in result.stderr) == (2, True)
