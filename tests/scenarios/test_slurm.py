"""The task prolog and the epilog, as they are installed, on a real Slurm."""

import json
import os
import textwrap

import pytest
from slurm_cluster import NODES, USERS, Cluster

pytestmark = [pytest.mark.matrix, pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")]

HEALTHY = """
    w = world(0)
    for _ in range(3):
        w.all_reduce(), w.wait()
"""
CRASHES = "allocate()\nallocate(1 << 40)"
DISAGREES = """
    w = world(0)
    w.all_reduce(), w.wait()
    w.all_reduce(10 + RANK), open(f"../../ready{os.environ['SLURM_JOB_ID']}.{RANK}", "w"), w.wait()
"""
STAYS_AWAY = """
    w = world(0)
    w.all_reduce(), w.wait()
    open(f"../../ready{os.environ['SLURM_JOB_ID']}.{RANK}", "w")
    if RANK == 1:
        time.sleep(600)
    w.all_reduce(), w.wait()
"""


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    assert set(cluster.node_states()) <= {"idle", "mixed", "completing"}
    cluster.close()


class Job:
    def __init__(self, cluster, user, script, *options, **programs):
        self.cluster, self.user, self.home = cluster, user, f"/srv/home/{user}"
        self.folder = cluster.outside(self.home)
        for name, text in programs.items():
            (self.folder / f"{name}.py").write_text("from gpu import *\n" + textwrap.dedent(text))
        self.id = self.run("sbatch", "--parsable", *options, "--wrap", script).stdout.strip()

    def run(self, *command, **options):
        return self.cluster.run(*command, user=self.user, folder=self.home, **options)

    def report(self, name=None, folder="."):
        self.cluster.wait_for(self.id)
        path = self.folder / folder / f"gputrace-{name or self.id}.txt"
        assert path.exists(), [file.read_text() for file in self.cluster.root.glob("**/problems.txt")] + [self.output()]
        assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (USERS[self.user], 0o600)
        return path.read_text()

    def runs(self):
        self.report()
        summary = self.run("gputrace", "summary", "--format", "json", f"gputrace-{self.id}", check=False)
        return json.loads(summary.stdout)["runs"]

    def output(self):
        return "".join(path.read_text() for path in self.folder.glob(f"slurm-{self.id}*.out"))

    def wait_until_both_ranks_are_there(self):
        self.cluster.wait_until(lambda: len(list(self.folder.glob(f"ready{self.id}.*"))) == 2)


def test_two_users_each_get_one_private_report_of_all_their_steps(cluster):
    steps = "srun on-gpus ~/good.py; srun -N1 -n1 on-gpus ~/bad.py; on-gpus ~/good.py"
    jobs = [Job(cluster, user, steps, "-N2", good=HEALTHY, bad=CRASHES) for user in USERS]
    for job, other in zip(jobs, reversed(USERS)):
        assert "error[out-of-memory]" in job.report() and "allocate(1 << 40)" in job.report()
        assert cluster.state_of(job.id) == ["COMPLETED"]
        runs = {(run["id"].split("-")[0], run["ending"], len(run["hosts"]), run["slurm_job"]) for run in job.runs()}
        expected = [(f"{job.id}.0", "succeeded", 2), (f"{job.id}.1", "failed", 1), (job.id, "succeeded", 1)]
        assert runs == {(*run, job.id) for run in expected}
        assert cluster.left_on_nodes(job.id) == []
        assert {path.stat().st_uid for path in job.folder.glob("gputrace-*/*")} == {USERS[job.user]}
        for path in (f"gputrace-{job.id}.txt", f"gputrace-{job.id}/"):
            assert "Permission denied" in cluster.run("head", f"{job.home}/{path}", user=other, check=False).stderr


def test_each_task_of_an_array_has_its_report_beside_its_output(cluster):
    cluster.make_folder("ada", "/srv/home/ada/my logs")
    program = "allocate(1 << 40 if os.environ['SLURM_ARRAY_TASK_ID'] == '1' else 8)"
    job = Job(cluster, "ada", "on-gpus ~/task.py", "--array=0-2", "--output=my logs/%A_%a.out", task=program)
    failed = ["out-of-memory" in job.report(f"{job.id}_{task}", "my logs") for task in range(3)]
    assert failed == [False, True, False]


def test_a_requeued_job_keeps_both_its_runs(cluster):
    program = (
        HEALTHY
        + """
    open(f"../../ready{os.environ['SLURM_JOB_ID']}.{RANK}", "w")
    time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 600)
    """
    )
    job = Job(cluster, "ada", "srun on-gpus ~/job.py", "-N2", "--requeue", job=program)
    job.wait_until_both_ranks_are_there()
    cluster.run("scontrol", "requeue", job.id)
    cluster.wait_until(lambda: cluster.state_of(job.id) == ["PENDING"])
    cluster.run("scontrol", "update", f"job={job.id}", "starttime=now")
    assert [(run["ending"], run["cause"]) for run in job.runs()] == [("interrupted", None), ("succeeded", None)]


def test_at_a_time_limit_a_hang_is_explained_and_a_busy_job_is_not_accused(cluster):
    busy = "w = world(0)\nwhile True:\n    w.all_reduce(), w.wait(), time.sleep(0.05)"
    hung = Job(cluster, "ada", "srun on-gpus ~/job.py", "-N2", "--time=1", job=STAYS_AWAY)
    working = Job(cluster, "ben", "srun on-gpus ~/job.py", "-N2", "--time=1", job=busy)
    (run,) = hung.runs()
    assert cluster.state_of(hung.id) == ["TIMEOUT"]
    assert (run["cause"]["rule"], run["cause"]["culprit_ranks"]) == ("missing-rank", [1]), hung.report()
    assert [(run["ending"], run["cause"]) for run in working.runs()] == [("interrupted", None)]


def test_attach_and_pack_during_a_hang_across_nodes(cluster):
    job = Job(cluster, "ada", "srun on-gpus ~/job.py", "-N2", job=DISAGREES)
    job.wait_until_both_ranks_are_there()
    on_each_node = ["srun", f"--jobid={job.id}", "--overlap", "--ntasks-per-node=1", "-N2", "gputrace"]
    job.run(*on_each_node, "pack", "-o", "packs/")
    job.run(*on_each_node, "attach", "--save", "snapshots/")
    for folder in ("packs", "snapshots"):
        assert sorted(path.name for path in (job.folder / folder).iterdir()) == [f"trace.{node}.pack" for node in NODES]
        report = json.loads(job.run("gputrace", "report", "--format", "json", folder, check=False).stdout)
        assert report["findings"][0]["rule"] == "collective-mismatch"
        assert [(one["host"], one["state"]) for one in report["processes"]] == [(node, "running") for node in NODES]
        assert bool(report["stacks"]) == (folder == "snapshots")
    job.run("scancel", job.id)
    assert "error[collective-mismatch]" in job.report()


def test_opting_out_and_jobs_without_a_gpu_leave_nothing(cluster):
    script = "srun on-gpus ~/job.py && echo preload=$LD_PRELOAD."
    (cluster.outside("/srv/home/ben") / ".config/gputrace").mkdir(parents=True)
    (cluster.outside("/srv/home/ben") / ".config/gputrace/disable").touch()
    opted_out = [
        Job(cluster, "ada", script, "--export=ALL,GPUTRACE_DISABLE=1", job=HEALTHY),
        Job(cluster, "ben", script, job=HEALTHY),
    ]
    for job in [*opted_out, Job(cluster, "ada", "srun hostname", "-N2")]:
        assert cluster.wait_for(job.id) == ["COMPLETED"]
        assert list(job.folder.glob("gputrace-*")) + cluster.left_on_nodes(job.id) == []
    assert [job.output() for job in opted_out] == ["preload=.\n"] * 2


def test_a_users_own_preload_and_output_folder_are_kept(cluster):
    own = "--export=ALL,LD_PRELOAD=libm.so.6,GPUTRACE_OUTPUT=/srv/home/ada/mine/"
    job = Job(cluster, "ada", "srun sh -c 'echo $LD_PRELOAD' && on-gpus ~/job.py", own, job=HEALTHY)
    assert cluster.wait_for(job.id) == ["COMPLETED"]
    assert job.output() == "libm.so.6:/srv/gputrace/lib/libgputrace.so\n"
    assert (job.folder / "mine/trace.bin").exists()


def test_traces_stay_until_they_can_be_packed(cluster):
    job = Job(cluster, "ada", "on-gpus ~/job.py; chmod 500 ~", "-w", "node1", job=CRASHES)
    cluster.wait_for(job.id)
    (kept,) = cluster.left_on_nodes(job.id)
    assert (kept / "trace.bin").exists() and "no private folder" in (kept / "problems.txt").read_text()
    job.folder.chmod(0o700)
    cluster.wait_for(Job(cluster, "ada", "true", "-w", "node1").id)
    assert "out-of-memory" in job.report()
    assert cluster.left_on_nodes(job.id) == []


@pytest.mark.parametrize("trouble", ["is missing", "fails", "hangs"])
def test_a_broken_gputrace_fails_no_job_and_loses_no_trace(cluster, trouble):
    tool = cluster.outside("/srv/gputrace/bin/gputrace")
    tool.unlink()
    if trouble != "is missing":
        tool.write_text("#!/bin/sh\n" + ("exit 2" if trouble == "fails" else "exec sleep 1000"))
        tool.chmod(0o755)
    job = Job(cluster, "ada", "srun on-gpus ~/job.py", "-N2", job=HEALTHY)
    assert cluster.wait_for(job.id) == ["COMPLETED"]
    assert [(folder / "trace.bin").exists() for folder in cluster.left_on_nodes(job.id)] == [True, True]


def test_the_epilog_has_only_the_users_rights(cluster):
    secret = cluster.outside("/srv/secret")
    secret.mkdir(mode=0o700)
    (secret / "file").write_text("root's")
    links = (
        "ln -s /srv/secret/file $GPUTRACE_OUTPUT/problems.txt; ln -s /srv/secret $GPUTRACE_OUTPUT/../$SLURM_JOB_ID.9"
    )
    job = Job(cluster, "ada", f"on-gpus ~/job.py; {links}; ln -s /srv/secret gputrace-$SLURM_JOB_ID", job=HEALTHY)
    assert cluster.wait_for(job.id) == ["COMPLETED"]
    assert [(path.name, path.read_text()) for path in secret.iterdir()] == [("file", "root's")]


def test_a_folder_that_another_user_has_taken_is_not_used(cluster):
    taken = cluster.root / f"disks/node1/gputrace-slurm-{USERS['ada']}"
    taken.mkdir()
    taken.chmod(0o777)
    os.chown(taken, USERS["ben"], USERS["ben"])
    job = Job(cluster, "ada", "on-gpus ~/job.py", "-w", "node1", job=HEALTHY)
    assert cluster.wait_for(job.id) == ["COMPLETED"]
    assert "not recording" in job.output() and list(taken.iterdir()) == []
