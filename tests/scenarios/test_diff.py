"""gputrace diff, on two runs of which each is kept as a pack."""

import pytest
from machine_jobs import fault_line, figures, preloaded, trained, under_run

JOB = """
    weights = allocate({weights} << 20)
    for step in range({steps}):
        from_loader(time.sleep, {loading})  # fault
        trainer.forward("{kernel}"), trainer.step()
        trainer.world and trainer.world.all_reduce({count})
"""
USUAL = {"weights": 512, "steps": 8, "loading": 0, "kernel": "attention", "count": 10}


def record(host, name, machine="", ranks=None, above="", run=preloaded, variables=None, **changes):
    text = f"\n    {above}" + JOB.format(**USUAL | changes)
    trained(host, text, machine, ranks, run=run, **variables or {})
    assert host.tool("pack", "-o", name).returncode == 0
    for path in [*host.traces(), *host.folder.glob("*.group")]:
        path.unlink()


def differences(host, status=1):
    listed = figures(host, "diff", "good", "bad", status=status)["differences"]
    return [each for each in listed if each["matters"]]


@pytest.mark.parametrize("ranks", [None, 2])
def test_moved_lines_addresses_and_another_gpu_are_no_difference(host, ranks):
    record(host, "good", ranks=ranks)
    moved = "cudart.cudaFree(allocate(64))\n\n\n"
    record(host, "bad", ranks=ranks, above=moved, steps=12, variables={"CUDA_VISIBLE_DEVICES": "3,2,1,0"})
    assert differences(host, status=0) == []
    assert "no difference that matters" in host.tool("diff", "good", "bad").stdout


def test_the_likeliest_cause_comes_first(host):
    record(host, "good", ranks=2)
    record(
        host,
        "bad",
        "--gpu H100:90:80:4 --driver 13010",
        2,
        variables={"NCCL_ALGO": "Tree"},
        kernel="math",
        weights=4096,
    )
    found = differences(host)
    assert list(dict.fromkeys(each["kind"] for each in found)) == ["version", "setting", "machine", "work", "memory"]
    by_kind = {each["kind"]: each for each in reversed(found)}
    assert [by_kind["setting"][name] for name in ("what", "good", "bad")] == ["NCCL_ALGO", None, "Tree"]
    assert by_kind["work"]["good"].startswith("attention at") and by_kind["work"]["bad"].startswith("math at")
    assert by_kind["memory"]["location"]["line"] == fault_line(host) - 2


def test_a_collectives_size(host):
    record(host, "good", ranks=2)
    record(host, "bad", ranks=2, count=5000)
    (work,) = differences(host)
    assert "of 10 x" in work["good"] and "of 5000 x" in work["bad"].replace(",", "")


def test_sizes_that_vary_by_chance_are_no_difference(host):
    record(host, "good", ranks=2, count="10 + step")
    record(host, "bad", ranks=2, count="30 + step")
    assert differences(host, status=0) == []


def test_step_time_by_line_on_the_rank_that_changed(host):
    record(host, "good", ranks=2, run=under_run, steps=20)
    record(host, "bad", ranks=2, run=under_run, steps=20, above="\n\n", loading="0.15 * RANK")
    line = differences(host)[0]
    assert (line["kind"], line["rank"], line["location"]["line"]) == ("time", 1, fault_line(host))
    assert "waiting for data" in line["what"]


def test_runs_of_one_folder_by_their_ids(host):
    for name in ("monday", "tuesday"):
        preloaded(host, f"allocate(), launch('{name}', None)", GPUTRACE_RUN_ID=name)
    (work,) = figures(host, "diff", "monday", "tuesday", status=1)["differences"]
    assert work["kind"] == "work"
    result = host.tool("diff", "monday", "wednesday")
    assert result.returncode == 2 and "wednesday" in result.stderr
