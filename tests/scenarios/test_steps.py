"""Steps are counted without help from the job, and the header gives them with the versions."""

import pytest
from harness import CACHE, PROGRAMS, PYTHON

TORCH13 = CACHE / "torch13/bin/python"


def test_the_outer_loop_of_a_native_program_outlives_the_ring(host):
    report = host.diagnose(PROGRAMS / "launches", "loops", GPUTRACE_BUFFER="256K")
    assert len(host.events("--kind", "launch")) < 3000
    assert report["run"]["step"] == 3000
    assert "succeeded after 3,000 steps\nCUDA 13" in host.tool("report").stdout


def test_a_program_without_a_loop_has_no_step(host):
    assert host.diagnose(PROGRAMS / "launches", "largest")["run"]["step"] is None


def test_a_failure_is_at_the_step_that_the_loop_had_reached(host):
    script = host.script("""
        from gpu import *
        kernels, values = extension(), allocate()
        for request in range(100):
            kernels.scale_into(values, values)
            for layer in range(3):
                kernels.scale_into(values, values)
            assert request != 41
    """)
    report = host.diagnose(PYTHON, script)
    assert (report.first("unexplained-failure")["step"], report["run"]["step"]) == (41, 41)
    assert "\n  at step 41\n" in host.tool("report").stdout


def test_a_mismatch_has_its_own_step_though_the_hosts_ran_ahead(host):
    host.ranks(
        3,
        """
        w = world()
        for step in range(20):
            w.broadcast()
            w.all_reduce(11 if (RANK, step) == (1, 7) else 10)
        w.wait()
        """,
    )
    report = host.report_when(lambda report: [each["collectives"] for each in report["processes"][:3]] == [40] * 3)
    assert (report.first("collective-mismatch", culprits=[1])["step"], report["run"]["step"]) == (7, 19)
    assert report["run"]["versions"]["nccl"] and report["run"]["versions"]["driver"]


TRAINING = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, device="cuda") for _ in range(3)))
optimizers = [torch.optim.AdamW(layer.parameters()) for layer in model]
batch = torch.ones(4, 8, device="cuda")
def closure():
    model(batch).sum().backward()
"""
LOOPS = {
    "accumulation": "for n in range(36):\n closure()\n if n % 3 == 2:\n  for each in optimizers: each.step()",
    "closure": "for n in range(12):\n closure()\n optimizers[0].step(closure)",
    "no-optimizer": "for n in range(12):\n model(batch).backward(batch)",
    "inference": "for n in range(12):\n model(batch).argmax().item()",
    "whole-step-graph": """
optimizer = torch.optim.SGD(model.parameters())
with torch.cuda.stream(torch.cuda.Stream()):
    for n in range(3): closure(), optimizer.step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    closure(), optimizer.step()
for n in range(9): graph.replay()
""",
}


@pytest.mark.large
@pytest.mark.parametrize("loop", LOOPS)
def test_the_steps_of_pytorch(host, loop):
    host.run(TORCH13, host.script(TRAINING + LOOPS[loop]), status=0)
    report = host.report()
    report.assert_silent()
    assert report["run"]["step"] == 12
    assert report["run"]["versions"]["torch"].startswith("2.")
