"""gputrace.report(), as a restart script would use it."""

import dataclasses
import importlib

import pytest
from harness import GPUTRACE, ROOT


@pytest.fixture
def gputrace(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/python")
    module = importlib.import_module("gputrace")
    monkeypatch.setattr(module, "find_command", lambda: str(GPUTRACE))
    return module


def test_the_objects_hold_what_the_json_does(host, gputrace):
    host.finish(
        host.ranks(2, "w = world()\nw.all_reduce(), w.wait()\nallocate(RANK << 40 | 8)\nw.all_reduce(), w.wait()")
    )
    report, document = gputrace.report(host.folder), host.report(host.folder)
    assert (report.run.ending, report.cause.rule, report.cause.action) == ("failed", "out-of-memory", "fix-job")
    assert (report.cause.location.line, report.cause.culprits[0].rank) == (4, 1)
    assert report.processes[0].devices[0].uuid.startswith("GPU-")
    assert report.json == document
    assert dataclasses.asdict(report.run) == document["run"]
    assert set(dataclasses.asdict(report.cause)) == set(document["findings"][0])
    assert set(dataclasses.asdict(report.processes[0])) == set(document["processes"][0]) - {"snapshot"}
    for ignored in ("out-of-memory", ["out-of-memory"]):
        assert gputrace.report(host.folder, run=report.run.id, attempt=0, ignore=ignored).findings[0].suppressed


def test_what_cannot_be_read_raises(host, gputrace):
    with pytest.raises(gputrace.Error, match="^there is no -absent"):
        gputrace.report("-absent")
