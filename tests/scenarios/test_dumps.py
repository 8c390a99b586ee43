"""Flight Recorder dumps, alone and beside traces."""

import gzip
import os
import pickle
import struct
import textwrap
import time

import pytest
from crafted import FIELDS
from logs import NOW_NS, entry, history, summary, watchdog, write_dump

WAITING = [*history(), entry(6, done=False, line=40)]
PAIR = ("3", "tp")


def write_all(host, odd, usual=WAITING, size=4, **options):
    for rank in range(size):
        if (entries := odd.get(rank, usual)) is not None:
            write_dump(host.folder, rank, entries, size, **options)
    return host.report(".")


@pytest.mark.parametrize("form", ["pickle", "newest-pickle", "json"])
@pytest.mark.parametrize(
    ("change", "field"),
    [({"size": 11}, "count"), ({"name": "broadcast"}, "operation"), ({"input_dtypes": ["Half"]}, "type")],
)
def test_a_mismatch(host, form, change, field):
    report = write_all(host, {2: [*history(), entry(6, done=False, line=41, **change)]}, form=form)
    finding = report.first(
        "collective-mismatch", "the default group", culprits=[2], line=None if form == "json" else 41
    )
    assert (finding["data"]["field"], finding["confidence"], finding["action"]) == (field, "probable", "fix-job")
    assert finding["sources"][0]["file"] == "./dump_2"
    assert report.gaps[-1] == "untraced" and "gputrace run" in report["gaps"][-1]["message"]


@pytest.mark.parametrize("first_record", [0, 5000], ids=["whole", "wrapped"])
def test_ranks_that_are_stuck_on_their_hosts(host, first_record):
    report = write_all(host, {1: history(), 6: history()}, size=8, first_record=first_record)
    assert report.first("missing-rank", "were alive", culprits=[1, 6], line=33)["victim_ranks"] == [0, 2, 3, 4, 5, 7]


def test_ranks_that_are_stuck_on_their_gpus(host):
    stuck = [*history(3), entry(4, done=False), entry(5, done=False), entry(6, done=False)]
    finding = write_all(host, {1: stuck, 3: stuck}, size=8).first("stalled-kernel", culprits=[1, 3])
    assert finding["action"] == "restart"


def test_the_root_is_found_across_groups(host):
    waits_in_pair = [*history(), entry(1, done=False, group=PAIR)]
    report = write_all(host, {2: waits_in_pair, 3: history()}, groups={PAIR: [2, 3]})
    report.first("missing-rank", "group tp (ranks 2-3)", culprits=[3])


def test_one_missing_dump_is_a_suspect_unless_another_rank_is_absent(host):
    write_all(host, {3: None}).first("missing-rank", "probably never joined", culprits=[3])
    write_all(host, {1: history(), 3: None}).first("missing-rank", culprits=[1])


def test_many_missing_dumps_accuse_nobody(host):
    report = write_all(host, dict.fromkeys(range(4, 8)), size=8)
    assert (report["verdict"], report["gaps"][0]["ranks"]) == ("inconclusive", [4, 5, 6, 7])


def test_all_in_one_collective(host):
    assert write_all(host, {}).first("stalled-collective", culprits=[])["action"] == "restart"


def test_all_to_all_may_differ_in_size(host):
    uneven = {rank: [entry(1, "all_to_all", size=rank + 1), entry(2)] for rank in range(4)}
    report = write_all(host, uneven)
    assert (report["findings"], report["verdict"]) == ([], "inconclusive")


@pytest.mark.parametrize("left_over", [{"age": 86400}, {"size": 8}])
def test_a_left_over_of_another_job(host, left_over):
    write_all(host, {1: history(), 3: None})
    write_dump(host.folder, 3, [entry(1, size=99)], **left_over)
    report = host.report(".")
    report.first("missing-rank", culprits=[1])
    assert "dump_3" in next(gap["message"] for gap in report["gaps"] if gap["kind"] == "other-runs")


def test_a_log_says_how_the_absent_rank_ended(host):
    (host.folder / "job.log").write_text(watchdog(0) + summary({1: -9, 0: -15}))
    write_all(host, {1: None}).first("dead-rank", "SIGKILL", culprits=[1])


def test_one_that_is_gzipped_and_one_that_is_cut_off(host):
    write_all(host, {1: history()})
    first, last = host.folder / "dump_0", host.folder / "dump_3"
    (host.folder / "dump_0.gz").write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    last.write_bytes(last.read_bytes()[:300])
    report = host.report(".")
    report.first("missing-rank", culprits=[1])
    assert "dump_3" in next(gap["message"] for gap in report["gaps"] if gap["kind"] == "unreadable")


class Runs:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("dump_0", pickle.dumps({"version": "2.4", "entries": [Runs()]}, 2), "plain"),
        ("dump_0", b"\x80\x02" + b"(" * 1000, "limit"),
        ("dump_0", b'{"pg_config":' + b"[" * 1000, "limit"),
        ("dump_0", pickle.dumps([1, 2, 3]), "neither its version"),
        ("dump", pickle.dumps({"version": "2.4", "entries": []}), "must end in the rank"),
    ],
    ids=["code", "deep-pickle", "deep-json", "other-data", "no-rank"],
)
def test_what_is_refused(host, name, content, phrase):
    (host.folder / name).write_bytes(content)
    result = host.tool("report", name)
    assert (result.returncode, phrase in result.stderr, name in result.stderr) == (2, True, True), result.stderr
    assert not (host.folder / "was-run").exists()


@pytest.mark.parametrize(("size", "rule"), [(11, "collective-mismatch"), (None, "missing-rank")])
def test_a_dump_stands_in_for_a_rank_that_left_no_trace(host, size, rule):
    text = """
        comm = world()
        for step in range(3): comm.all_reduce(10), comm.wait()
        if RANK == 1: time.sleep(1000)
        comm.all_reduce(10), comm.wait()
    """
    host.ranks(3, "import time" + textwrap.dedent(text))
    host.report_of_hang()
    offset, form = FIELDS["rank"]
    for trace in host.traces():
        if struct.unpack_from(form, trace.read_bytes(), offset) == (1,):
            trace.unlink()
    entries = history(3) + ([entry(4, size=size, done=False)] if size else [])
    write_dump(host.folder, 1, entries, 3, age=(NOW_NS - time.time_ns()) // 10**9 + 3)
    report = host.report(".", "dump_1")
    assert [process["traced"] for process in report["processes"][:3]] == [True, False, True]
    assert (report["findings"][0]["rule"], report["findings"][0]["culprit_ranks"]) == (rule, [1]), report.outline()
