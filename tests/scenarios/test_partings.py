"""Why ranks part, without a framework: whole stacks, the source around them, and exceptions."""

import textwrap

import pytest
from harness import CACHE, GPUTRACE, PYTHON, SOURCES, marked_line

# sys.monitoring came with 3.12.
MONITORED = [
    pytest.param(12, marks=pytest.mark.large),
    *(pytest.param(minor, marks=pytest.mark.matrix) for minor in (13, 14)),
]
ANY_PYTHON = [None, *(pytest.param(minor, marks=pytest.mark.matrix) for minor in range(9, 15))]


def start(host, size, text, minor=None, watched=False, **options):
    python = CACHE / f"python3.{minor}/bin/python" if minor else PYTHON
    script = host.script("from gpu import *\nw = world()\n" + textwrap.dedent(text))
    command = [PYTHON, SOURCES / "python/launch.py", size, python, script]
    return (
        host.start(GPUTRACE, "run", "--", *command, preload=None, **options)
        if watched
        else host.start(*command, **options)
    )


def fault(host):
    return marked_line(host.folder / "job.py", "# fault")


def error_of(host):
    return host.report_when(lambda report: any(each["severity"] == "error" for each in report.problems))


def assert_passes(host, size, text, minor=None):
    host.kill_all()
    for path in [*host.traces(), *host.folder.glob("*.id")]:
        path.unlink()
    assert host.finish(start(host, size, text, minor)).returncode == 0
    host.report().assert_silent()


def test_a_call_under_a_condition_on_the_rank_decides_a_tie(host):
    text = """
        def save():
            w.all_gather()  # fault
        for step in range(6):
            w.all_reduce()
            w.wait()
            if step == 3 and (
                RANK == 0  # not "rank: else"
            ):
                save()
    """
    start(host, 2, text)
    phrase = "only rank 0 calls all_gather of 10 x float32 at step 3, under the condition at job.py:9"
    error_of(host).first("collective-mismatch", phrase, "out of the condition", culprits=[0], line=fault(host))
    assert_passes(host, 2, text.replace("RANK == 0", "True"))


@pytest.mark.parametrize("call", ["[w.all_reduce() for _ in 'a']", "(lambda: w.all_reduce())()", "hook()"])
def test_a_lambda_or_a_comprehension_does_not_run_the_loop_that_it_is_written_in(host, call):
    text = f"""
        for _ in range(1):
            hook = lambda: w.all_reduce()
        spikes = [[], [3]][RANK]
        for step in range(6):
            if step in spikes:
                w.all_gather()  # fault
            {call}
            w.wait()
    """
    start(host, 2, text)
    error_of(host).first("collective-mismatch", "rank 1 calls all_gather", culprits=[1], line=fault(host))
    assert_passes(host, 2, text.replace("[[], [3]]", "[[3], [3]]"))


def test_an_early_return_is_a_condition_too_also_in_a_redacted_pack(host):
    start(
        host,
        2,
        """
        def log():
            if RANK != 1:
                return
            w.all_gather()  # fault
        w.all_reduce()
        log()
        w.broadcast()
        w.wait()
        """,
    )
    error_of(host)
    line = fault(host)
    assert host.tool("pack", "--redact", "-o", "job.pack").returncode == 0
    (host.folder / "job.py").unlink()
    finding = host.report("job.pack").first("collective-mismatch", culprits=[1], line=line)
    assert finding["data"]["reason"] == "rank-condition"


@pytest.mark.parametrize(
    ("size", "steps", "phrase"),
    [(2, 9, "rank 1 ran 9 steps and rank 0 ran 8"), (3, 7, "ranks 0, 2 ran 8 steps and rank 1 ran 7")],
)
def test_uneven_steps(host, size, steps, phrase):
    text = f"""
        def train():
            for step in range({steps} if RANK == 1 else 8):
                w.broadcast()
                w.all_reduce()
                w.wait()
        for epoch in range(1):
            train()
            w.all_gather()
            w.wait()
    """
    start(host, size, text)
    report = host.report_when(lambda report: report.problems and report.problems[0]["culprit_ranks"] == [1])
    report.first("collective-mismatch", phrase, "the same number of batches")
    assert_passes(host, size, text.replace(f"{steps} if", "8 if"))


@pytest.mark.parametrize("ending", ["w.all_gather()", "pass"])
def test_the_first_place_where_paths_part_though_sizes_agree(host, ending):
    start(
        host,
        3,
        f"""
        for step in range(9):
            if (RANK, step) != (2, 4):
                w.all_reduce()
            w.all_reduce()  # fault
            w.wait()
        {ending}
        w.wait()
        """,
    )
    report = host.report_when(lambda report: report.problems and report.problems[0]["culprit_ranks"] == [2])
    finding = report.first("collective-mismatch", "the sizes agreed", line=fault(host))
    assert finding["data"]["sequence"] == 9 and "pad" not in finding["fix"]


LEGAL_PAIRS = """
    for step in range(6):
        if step % SIZE == RANK:
            w.all_reduce(1)
        else:
            w.all_reduce(1)
        w.broadcast()
"""


def test_barriers_may_pair_up_from_different_lines(host):
    assert_passes(host, 2, LEGAL_PAIRS + "    w.wait()")


def test_such_pairs_are_not_blamed_for_a_later_mismatch(host):
    start(host, 2, LEGAL_PAIRS + "    w.all_reduce(10 + RANK)  # fault\n    w.wait()")
    error_of(host).first("collective-mismatch", "pad it", culprits=[], line=fault(host))


def test_the_frame_that_differs_may_be_in_a_package(host):
    (host.folder / "site-packages").mkdir()
    package = "def forward(w, image):\n    if image:\n        w.all_gather(48)\n    w.all_gather(12)\n"
    host.script(package, "site-packages/towers.py")
    text = """
        import sys
        sys.path.append("site-packages")
        from towers import forward
        for step in range(5):
            forward(w, (RANK, step) != (1, 3))  # fault
            w.wait()
    """
    start(host, 2, text)
    finding = error_of(host).first("collective-mismatch", "their paths part in forward", culprits=[1], line=fault(host))
    assert [side["from"].rpartition("/")[2] for side in finding["data"]["sides"]] == ["towers.py:4", "towers.py:3"]
    assert "pad" not in finding["fix"]


SKIPPING = """
    cache = {}
    def load(step):
        if step == 3 and RANK in BAD:
            open("3.png")  # fault
    for step in range(8):
        try:
            cache[RANK * step]
        except KeyError:
            cache[RANK * step] = step
        try:
            load(step)
        except OSError:
            continue
        w.all_reduce()
        w.wait()
"""


@pytest.mark.parametrize("minor", MONITORED)
@pytest.mark.parametrize(
    ("bad", "ending"), [([0], "w.all_gather(), w.wait()"), ([1, 2], "w.all_gather(), w.wait()"), ([0], "")]
)
def test_a_caught_exception_that_skipped_a_step_outranks_the_vote(host, minor, bad, ending):
    start(host, 3, SKIPPING.replace("BAD", str(bad)) + "    " + ending, minor)
    report = host.report_when(lambda report: report.problems and report.problems[0]["culprit_ranks"] == bad)
    rule = "collective-mismatch" if ending else "dead-rank"
    report.first(
        rule, "No such file or directory: '3.png'", "went on from job.py:14", "skip a step together", line=fault(host)
    )


def test_a_dummy_batch_in_place_of_the_skip_works(host):
    assert_passes(host, 3, SKIPPING.replace("BAD", "[0]").replace("continue", "pass"))


@pytest.mark.parametrize("minor", MONITORED)
def test_exceptions_as_control_flow_explain_nothing(host, minor):
    text = SKIPPING.replace("BAD", "[0, 1, 2]")
    assert_passes(host, 3, text, minor)
    start(
        host,
        3,
        text + "    w.all_reduce(10 + (RANK == 0)), w.wait()",
        minor,
        GPUTRACE_RUN_ID="second",
        TORCHELASTIC_RESTART_COUNT=1,
    )
    report = host.report_when(lambda report: report.problems and report.problems[0]["culprit_ranks"])
    assert "reason" not in report.first("collective-mismatch", "pad it", culprits=[0])["data"]


@pytest.mark.parametrize("minor", [pytest.param(11, marks=pytest.mark.matrix)])
def test_an_older_python_gives_the_step_and_a_gap(host, minor):
    start(host, 2, SKIPPING.replace("BAD", "[0]") + "    w.all_gather(), w.wait()", minor)
    report = error_of(host)
    assert report.first("collective-mismatch", "rank 1 ran 8 steps and rank 0 ran 7")["step"] == 7
    assert "caught-exceptions" in report.gaps


@pytest.mark.parametrize("minor", MONITORED)
def test_the_job_keeps_every_tool_id_and_its_objects_die_as_before(host, minor):
    text = """
        import sys, weakref
        class Error(Exception): pass
        w.all_reduce(), w.wait()
        try:
            raise Error
        except Error as error:
            reference = weakref.ref(error)
            w.all_reduce(), w.wait()
        assert reference() is None
        seen = []
        for tool in range(6):
            sys.monitoring.use_tool_id(tool, "mine")
            sys.monitoring.register_callback(tool, sys.monitoring.events.RAISE, lambda *_: seen.append(1))
            sys.monitoring.set_events(tool, sys.monitoring.events.RAISE)
        try:
            raise Error
        except Error:
            assert len(seen) == 6
    """
    assert_passes(host, 2, text, minor)


HELD_UP = """
    import threading
    class Prefetcher:
        def __enter__(self): pass
        def __exit__(self, kind, *_):
            if kind: threading.Event().wait()
    def train():
        for step in range(6):
            if (RANK, step) == (1, 3):
                raise KeyError("labels")  # fault
            w.all_reduce(), w.wait()
"""


@pytest.mark.parametrize("minor", ANY_PYTHON)
def test_an_exception_behind_a_collective_in_finally(host, minor):
    start(host, 2, HELD_UP + "    try:\n        train()\n    finally:\n        w.all_reduce(1), w.wait()", minor)
    finding = error_of(host).first(
        "collective-mismatch", "rank 1 raised KeyError: labels", culprits=[1], line=fault(host)
    )
    assert finding["confidence"] == "proven"


@pytest.mark.parametrize("minor", ANY_PYTHON)
def test_an_exception_behind_an_exit_that_never_returns(host, minor):
    start(host, 2, HELD_UP + "    with Prefetcher():\n        train()", minor, watched=True)
    error_of(host).first("dead-rank", "rank 1 raised KeyError: labels", "held up at", culprits=[1], line=fault(host))


def test_a_rank_that_is_at_work_in_a_handler_has_not_failed(host):
    text = """
        w.all_reduce(), w.wait()
        try:
            if RANK == 0: open("cache")
        except FileNotFoundError:
            time.sleep(1000)  # fault
        w.all_reduce(), w.wait()
    """
    start(host, 2, text, watched=True)
    host.report_of_hang().first("missing-rank", "sleeping", culprits=[0], line=fault(host), severity="warning")


IMPATIENT = """
    import threading
    w.all_reduce(), w.wait()
    if RANK == 0: threading.Timer(9, os.abort).start()
"""


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("while True: sum(range(10**5))", "busy on the CPU"),
        ("queue.Queue().get()", "blocked on a lock, a queue or another thread, in get at queue.py"),
        ("os.read(os.pipe()[0], 1)", "blocked on a pipe"),
        ("(pair := socket.socketpair())[0].recv(1)", "blocked on a socket"),
    ],
)
def test_what_the_absent_rank_did_is_known_after_the_job(host, statement, words):
    text = f"    import queue, socket\n    if RANK == 1:\n        {statement}  # fault\n    w.all_reduce(), w.wait()"
    host.finish(start(host, 2, IMPATIENT + text, watched=True))
    finding = host.report().first("missing-rank", "was then at", words, culprits=[1], line=fault(host))
    assert finding["data"]["busy"] == ("busy" in words)


def test_without_a_sighting_the_calls_on_either_side_are_given(host):
    loop = """
    for step in range(6):
        w.all_reduce()
        w.wait()
        if (RANK, step) == (1, 3): time.sleep(1000)
        w.broadcast(root=1)
    """
    host.finish(start(host, 2, IMPATIENT + loop))
    host.report().first("missing-rank", "last seen at job.py:10", "next call was at job.py:12", culprits=[1])
