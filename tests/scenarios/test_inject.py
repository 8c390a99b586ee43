"""gputrace attach --inject."""

import os
import signal
from pathlib import Path

import pytest
from harness import GPUTRACE, PYTHON, SOURCES, marked_line
from test_attach import TORCH, attach, await_ready

LOOP = """
    import os, threading, time, torch
    def train(seed):
        model, x = torch.nn.Linear(8, 8).cuda(), torch.rand(64, 8, generator=torch.Generator().manual_seed(seed))
        results = set()
        while not results or not os.path.exists("stop"):
            model(x.cuda()).relu().sum().backward()  # at: step
            results.add(x.cuda().cpu().tanh().sum().item())
            open(f"ready{seed}", "w").close()
            time.sleep(0.002)
        outcomes[seed] = results
    outcomes = {}
    threads = [threading.Thread(target=train, args=[seed]) for seed in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(sorted(outcomes.items()))
"""


def start_loop(host):
    script = host.script(LOOP)
    process = host.start(TORCH, script, preload=None, GPUTRACE_BUFFER="4M")
    await_ready(host, 2)
    return script, process


def start_recording(host, process, *options):
    tool = host.start(GPUTRACE, "attach", "--inject", *options, process.pid, machine=None, preload=None)
    host.wait_until(lambda: "Ctrl-C" in Path(f"{tool.log}.err").read_text() or tool.poll() is not None)
    assert tool.poll() is None, host.finish(tool).stderr
    return tool


def launches(host):
    return host.report()["processes"][0]["launches"]


def await_restored(host):
    """Waits for two steps of the loop that add nothing to the trace."""

    def is_quiet():
        before = launches(host)
        for _ in range(3):
            (host.folder / "ready0").unlink()
            await_ready(host, 2)
        return launches(host) == before

    host.wait_until(is_quiet)


@pytest.mark.large
def test_a_training_loop_shows_its_launches_and_lines_and_is_restored(host):
    script, process = start_loop(host)
    tool = start_recording(host, process)
    host.wait_until(lambda: launches(host) > 20)
    assert "another gputrace is recording" in host.tool("attach", "--inject", process.pid).stderr
    tool.send_signal(signal.SIGINT)
    result = host.finish(tool)
    assert result.returncode == 0
    assert "gap[late-start]" in result.stdout
    lines = {(event["location"] or {}).get("line") for event in host.events("--kind", "launch")}
    assert marked_line(script, "at: step") in lines
    assert any("reduce_kernel" in event["kernel"] for event in host.events("--kind", "launch"))
    host.report().assert_silent()
    await_restored(host)

    before = launches(host)
    tool = start_recording(host, process)
    host.wait_until(lambda: launches(host) > before)
    tool.kill()
    await_restored(host)
    (host.folder / "stop").touch()
    assert host.finish(process).returncode == 0


@pytest.mark.parametrize("launch", ["scale_into", "scale_by_stub"])
def test_kernels_that_were_registered_earlier_get_their_names(host, launch):
    script = host.script(
        f"""
        from gpu import *
        values, library = allocate(), extension()
        while not os.path.exists("stop"):
            check(library.{launch}(values, values))
            open("ready", "w").close()
            time.sleep(0.01)
        """
    )
    process = host.start(PYTHON, script, preload=None)
    await_ready(host)
    tool = start_recording(host, process)
    host.wait_until(lambda: launches(host) > 2)
    tool.terminate()
    host.finish(tool)
    assert {launch["kernel"] for launch in host.events("--kind", "launch")} == {"scale"}
    host.report().assert_silent()
    (host.folder / "stop").touch()
    assert host.finish(process).returncode == 0


@pytest.mark.matrix
def test_many_injections_leave_a_busy_job_as_it_was(host):
    script, process = start_loop(host)
    for _ in range(int(os.environ.get("ATTACH_CYCLES", 15))):
        result = host.tool("attach", "--inject", "--duration", 0.02, "--format", "brief", process.pid)
        assert result.returncode == 0, result.stdout + result.stderr
    (host.folder / "stop").touch()
    injected, plain = host.finish(process), host.run(TORCH, script, preload=None)
    assert (injected.returncode, injected.stdout, injected.stderr) == (0, plain.stdout, plain.stderr)


@pytest.mark.large
def test_ranks_caught_at_different_collectives_are_not_accused(host):
    script = host.script(
        """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        for step in range(10**9):
            dist.all_reduce(values := torch.zeros(1 + step % 7, device="cuda")), values.cpu()
            open(f"ready{rank}", "w").close()
        """
    )
    launcher = host.start(PYTHON, SOURCES / "python/launch.py", 2, TORCH, script, preload=None)
    await_ready(host, 2)
    report = attach(host, "--inject", "--duration", 1, launcher.pid)
    report.assert_silent()
    assert [(process["rank"], process["collectives"] > 0) for process in report["processes"]] == [(0, True), (1, True)]


def test_a_process_without_a_safe_point_is_refused(host):
    script = host.script("import gpu\nopen('ready', 'w')\nwhile True: pass")
    process = host.start(PYTHON, script, preload=None)
    await_ready(host)
    result = host.tool("attach", "--inject", "--duration", 0.1, process.pid)
    assert result.returncode == 2
    assert "no thread is at a safe point" in result.stderr
    assert "libgputrace" not in Path(f"/proc/{process.pid}/maps").read_text()
    assert process.poll() is None


def test_the_borrowed_thread_keeps_its_wait_and_its_signals(host):
    script = host.script(
        """
        import faulthandler, gpu, signal, ctypes
        faulthandler.enable()
        def state():
            stack = ctypes.create_string_buffer(24)
            ctypes.CDLL(None).sigaltstack(None, stack)
            return stack.raw, signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2]) | {signal.SIGUSR2}
        before, woken = state(), []
        signal.signal(signal.SIGUSR1, lambda *_: woken.append(True))
        open("ready", "w").close()
        signal.pause()
        assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {signal.SIGUSR2}
        assert woken and state() == before
        """
    )
    process = host.start(PYTHON, script, preload=None)
    await_ready(host)
    assert "late-start" in attach(host, "--inject", "--duration", 0.1, process.pid).gaps
    process.send_signal(signal.SIGUSR1)
    assert host.finish(process).returncode == 0
