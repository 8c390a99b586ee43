"""The committed jobs keep their verdicts, and the tools that keep and replay jobs show a change."""

import pytest
from anonymous_jobs import copy_anonymously
from harness import GPUTRACE, PYTHON, ROOT
from stored_jobs import COMMITTED, JobStore, jobs_in
from verdicts import changes


@pytest.mark.parametrize("job", jobs_in(COMMITTED), ids=lambda job: job.name)
def test_a_committed_job_keeps_its_verdict(job):
    changed = changes(job, GPUTRACE)
    assert not changed, "\n".join([*changed, "If the new verdict is right, run ./dev verdicts --accept"])


@pytest.fixture
def job(host):
    """Stored while it hangs, and read after it has been killed and its script and traces have gone."""
    host.store = JobStore(host.folder / "jobs", "test_file.py::test_hang", host, GPUTRACE, [host.folder])
    host.ranks(3, "w = world()\nw.all_reduce(10 + RANK % 2)\nw.wait()")
    host.report_when(lambda report: sum(process["collectives"] for process in report["processes"]) == 3)
    host.kill_all()
    for path in [host.folder / "job.py", *host.traces()]:
        path.unlink()
    (job,) = jobs_in(host.folder / "jobs")
    return job


def verdicts(host, *arguments, status):
    command = [PYTHON, ROOT / "tests/scenarios/verdicts.py", "jobs", *arguments]
    return host.run(*command, machine=None, preload=None, status=status).stdout


def edit_first_finding(job, **fields):
    record = job.record
    record["verdict"]["findings"][0] |= fields
    job.save(record)


def test_a_changed_verdict_is_shown_until_it_is_accepted(host, job):
    assert {process["state"] for process in job.report(GPUTRACE)["processes"]} == {"running"}
    assert verdicts(host, "--wording", status=0) == "0 of 1 verdicts changed\n"

    edit_first_finding(job, summary="other words")
    verdicts(host, status=0)
    assert "-     summary: other words" in verdicts(host, "--wording", status=1)

    edit_first_finding(job, culprit_ranks=[2])
    shown = verdicts(host, status=1).splitlines()
    (removed,), (added,) = ([line for line in shown if line.startswith(sign)] for sign in "-+")
    assert "culprit_ranks [2]" in removed
    assert all(part in added for part in ("error[collective-mismatch]", "culprit_ranks [1]", "job.py:3"))

    verdicts(host, "--accept", status=0)
    verdicts(host, "--wording", status=0)


def test_an_anonymous_copy_has_the_same_verdict_and_no_local_folder(host, job):
    copy = copy_anonymously(job, host.folder / "copies", GPUTRACE)
    original, anonymous = (str(one.report(GPUTRACE)) for one in (job, copy))
    assert str(host.folder) in original and str(host.folder) not in anonymous
    copy.save(copy.record | {"verdict": job.record["verdict"]})
    assert changes(copy, GPUTRACE) == []
