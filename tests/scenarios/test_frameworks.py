"""Real training frameworks under `gputrace run`: each has a faulty job, and a healthy twin that must be silent."""

from dataclasses import dataclass, field

import pytest
from harness import CACHE, GPUTRACE, SOURCES, marked_line

pytestmark = pytest.mark.large
JOBS = SOURCES / "torch/frameworks"
TORCH = CACHE / "torch13/bin/python"
FRAMEWORKS = CACHE / "torch_frameworks/bin/python"
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
HANG_TIMEOUT = ["--hang-timeout", 15]
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    # After a timeout, PyTorch would spend half a minute on its dump.
    "TORCH_INCLUDE_STACK_TRACE": 0,
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100,
    # DeepSpeed asks nvcc for its version.
    "CUDA_HOME": CACHE / "cuda13/packages/nvidia/cu13",
}


def torchrun(python, size):
    return [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", size]


@dataclass
class Job:
    script: str
    launcher: list
    rule: str
    culprit: int
    victims: list
    ending: str
    statuses: list
    options: list = field(default_factory=list)
    around: list = field(default_factory=list)

    def run(self, host, twin, statuses):
        size = len(self.victims) + 1
        command = [*self.around, GPUTRACE, "run", *self.options, "--", *self.launcher, JOBS / self.script, twin]
        result = host.run(*command, machine=f"--gpu A100:80:32:{size}", preload=None, **VARIABLES)
        assert result.returncode in statuses, result.stderr
        # Ray's actors may outlive their driver for a moment.
        host.wait_until(lambda: host.report()["run"]["ending"] != "running", pause=0.3)
        report = host.report()
        assert report["run"]["world_size"] == size
        return result, report


DDP = Job("ddp.py", torchrun(TORCH, 2), "dead-rank", 1, [0], "failed", [1])
# PyTorch aborts one communicator at a time, and the first can wait for good for work that stands behind the second's.
FSDP = Job("fsdp_tensor_parallel.py", torchrun(TORCH, 4), "missing-rank", 3, [0, 1, 2], "hung", [1, 124], HANG_TIMEOUT)
PIPELINE = Job("pipeline.py", torchrun(TORCH, 2), "missing-rank", 0, [1], "hung", [124], HANG_TIMEOUT)
DEEPSPEED = Job("deepspeed_zero3.py", torchrun(FRAMEWORKS, 2), "missing-rank", 1, [0], "hung", [124], HANG_TIMEOUT)
RAY = Job("ray_actors.py", [FRAMEWORKS], "missing-rank", 1, [0], "hung", [124], HANG_TIMEOUT, ONLY_LOOPBACK)
every_job = pytest.mark.parametrize(
    "job",
    [DDP, FSDP, PIPELINE, *(pytest.param(job, marks=pytest.mark.matrix) for job in (DEEPSPEED, RAY))],
    ids=lambda job: job.script.removesuffix(".py"),
)


@every_job
def test_the_healthy_twin_is_silent(host, job):
    result, report = job.run(host, "healthy", [0])
    report.assert_silent()
    assert report["run"]["ending"] == "succeeded"
    assert "error[" not in result.stderr and "warning[" not in result.stderr


@every_job
def test_the_first_finding_names_the_fault(host, job):
    result, report = job.run(host, "faulty", job.statuses)
    finding = report.first(job.rule, culprits=[job.culprit])
    assert (finding["victim_ranks"], report["run"]["ending"]) == (job.victims, job.ending)
    assert f"error[{job.rule}]" in result.stderr
    if job is FSDP:
        assert "on group tp (ranks 2-3)" in result.stderr and "on group dp (ranks 1, 3)" in result.stderr
    # A stuck rank is placed by its stack where that could be read, and otherwise by its last call of CUDA.
    script = JOBS / job.script
    marks = ["# fault", "# last call"] if job.ending == "hung" else ["# fault"]
    assert finding["location"]["file"] == str(script)
    assert finding["location"]["line"] in [marked_line(script, mark) for mark in marks]
