"""Judges verdicts against their jobs' truths, as docs/contributing/accuracy-benchmark.md defines them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Job = dict[str, Any]  # A line of accuracy_jobs, with a verdict.

RIGHT, UNDECIDED, WRONG = "right", "undecided", "wrong"
LEAST_RIGHT = 0.99


@dataclass(frozen=True)
class Score:
    outcome: str
    reason: str = ""
    is_proven_wrong: bool = False
    is_false_error: bool = False
    is_false_clean: bool = False

    @property
    def breaks_promise(self) -> bool:
        """No loss of evidence excuses these."""
        return self.is_proven_wrong or self.is_false_error or self.is_false_clean


@dataclass(frozen=True)
class Target:
    name: str
    figure: str
    is_met: bool


def alarms_of(job: Job) -> list[dict[str, Any]]:
    return [finding for finding in job["verdict"]["findings"] if finding["severity"] != "note"]


def label(finding: dict[str, Any]) -> str:
    return f"{finding['confidence']} {finding['severity']}[{finding['rule']}]"


def score_warning_of_healthy(truth: dict[str, Any], warning: dict[str, Any]) -> Score:
    named, is_proven = set(warning["culprits"]), warning["confidence"] == "proven"
    if named and named <= set(truth["recovered_from"]):
        return Score(RIGHT)
    if not named <= set(truth["awaited"]):
        return Score(WRONG, f"{label(warning)} accuses the innocent", is_proven_wrong=is_proven)
    if is_proven:
        return Score(WRONG, f"{label(warning)} on a healthy job", is_proven_wrong=True)
    return Score(RIGHT) if truth["has_open_wait"] else Score(UNDECIDED, f"{label(warning)} without a long wait")


def score_healthy(job: Job) -> Score:
    alarms = alarms_of(job)
    if errors := [finding for finding in alarms if finding["severity"] == "error"]:
        is_proven = errors[0]["confidence"] == "proven"
        return Score(WRONG, f"{label(errors[0])} on a healthy job", is_proven_wrong=is_proven, is_false_error=True)
    if not alarms:
        return Score(UNDECIDED, "inconclusive") if job["verdict"]["is_inconclusive"] else Score(RIGHT)
    scores = [score_warning_of_healthy(job["truth"], warning) for warning in alarms]
    return max(scores, key=lambda each: (each.is_proven_wrong, [RIGHT, UNDECIDED, WRONG].index(each.outcome)))


def score_faulty(job: Job) -> Score:
    alarms, truth = alarms_of(job), job["truth"]
    if not alarms and job["verdict"]["is_inconclusive"]:
        return Score(UNDECIDED, "inconclusive")
    if not alarms:
        return Score(WRONG, "clean", is_false_clean=True)
    first = alarms[0]
    named, guilty = set(first["culprits"]), set(truth["guilty"])
    if named == guilty or named in map(set, truth["also_right"]):
        return Score(RIGHT) if first["rule"] in truth["rules"] else Score(UNDECIDED, f"{label(first)} does not fit")
    if named <= guilty:
        return Score(UNDECIDED, f"{label(first)} names {'only some' if named else 'nobody'}")
    whom = "the innocent too" if named & guilty else "the innocent"
    return Score(WRONG, f"{label(first)} accuses {whom}", is_proven_wrong=first["confidence"] == "proven")


def score(job: Job) -> Score:
    return score_healthy(job) if job["truth"]["is_healthy"] else score_faulty(job)


def targets(jobs: Sequence[Job]) -> list[Target]:
    scores = [score(job) for job in jobs]
    full = [each for job, each in zip(jobs, scores) if not job["losses"]]
    right = sum(each.outcome == RIGHT for each in full)
    share = f"{100 * right / len(full):.2f} %" if full else "no such job"
    counts = {
        "no proven verdict is wrong": sum(each.is_proven_wrong for each in scores),
        "no healthy job gets an error": sum(each.is_false_error for each in scores),
        "no hung or failed job is clean": sum(each.is_false_clean for each in scores),
    }
    return [
        Target(f"with full evidence, {LEAST_RIGHT:.0%} are right", share, right >= LEAST_RIGHT * len(full)),
        *(Target(name, str(count), count == 0) for name, count in counts.items()),
    ]
