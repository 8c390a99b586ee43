"""Prints one job in full: its programs, its truth, and what the analysis made of it."""

from __future__ import annotations

from typing import Any

from scoring import Job, label, score

LISTED_APART = ("workers", "failed_attempt", "groups", "processes")


def step_text(step: dict[str, Any], plan: dict[str, Any]) -> str:
    words = [f"{step['iteration']:>3}  line {step['line']:<3} {step['action']:<12} {step['label']}"]
    if step["group"] >= 0:
        words.append(f"on {plan['groups'][step['group']]['name']}#{step['group']}")
    words += [f"{kind}({count}{f', rank {peer}' if peer >= 0 else ''})" for kind, count, peer in step["messages"]]
    words += [f"{name}={step[name]}" for name in ("is_async", "number") if step[name]]
    if step["action"] in ("pause", "raise"):
        words.append(f"{step['milliseconds']} ms")
    return " ".join(words)


def print_programs(job: Job) -> None:
    plan = job["plan"]
    for index, (worker, outcome) in enumerate(zip(plan["workers"], job["outcome"])):
        process = plan["processes"][worker["process"]]
        place = f"rank {process['rank']} of world {process['world']} on host {process['host']}"
        print(f"\nworker {index}: process {worker['process']}, {place}; {outcome['fate']}")
        for position, step in enumerate(worker["steps"], 1):
            print("  =>" if position == outcome["steps_begun"] else "    ", step_text(step, plan))
        for step in worker["graph"]:
            print("graph", step_text(step, plan))


def print_job(job: Job) -> None:
    plan, verdict = job["plan"], job["verdict"]
    print("Steps start with their iteration. The arrow marks the last that the executor began.")
    print_programs(job)
    print("\ngroups:", ", ".join(f"{group['name']}#{n} {group['workers']}" for n, group in enumerate(plan["groups"])))
    print("settings:", {name: value for name, value in plan.items() if value and name not in LISTED_APART})
    print(f"seed {job['seed']}: {job['kind']}; features {job['features']}; losses {job['losses']}")
    print("truth:", {name: value for name, value in job["truth"].items() if value})
    print(f"verdict: ending {verdict['ending']}{', inconclusive' if verdict['is_inconclusive'] else ''}")
    for finding in verdict["findings"]:
        print(f"  {label(finding)} processes {finding['culprits']}: {finding['summary']}")
        for line in finding["evidence"]:
            print(f"      {line}")
    print(verdict.get("text", ""), end="")
    print(f"score: {score(job).outcome} {score(job).reason}")
