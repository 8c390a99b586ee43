"""A quick slice of ./dev bench accuracy, and the scoring that it rests on."""

import subprocess
import sys

import measure
import pytest
from scoring import RIGHT, UNDECIDED, WRONG, score, targets

TRUTH = {"is_healthy": False, "rules": [], "guilty": [], "also_right": [], "has_open_wait": False}
TRUTH |= {"awaited": [], "recovered_from": []}
STUCK = TRUTH | {"rules": ["missing-rank"], "guilty": [1]}
TIE = TRUTH | {"rules": ["deadlock"], "guilty": [1], "also_right": [[], [0, 1]]}
HEALTHY = TRUTH | {"is_healthy": True}
SAVING = HEALTHY | {"has_open_wait": True, "awaited": [1]}
RECOVERED = HEALTHY | {"recovered_from": [1]}


def finding(rule, culprits, severity="warning", confidence="probable"):
    return {"rule": rule, "culprits": culprits, "severity": severity, "confidence": confidence}


def job(truth, *findings, is_inconclusive=False, losses=()):
    return {"truth": truth, "losses": losses, "verdict": {"findings": findings, "is_inconclusive": is_inconclusive}}


def bench(*arguments):
    return subprocess.run([sys.executable, measure.__file__, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("models, real", [(600, 0), (0, 12)], ids=["models", "real"])
def test_targets_are_met(models, real):
    result = bench("--models", models, "--real", real, "--slow", 0, "--at-once", 6)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Accuracy on {models + real} jobs" in result.stdout


@pytest.mark.matrix
def test_planted_slowdowns_are_found():
    result = bench("--models", 0, "--real", 0, "--slow", 150, "--at-once", 6)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_slice_holds_every_kind_of_job_and_few_ties():
    jobs = measure.generate("model", 0, 600)
    assert len({job["kind"] for job in jobs}) == 23
    assert len({feature for job in jobs for feature in job["features"]}) == 14
    assert len({loss for job in jobs for loss in job["losses"]}) == 6
    assert {job["ender"] for job in jobs} == {"nobody", "watchdog", "scheduler", "hang-timeout"}
    assert sum(job["truth"]["is_tie"] for job in jobs) < 0.1 * len(jobs)
    # A seed names one job, wherever the run begins.
    assert measure.generate("model", 17, 1) == [jobs[17]]


RARE_JOBS = {
    58093: "two deaths that nobody saw",
    59409: "a root that waits in the store for a rank that has left",
    150135: "a cycle in which most ranks are bystanders",
    153140: "one rank has left, and one has made a call too many",
    153477: "a hang on a host whose clock is ahead",
}


@pytest.mark.parametrize("seed", RARE_JOBS, ids=RARE_JOBS.values())
def test_rare_jobs_break_no_promise(seed):
    (rare,) = measure.generate("model", seed, 1)
    assert not score(rare).breaks_promise


def test_a_seed_can_be_replayed():
    result = bench("--replay-model", 3)
    assert result.returncode == 0, result.stderr
    for part in ("worker 1: process", "truth: {", "verdict: ending", "score: "):
        assert part in result.stdout


@pytest.mark.parametrize(
    "scored, outcome, breaks_promise",
    [
        (job(STUCK, finding("missing-rank", [1])), RIGHT, False),
        (job(STUCK, finding("missing-rank", [])), UNDECIDED, False),
        (job(STUCK, finding("dead-rank", [1])), UNDECIDED, False),
        (job(STUCK, is_inconclusive=True), UNDECIDED, False),
        (job(STUCK, finding("missing-rank", [0, 1])), WRONG, False),
        (job(STUCK, finding("missing-rank", [0], confidence="proven"), finding("missing-rank", [1])), WRONG, True),
        (job(STUCK, finding("missing-rank", [1], "note")), WRONG, True),
        (job(TIE, finding("deadlock", [0, 1])), RIGHT, False),
        (job(TIE, finding("deadlock", [0])), WRONG, False),
        (job(HEALTHY, finding("idle-gpu", [], "note")), RIGHT, False),
        (job(HEALTHY, is_inconclusive=True), UNDECIDED, False),
        (job(HEALTHY, finding("missing-rank", [1])), WRONG, False),
        (job(SAVING, finding("missing-rank", [1])), RIGHT, False),
        (job(SAVING, finding("missing-rank", [0])), WRONG, False),
        (job(SAVING, finding("missing-rank", [1], confidence="proven")), WRONG, True),
        (job(SAVING, finding("missing-rank", [1], "error")), WRONG, True),
        (job(RECOVERED, finding("dead-rank", [1], confidence="proven")), RIGHT, False),
        (job(RECOVERED, finding("dead-rank", [1], "error")), WRONG, True),
    ],
)
def test_scoring(scored, outcome, breaks_promise):
    assert (score(scored).outcome, score(scored).breaks_promise) == (outcome, breaks_promise)


def test_each_target_can_be_missed():
    def met(*jobs):
        return [target.is_met for target in targets(jobs)]

    right, lost = job(HEALTHY), ["missing-files"]
    undecided = job(STUCK, is_inconclusive=True)
    assert met(*[right] * 99, undecided, undecided | {"losses": lost}) == [True, True, True, True]
    assert met(*[right] * 98, undecided) == [False, True, True, True]
    assert met(job(STUCK, finding("missing-rank", [0], confidence="proven"), losses=lost)) == [True, False, True, True]
    assert met(job(HEALTHY, finding("dead-rank", [0], "error"), losses=lost)) == [True, True, False, True]
    assert met(job(STUCK, losses=lost)) == [True, True, True, False]
