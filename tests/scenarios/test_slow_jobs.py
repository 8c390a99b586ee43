"""Where the time went. Delays are sleeps and slow kernels, far longer than anything that a busy machine adds."""

import os
import re
from pathlib import Path

import pytest
from harness import BUILD, CACHE, GPUTRACE
from machine_jobs import fault_line, figures, packed, preloaded, trained, under_run

CUPTI = BUILD / "simulator/cupti/libcupti.so.13"
TORCH13 = CACHE / "torch13/bin/python"
BUSY_GPU = "--kernel forward:slow=100"
LOADER = """
    for step in range(30):
        from_loader(time.sleep, 0.12 * ({}))  # fault
        trainer.step()
"""


def warning(report, rule, cause, *phrases, **expected):
    finding = report.first(rule, *phrases, severity="warning", **expected)
    assert (finding["data"]["cause"], len(report.problems)) == (cause, 1), report.outline()
    return finding


def test_a_lone_gpus_loader_with_its_line_and_share(host):
    finding = warning(trained(host, LOADER.format(1)), "slow-step", "data", "num_workers", line=fault_line(host))
    assert finding["data"]["lost_percent"] > 60 and finding["action"] == "fix-job"
    assert "warning[slow-step]" in (host.folder / "process0.err").read_text()
    steps = figures(host, "steps")
    assert (steps["basis"], steps["typical"]["lines"][0]["location"]["line"]) == ("optimizer", fault_line(host))
    assert steps["typical"]["data_ms"] > 100 and steps["findings"][0]["rule"] == "slow-step"
    assert re.search(r"% +waiting for data\n.* at job.py:\d+:  from_loader", host.tool("steps").stdout)
    for options in ([], ["--redact"]):
        warning(packed(host, *options), "slow-step", "data", line=fault_line(host))


def test_a_bare_preload_gives_the_calls_on_either_side(host):
    text = "for step in range(20):\n time.sleep(0.12)\n trainer.upload()  # fault\n trainer.update()\n trainer.wait()"
    report = trained(host, text, run=preloaded)
    line = fault_line(host)
    finding = warning(report, "slow-step", "data", f"between job.py:{line + 2} and job.py:{line}")
    assert finding["confidence"] == "probable"


@pytest.mark.parametrize(("late", "culprits"), [("RANK == 1", [1]), ("RANK != 1", [0, 2])])
def test_a_straggler(host, late, culprits):
    report = trained(host, LOADER.format(late), ranks=3)
    warning(report, "straggler", "data", line=fault_line(host), culprits=culprits)
    for process in figures(host, "steps")["processes"]:
        assert process["data_ms" if process["rank"] in culprits else "ranks_ms"] > process["ms"] / 2
    assert figures(host, "steps", "--rank", 2)["typical"]["rank"] == 2
    assert "no timed steps of rank 7" in host.tool("steps", "--rank", 7).stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_garbage_collection(host, ranks):
    text = """
        import gc
        class Garbage:
            def __init__(self): self.cycle = self
            def __del__(self): time.sleep(0.25)
        gc.disable()
        for step in range(36):
            if step % 4 == 2 * RANK: Garbage(), gc.collect()  # fault
            trainer.step()
    """
    report = trained(host, text, ranks=ranks, run=preloaded)
    rule = "straggler" if ranks > 1 else "slow-step"
    warning(report, rule, "garbage-collection", "gc.freeze()", line=fault_line(host), culprits=[])


def test_ranks_that_are_late_in_turn(host):
    text = (
        "for step in range(30):\n trainer.forward()\n time.sleep(0.15 * (step % 3 == RANK))  # fault\n trainer.step()"
    )
    finding = warning(
        trained(host, text, ranks=3), "straggler", "host", "equal work", line=fault_line(host), culprits=[]
    )
    assert finding["data"]["in_turn"]


def test_recompilation(host):
    text = "for step in range(20):\n time.sleep(0.1), trainer.load_code()  # fault\n trainer.step()"
    warning(trained(host, text), "slow-step", "compilation", "TORCH_LOGS", line=fault_line(host))


def test_hidden_waits(host):
    text = """
        for step in range(14):
            for value in range(60):
                trainer.forward(), trainer.wait()  # fault
                until = time.perf_counter() + 0.0007
                while time.perf_counter() < until: pass
            trainer.update()
    """
    trained(host, text, "--kernel forward:slow=1")
    (wait,) = [line for line in figures(host, "steps")["typical"]["lines"] if line["activity"] == "hidden-waits"]
    assert wait["location"]["line"] == fault_line(host) and wait["calls"] > 10


SLOW_GPU = "--kernel forward:slow=150:gpu=1 --kernel forward:slow=30:gpu=0"


def test_host_times_cannot_tell_a_slow_gpu_from_a_slow_link(host):
    trained(host, "for step in range(16): trainer.step()", SLOW_GPU, ranks=2).assert_silent()
    assert "--cupti" in host.tool("steps").stdout


def test_a_slow_gpu_by_cupti_with_why_it_is_throttled(host):
    machine = f"{SLOW_GPU} --throttled 1:thermal --throttled 0:power-cap"
    report = trained(host, "for step in range(24): trainer.step()", machine, ranks=2, GPUTRACE_CUPTI=CUPTI)
    finding = warning(report, "straggler", "gpu", "too hot", culprits=[1])
    assert (finding["category"], finding["action"]) == ("hardware", "restart")


def test_a_slow_gpu_by_a_wait_before_the_collective(host):
    text = "for step in range(16): trainer.forward(), trainer.wait(), trainer.update(), trainer.wait()"
    warning(trained(host, text, SLOW_GPU, ranks=2), "straggler", "gpu", culprits=[1])


def test_a_run_that_became_slower_at_a_line(host):
    text = "for step in range(70):\n trainer.step()\n time.sleep(0.15 * (step >= 55))  # fault"
    finding = warning(trained(host, text, "--kernel forward:slow=40"), "slow-step", "host", line=fault_line(host))
    assert (
        abs(finding["data"]["since_step"] - 56) <= 1 and finding["step"] == figures(host, "steps")["slowdown"]["step"]
    )


def test_a_slowdown_behind_a_collective_offers_cupti(host):
    text = "for step in range(36): trainer.forward('long' if step >= 20 else 'short'), trainer.update(), trainer.wait()"
    report = trained(host, text, "--kernel long:slow=150:gpu=1 --kernel short:slow=20", ranks=2)
    report.assert_silent()
    (note,) = report.of_rule("slow-step")
    assert note["data"]["cause"] == "gpu-or-link" and "--cupti" in note["summary"]


HEALTHY = {
    "busy-gpu": "trainer.step()",
    "hidden-loader": "trainer.forward(), trainer.update(), from_loader(time.sleep, 0.06 * RANK), trainer.wait()",
    "checkpoints": "trainer.step(), step % 3 == 2 and RANK == 0 and save(time.sleep, 0.3)",
    "checkpoints-by-hand": "trainer.step(), time.sleep(0.002 + 0.8 * (step % 6 == 5 and RANK == 0))",
    "warm-up": "step < 7 and (time.sleep(0.3), trainer.load_code()), trainer.step()",
    "wait-by-polling": "trainer.forward(), trainer.update(), [time.sleep(0.002) for _ in iter(poll, 0)]",
}


@pytest.mark.parametrize("habit", HEALTHY)
def test_healthy_paces(host, habit):
    text = f"poll = lambda: cudart.cudaStreamQuery(trainer.stream)\nfor step in range(20): {HEALTHY[habit]}"
    trained(host, text, BUSY_GPU, ranks=2).assert_silent()
    typical = figures(host, "steps", "--rank", 0)["typical"]
    assert typical["gpu_ms"] + typical["ranks_ms"] > typical["ms"] / 2


def test_the_slowest_step_shows_its_checkpoint(host):
    trained(host, "for step in range(20):\n trainer.step()\n step == 15 and save(time.sleep, 2)  # fault", BUSY_GPU)
    slowest = figures(host, "steps")["slowest"]
    line = slowest["lines"][0]
    assert (slowest["step"], line["activity"], line["location"]["line"]) == (16, "checkpoint", fault_line(host))


def test_a_pipelines_bubbles(host):
    text = """
        for step in range(16):
            if RANK > 0: trainer.world.receive(RANK - 1)
            trainer.forward()
            if RANK < 2: trainer.world.send(RANK + 1), trainer.world.receive(RANK + 1)
            backward(trainer.forward)
            if RANK > 0: trainer.world.send(RANK - 1)
            optimise(lambda: trainer.forward("update")), trainer.wait()
    """
    trained(
        host, text, "--kernel forward:slow=40:gpu=2 --kernel forward:slow=10", 3, GPUTRACE_CUPTI=CUPTI
    ).assert_silent()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_server_that_waits_for_requests(host, ranks):
    text = """
        for request in range(20):
            time.sleep(0.1 * (RANK == 0))
            trainer.upload(), trainer.world and trainer.world.broadcast(), trainer.forward(), trainer.wait()
    """
    trained(host, text, ranks=ranks).assert_silent()


def test_a_host_that_is_merely_slower_than_its_gpu(host):
    text = "for step in range(14):\n for layer in range(30): trainer.forward(), sum(range(100_000))\n trainer.step()"
    trained(host, text).assert_silent()
    typical = figures(host, "steps")["typical"]
    assert typical["host_ms"] > typical["ms"] / 2


def test_totals_outlive_the_ring(host):
    text = """
        for step in range(6000):
            step == 100 and time.sleep(1.5)
            trainer.step()
    """
    trained(host, text, run=preloaded, GPUTRACE_BUFFER="256K")
    steps = figures(host, "steps")
    assert len(host.events("--kind", "launch")) < 3000
    assert (steps["slowest"]["step"], sum(span["steps"] for span in steps["series"])) == (100, 5999)


def test_a_job_without_steps_says_so(host):
    preloaded(host, "allocate(), launch('once', None)")
    assert "no timed steps" in host.tool("steps").stdout and figures(host, "steps")["typical"] is None


def test_a_damaged_file_of_samples_is_passed_over(host):
    trained(host, LOADER.format(1))
    (samples,) = host.folder.glob(".gputrace-samples-*")
    samples.write_bytes(samples.read_bytes()[:60] + b"\xff" * 200)
    warning(host.report(), "slow-step", "data", line=fault_line(host) + 1)


@pytest.fixture
def quota():
    """A real cgroup that allows a fifth of a core."""
    root = Path("/sys/fs/cgroup")
    folder = (root / "cpu" if (root / "cpu").exists() else root) / f"gputrace-test-{os.getpid()}"
    try:
        folder.mkdir()
        (folder / "cpu.cfs_quota_us" if (root / "cpu").exists() else folder / "cpu.max").write_text("20000")
    except OSError as error:
        pytest.skip(f"this machine allows no cgroup: {error}")
    yield folder
    folder.rmdir()


@pytest.mark.matrix
def test_a_cpu_quota(quota, host):
    text = f"""
        open("{quota}/cgroup.procs", "w").write("0")
        for step in range(40):
            for layer in range(20): trainer.forward(), sum(range(50_000))
            trainer.step()
    """
    warning(trained(host, text), "slow-step", "cpu", "quota")


@pytest.mark.large
def test_pytorchs_data_loader(host):
    script = host.script("""
        import time, torch
        class Images(torch.utils.data.Dataset):
            def __len__(self): return 120
            def __getitem__(self, index):
                time.sleep(0.04)  # fault
                return torch.ones(8)
        model = torch.nn.Linear(8, 8, device="cuda")
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(Images(), batch_size=4):
            model(batch.cuda()).sum().backward()
            optimizer.step()
    """)
    host.run(GPUTRACE, "run", "--cupti", TORCH13, script, preload=None, status=0)
    report = host.report()
    warning(report, "slow-step", "data", line=fault_line(host))
    assert "cupti" not in report.gaps and figures(host, "steps")["typical"]["kernel_ms"] is not None


def test_the_jobs_own_collector_callbacks_still_run(host):
    text = """
        import gc
        phases = []
        gc.callbacks.append(lambda phase, info: phases.append(phase))
        for step in range(5): allocate(), launch("work", None)
        phases.clear(), gc.collect()
        assert phases == ["start", "stop"] and len(gc.callbacks) == 2
    """
    under_run(host, text, status=0)


def test_a_host_that_waits_only_at_every_eighth_step_pays_for_all_eight(host):
    text = """
        for step in range(42):
            from_loader(time.sleep, 0.004), trainer.forward(), trainer.update()
            if step % 8 == 7: trainer.wait()  # fault
    """
    trained(host, text, BUSY_GPU).assert_silent()
    typical = figures(host, "steps")["typical"]
    assert typical["gpu_ms"] > 50 > typical["data_ms"] and typical["lines"][0]["location"]["line"] == fault_line(host)
