"""Unmodified PyTorch under torchrun."""

import os
import signal

import pytest
from harness import CACHE, SOURCES
from signalling import state

pytestmark = pytest.mark.large
RANKS = SOURCES / "torch/ranks.py"
MORE = SOURCES / "torch/distributed_faults.py"
TORCH13 = CACHE / "torch13/bin/python"


def line_of(path, text):
    return next(n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)


def torchrun(host, size, *command, python=TORCH13, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", size]
    return host.start(python, *launcher, *command, GLOO_SOCKET_IFNAME="lo", **options)


def outcome(host, process, status):
    assert host.finish(process).returncode == status
    return host.report()


def test_healthy(host, torch_python):
    report = outcome(host, torchrun(host, 2, RANKS, "healthy", python=torch_python), 0)
    report.assert_silent()
    assert [(process["rank"], process["exit_code"]) for process in report["processes"][:2]] == [(0, 0), (1, 0)]
    assert report.gaps == []
    assert " ranks.py " in host.tool("report", "--list").stdout


@pytest.mark.parametrize("stops_torchrun", [True, False])
def test_sigterm_that_reaches_one_rank_first(host, stops_torchrun):
    """A scheduler signals one process after another, so torchrun may find one rank dead and end the rest itself."""
    script = host.script("""
        import time, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        values = torch.zeros(4, device=f"cuda:{dist.get_rank()}")
        while True:
            dist.all_reduce(values), values.cpu(), time.sleep(0.01)
    """)
    launcher = torchrun(host, 2, script)
    report = host.report_when(lambda report: sum(one["collectives"] > 5 for one in report["processes"]) == 2)
    first = next(one["pid"] for one in report["processes"] if one["rank"] == 1)
    launcher.send_signal(signal.SIGSTOP)
    host.wait_until(lambda: state(launcher.pid) == "T")
    os.kill(first, signal.SIGTERM)
    host.wait_until(lambda: os.listdir(f"/proc/{first}/task") == [str(first)] and state(first) == "Z")
    if stops_torchrun:
        launcher.terminate()
    launcher.send_signal(signal.SIGCONT)
    report = outcome(host, launcher, 1)
    if stops_torchrun:
        assert (report.problems, report["run"]["ending"]) == ([], "interrupted")
    else:
        assert report.first("dead-rank", "killed by SIGTERM", culprits=[1])["confidence"] == "proven"


@pytest.mark.parametrize(
    ("fault", "phrase", "text", "python"),
    [
        ("count", "11 x float32 where ranks 0, 2 call all_reduce(sum) of 10", "all_reduce", "torch13"),
        pytest.param("dtype", "10 x float16 where", "all_reduce", "torch12", marks=pytest.mark.matrix),
        pytest.param(
            "extra-barrier",
            f"ranks.py:{line_of(RANKS, 'all_reduce')}",
            "dist.barrier",
            "torch13",
            marks=pytest.mark.matrix,
        ),
    ],
)
def test_mismatch_while_hanging_and_after_sigkill(host, fault, phrase, text, python):
    torchrun(host, 3, RANKS, fault, python=CACHE / python / "bin/python")

    def all_have_called(report):
        sides = report.problems[0]["data"].get("sides", []) if report.problems else []
        return sum(len(side["ranks"]) for side in sides) == 3

    report = host.report_when(all_have_called)
    report.first("collective-mismatch", phrase, culprits=[1], line=line_of(RANKS, text))
    host.kill_all()
    finding = host.report().first("collective-mismatch", phrase, culprits=[1])
    assert ("a barrier reaches NCCL as an all_reduce of one value" in finding["evidence"]) == (fault == "extra-barrier")


@pytest.mark.matrix
def test_timeouts_fold_into_the_mismatch(host):
    process = torchrun(host, 2, RANKS, "count", TIMEOUT_S=10, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100)
    outcome(host, process, 1).first("collective-mismatch", "did otherwise at this point", culprits=[1])


@pytest.mark.matrix
def test_same_gpu(host, torch_python):
    report = outcome(host, torchrun(host, 2, RANKS, "same-gpu", python=torch_python), 1)
    report.first("duplicate-gpu", "ranks 0-1 both chose the same GPU", line=line_of(RANKS, "set_device"))


@pytest.mark.matrix
def test_killed(host):
    report = outcome(host, torchrun(host, 2, RANKS, "killed"), 1)
    finding = report.first("dead-rank", "killed by SIGKILL", "rank 0, ended by the launcher", culprits=[1])
    # Which advice it is depends on whether this kernel counts the processes that it kills for memory.
    assert "not killed for memory" in finding["fix"] or "run `dmesg" in finding["fix"]
    assert [process["role"] for process in report["processes"]] == ["worker", "worker", "launcher"]


def test_stuck_is_a_warning_until_the_others_time_out(host):
    process = torchrun(host, 2, RANKS, "stuck", TIMEOUT_S=20, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100)
    last_seen = line_of(RANKS, "optimizer.step")
    report = host.report_when(lambda report: report.problems and report["processes"][0]["collectives"] > 5)
    seen_earlier, now = f"last seen at ranks.py:{last_seen}", line_of(RANKS, "signal.pause")
    report.first("missing-rank", "alive", seen_earlier, culprits=[1], line=now, severity="warning")
    outcome(host, process, 1).first("missing-rank", "never joined", culprits=[1], line=last_seen)


@pytest.mark.matrix
def test_healthy_fsdp(host):
    outcome(host, torchrun(host, 2, MORE, "healthy", "fsdp"), 0).assert_silent()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "wrapper", "rule", "culprit", "mark", "phrase"),
    [
        ("uneven", "ddp", "collective-mismatch", 1, "backward", ""),
        ("uneven", "fsdp", "collective-mismatch", 1, "forward", ""),
        ("lone-barrier", "fsdp", "collective-mismatch", 0, "lone-barrier", ""),
        ("skipped-step", "ddp", "collective-mismatch", 1, "caught", "rank 1 caught OutOfMemoryError"),
        ("opposite-orders", "ddp", "deadlock", 2, "opposite-orders", ""),
    ],
)
def test_hang(host, fault, wrapper, rule, culprit, mark, phrase):
    torchrun(host, 3, MORE, fault, wrapper)
    report = host.report_when(
        lambda r: r.problems and r.problems[0]["severity"] == "error" and r.problems[0]["culprit_ranks"]
    )
    report.first(rule, phrase, culprits=[culprit], line=line_of(MORE, f"at: {mark}"))


def test_a_rank_that_dies_on_an_import(host):
    report = outcome(host, torchrun(host, 2, MORE, "import", "ddp"), 1)
    report.first(
        "dead-rank", "ModuleNotFoundError", "not yet called CUDA", culprits=[1], line=line_of(MORE, "at: import")
    )


@pytest.mark.matrix
def test_a_rank_that_times_out_in_gloo_is_not_blamed(host):
    report = outcome(host, torchrun(host, 2, MORE, "gloo", "ddp"), 1)
    report.first("missing-rank", "rank 0 gave up waiting", culprits=[1], line=line_of(MORE, "at: gloo"))
