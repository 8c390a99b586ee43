"""Who holds a GPU's memory, why it ran out, and whether it will."""

import pytest
from harness import CACHE, GPUTRACE
from machine_jobs import command_for, fault_line, figures, packed, preloaded, trained

TORCH13 = CACHE / "torch13/bin/python"
GIB = 1 << 30
LEAK = """
    allocate(2 << 30)
    for step in range({}):
        allocate(256 << 20)  # fault
        trainer.step()
"""


def out_of_memory(report, cause, *phrases, **expected):
    finding = report.first("out-of-memory", *phrases, **expected)
    assert finding["data"]["cause"] == cause, report.outline()
    return finding


def test_memory_by_line_at_the_peak_of_a_job_that_frees_it_all(host):
    text = """
        weights = allocate(2 << 30)
        for step in range(300):
            scratch = allocate(5 << 30 if step == 200 else 1 << 30)  # fault
            trainer.step(), cudart.cudaFree(scratch)
        cudart.cudaFree(weights)
    """
    trained(host, text, run=preloaded, GPUTRACE_BUFFER="256K").assert_silent()
    packed(host)
    for path in ("trace.bin", "job.pack"):
        (gpu,) = figures(host, "memory", path)["gpus"]
        (user,) = gpu["processes"]
        assert (user["peak_bytes"] // GIB, user["peak_step"], user["bytes"]) == (7, 200, 4 << 20)
        lines = [(line["location"]["line"], line["peak_bytes"]) for line in user["libraries"][0]["lines"][:2]]
        assert lines == [(fault_line(host), 5 * GIB), (fault_line(host) - 2, 2 * GIB)]
        assert [span["step"] for span in user["series"] if span["peak_bytes"] > 4 * GIB] == [200]
    assert "7 GiB at its peak at step 200" in host.tool("memory").stdout


def test_each_rank_has_its_gpu_and_nccl_its_share(host):
    trained(host, "allocate((1 + RANK) << 30), trainer.step()", ranks=2, run=preloaded)
    users = [gpu["processes"][0] for gpu in figures(host, "memory")["gpus"]]
    assert [(user["rank"], user["peak_bytes"] // GIB) for user in users] == [(0, 1), (1, 2)]
    assert "NCCL" in [library["name"] for library in users[0]["libraries"]]
    assert len(figures(host, "memory", "--rank", 1)["gpus"]) == 1


def test_growth_is_a_warning_before_the_end(host):
    report = trained(host, LEAK.format(40), run=preloaded)
    finding = report.first("memory-growth", "256 MiB in each step", severity="warning", line=fault_line(host))
    assert 75 <= finding["data"]["steps_left"] <= 85


def test_run_prints_it_while_the_job_lives(host):
    text = f"from training import *\ntrainer = Trainer()\nif True:{LEAK.format(40)}stuck()"
    job = host.start(GPUTRACE, "run", *command_for(host, text, None), preload=None)
    host.wait_until(lambda: "warning[memory-growth]" in job.log.with_suffix(".err").read_text())
    assert job.poll() is None


@pytest.mark.parametrize(
    "size",
    ["(256 << 20) * (step < 30)", "(2 << 30) // (step + 1) ** 2", "(1 << 30) * (step in (0, 3, 9, 20, 45, 57))", "64"],
    ids=["levels-off", "nears-a-limit", "new-longest-inputs", "next-to-nothing"],
)
def test_memory_that_levels_off(host, size):
    report = trained(host, f"for step in range(60): allocate(max({size}, 1)), trainer.step()", run=preloaded)
    assert not report.of_rule("memory-growth")


def test_memory_that_is_given_back_after_each_epoch(host):
    text = """
        for epoch in range(3):
            kept = [(allocate(256 << 20), trainer.step())[0] for step in range(40)]
            epoch < 2 and [cudart.cudaFree(block) for block in kept]
    """
    trained(host, text, run=preloaded).assert_silent()


def test_a_leak(host):
    report = trained(host, LEAK.format(1000), run=preloaded)
    finding = out_of_memory(report, "leak", "256 MiB in each step", line=fault_line(host))
    assert "smaller batch" not in finding["fix"] and not report.of_rule("memory-growth")


def test_a_model_that_is_loaded_layer_by_layer_is_too_large(host):
    text = "for layer in range(100): allocate(1 << 30)  # fault"
    out_of_memory(preloaded(host, text), "too-large", "smaller", line=fault_line(host))


def test_a_rank_that_loads_onto_anothers_gpu(host):
    text = """
        if RANK == 1:
            cudart.cudaSetDevice(0)
            allocate(20 << 30)  # fault
            cudart.cudaSetDevice(1)
        trainer.step()
        allocate(15 << 30), trainer.step()
    """
    report = trained(host, text, ranks=2, run=preloaded)
    out_of_memory(report, "other-rank", "map_location", culprits=[1], line=fault_line(host))


@pytest.mark.parametrize("held", [20, 0])
def test_a_refusal_at_the_start(host, held):
    text = """
        check(cudart.cudaMemGetInfo(byref(free := c_size_t()), byref(c_size_t())))
        raise ValueError(f"Free memory on device ({free.value >> 30}/32 GiB) on startup is less than desired")  # fault
    """
    report = preloaded(host, text, f"--held 0:{held}")
    if held:
        out_of_memory(report, "other-process", "20 GiB", "gpu_memory_utilization", line=fault_line(host))
    else:
        report.first("unexplained-failure")


def in_pytorch(host, text, machine="", **variables):
    script = host.script(
        "import torch\ndef take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n" + text
    )
    return host.diagnose(TORCH13, script, machine=machine, **variables)


FRAGMENTS = """
blocks = [take(1024) for _ in range(30)]
del blocks
kept = [(take(600), take(424)) for _ in range(30)]
kept = [small for large, small in kept]
take(4096)
"""


@pytest.mark.large
def test_fragmentation_also_from_a_redacted_pack(host):
    report = in_pytorch(host, FRAGMENTS)
    for each in (report, packed(host, "--redact")):
        out_of_memory(each, "fragmentation", "expandable_segments", "reserved but unallocated")


@pytest.mark.large
def test_a_cache_that_grows_with_each_step_while_its_tensors_do_not_is_no_leak(host):
    text = """
optimizer = torch.optim.SGD([torch.zeros(1, device='cuda', requires_grad=True)])
kept = []
for step in range(200):
    take(400 + 8 * step)
    pins = [take(395 + 8 * step)]
    kept.append(take(4))
    del pins
    optimizer.step()
"""
    out_of_memory(in_pytorch(host, text), "fragmentation", "expandable_segments")


@pytest.mark.large
def test_expandable_segments_ask_in_pieces(host):
    report = in_pytorch(host, "held = take(20 << 10)\ntake(14 << 10)", PYTORCH_ALLOC_CONF="expandable_segments:True")
    data = out_of_memory(report, "too-large", "20 GiB allocated")["data"]
    assert (data["requested_bytes"], data["own_bytes"] // GIB) == (14 * GIB, 20)


@pytest.mark.large
def test_another_librarys_arena(host):
    text = "import gpu\ntake(1)\narena = gpu.allocate(30 << 30)  # fault\nkept = [take(64) for _ in range(60)]"
    out_of_memory(in_pytorch(host, text), "other-library", "30 GiB", "PyTorch asked", line=fault_line(host))


@pytest.mark.large
def test_losses_that_keep_their_graphs(host):
    text = """
weight, total = torch.nn.Parameter(torch.empty(1, device="cuda")), 0
for step in range(1000):
    total = total + (torch.empty(64 << 20, device="cuda") * weight).sin()[0]
"""
    out_of_memory(in_pytorch(host, text), "leak", ".detach()", "may be made elsewhere")


@pytest.mark.large
def test_a_context_on_a_full_gpu(host):
    text = "torch.ones(1, device='cuda:1')\ntorch.cuda.synchronize()  # fault"
    report = in_pytorch(host, text, "--gpu A100:80:32:2 --held 0:31.9")
    out_of_memory(report, "other-process", "context", "set_device(1)", line=fault_line(host))
    assert not report.of_rule("idle-gpu")
