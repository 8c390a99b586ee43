"""A pytest plugin that chooses how much of the suite runs, and starts the slow tests first."""

from __future__ import annotations

from collections.abc import Collection

import pytest

# The markers that each tier leaves out.
TIERS = {"quick": {"large", "matrix"}, "main": {"matrix"}, "all": set()}


def in_matrix_except(cases: Collection[str], *kept: str) -> list[object]:
    """Parameters for a test of which CI can afford only some cases."""
    if unknown := set(kept) - set(cases):
        raise ValueError(f"there is no case {unknown}")
    return [case if case in kept else pytest.param(case, marks=pytest.mark.matrix) for case in cases]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tier", choices=TIERS, default="all", help="the part of the suite to run (default: all)")


def markers_of(test: pytest.Item) -> set[str]:
    return {marker.name for marker in test.iter_markers()}


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    left_out = TIERS[config.getoption("tier")]
    config.hook.pytest_deselected(items=[test for test in items if markers_of(test) & left_out])
    items[:] = [test for test in items if not markers_of(test) & left_out]
    # A slow test that started last would keep one worker busy while the others idle.
    items.sort(key=lambda test: not markers_of(test) & TIERS["quick"])
