"""The HTML report, in headless Chromium."""

import contextlib
import os
import pty
import re
import subprocess

import pytest
from harness import BUILD, BUSY_HOST, GPUTRACE, PROGRAMS, PYTHON, SHIM, marked_line
from logs import entry, history, traceback, write_dump
from machine_jobs import fault_line, trained
from test_attach import STUCK
from viewers import HOSTILE, build_nvtx, chromium, new_page, record_kernel_runs

pytestmark = pytest.mark.large
# Moves the pointer over the whole timeline, and collects what it is told.
SWEEP = """() => {
    const canvas = document.querySelector("canvas"), tip = document.querySelector(".tooltip"), seen = new Set();
    const box = canvas.getBoundingClientRect();
    for (let y = box.top; y < box.bottom; y += 15) {
        for (let x = box.left + 200; x < box.right; x += 6) {
            canvas.dispatchEvent(new PointerEvent("pointermove", {clientX: x, clientY: y}));
            if (!tip.hidden) seen.add([...tip.children].map((line) => line.textContent).join("|"));
        }
    }
    return [...seen].join("\\n");
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, host, *command, status, machine=None, **options):
    """The page, which must raise no error and ask for nothing but itself."""
    arguments = [*(command or ["report"]), "--format", "html", "-o", "report.html"]
    host.run(GPUTRACE, *arguments, machine=machine, preload=None, status=status)
    address = (host.folder / "report.html").as_uri()
    trouble = []
    with new_page(browser, **options) as page:
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address)
        assert trouble == []
        yield page
    assert trouble == []


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def test_a_mismatch_in_every_picture(host, browser):
    host.run(PROGRAMS / "demo", machine="--gpu A100:80:32:8 --mismatch finish", CUDA_VISIBLE_DEVICES="4,5,6,7")
    finding = host.report().first("collective-mismatch")
    with opened(browser, host, status=1) as page:
        sections = page.eval_on_selector_all("section", "nodes => nodes.map((node) => node.id)")
        assert sections == ["findings", "machines", "steps", "memory", "collectives", "timeline", "stacks"]
        assert texts(page, ".finding h3") == [finding["summary"]]
        assert finding["location"]["source"].strip() in texts(page, ".source")[0]
        assert texts(page, ".gpu.culprit") == ["GPU 5 A100 rank 1 cuda:1"]
        assert texts(page, ".gpu.masked .model b") == [f"GPU {index}" for index in range(4)]

        assert texts(page, "th.marked") == [str(finding["data"]["sequence"])]
        assert texts(page, "tr:has(.odd) th") == ["rank 1"]
        page.hover(".grid .odd")
        # A short checkout's path is shown whole.
        call, place = re.escape("all_reduce(sum) of 11 x float32"), r"[^|]*\bdemo\.cu:19"
        assert re.match(f"{call} rank 1, collective 8 {place}", texts(page, ".tooltip")[0])

        assert "not GPU times" in texts(page, "#timeline .lead")[0]
        page.click("button:text-is('All')")
        assert re.search(rf"{call}\|{place}\|", page.evaluate(SWEEP))
        picture = "document.querySelector('canvas').toDataURL()"
        before = page.evaluate(picture)
        page.click("button:text-is('Zoom in')")
        assert page.evaluate(picture) != before

        assert texts(page, ".finding .frame") == []
        page.click(".finding.error summary:text-is('Stack')")
        page.wait_for_selector(".finding .frame")
        assert "demo.cu:19" in texts(page, ".finding .frame")[0]


def test_a_healthy_job_in_both_themes_and_without_scripts(host, browser):
    host.finish(host.ranks(2, "w = world(); w.all_reduce(); w.wait()"))

    def is_dark(page):
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 128

    for scheme in ("light", "dark"):
        with opened(browser, host, status=0, color_scheme=scheme) as page:
            assert texts(page, ".verdict") == ["no problems found"]
            assert page.locator(".culprit, .waiting, .marked").count() == 0
            assert page.locator(".grid .finished").count() == 2
            assert is_dark(page) == (scheme == "dark")
            page.click("nav button")
            assert is_dark(page) != (scheme == "dark")
    with opened(browser, host, status=0, java_script_enabled=False) as page:
        assert "no problems found in 2 launches and 2 collectives" in page.inner_text("body")


def test_a_tie_accuses_nobody(host, browser):
    host.finish(host.ranks(2, "w = world(); w.all_reduce(10 + RANK); w.wait()", machine="--mismatch finish"))
    with opened(browser, host, status=1) as page:
        assert (page.locator(".grid .tied").count(), page.locator(".grid .odd, .gpu.culprit").count()) == (2, 0)


def test_an_overwritten_divergence_is_not_placed_at_a_later_call(host, browser):
    job = "w = world(); [(w.all_reduce(11 if (RANK, n) == (1, 4) else 10), w.wait()) for n in range(900)]"
    host.finish(host.ranks(2, job, machine="--mismatch finish", GPUTRACE_BUFFER="256K"))
    with opened(browser, host, status=1) as page:
        assert "those calls were overwritten" in texts(page, "#collectives summary")[0]
        assert page.locator(".grid .odd, .grid .tied").count() == 0 < page.locator(".grid .lost").count()


def test_the_full_gpu_is_the_one_marked(host, browser):
    job = "from gpu import *; allocate(); cudart.cudaSetDevice(1); allocate(40 << 30)"
    host.run(PYTHON, host.script(job), machine=BUSY_HOST, CUDA_VISIBLE_DEVICES="2,6,7", status=1)
    with opened(browser, host, status=1) as page:
        assert (texts(page, ".gpu.culprit .model b"), texts(page, ".gpu.fine .model b")) == (["GPU 6"], ["GPU 2"])
        assert texts(page, ".gpu.idle:not(.masked)") == ["GPU 7 A100 not used cuda:2"]
        assert "cudaErrorMemoryAllocation" in page.evaluate(SWEEP)


@pytest.mark.parametrize("traced", [True, False])
def test_attach(host, browser, traced):
    machine = f"--state {host.folder}/state"
    launcher = host.ranks(3, STUCK, machine=machine, preload=SHIM if traced else None)
    host.wait_until(lambda: len(list(host.folder.glob("ready*"))) == 3)
    host.wait_until(lambda: host.tool("attach", "--fail-on", "warning", launcher.pid).returncode == 1)
    with opened(browser, host, "attach", launcher.pid, status=0, machine=machine) as page:
        assert texts(page, ".finding.warning .rule") == ["missing-rank"]
        line = marked_line(host.folder / "job.py", "at: stuck")
        assert texts(page, "#stacks .card > details > summary")[0].startswith(f"rank 1main threadjob.py:{line}")
        assert texts(page, ".gpu.culprit .model b") == ["GPU 1"]
        if traced:
            assert texts(page, "tr:has(.absent.odd) th") == ["rank 1"]
            assert "has not returned" in page.evaluate(SWEEP)


def test_hostile_names_stay_text(host, browser):
    build_nvtx(host)
    name = HOSTILE.replace("/", "") + ".py"
    job = f"""
        from gpu import *
        w = world()
        ctypes.CDLL("./libnvtx.so").push({HOSTILE.encode()!r} + b"\\xff")
        def work():
            w.all_reduce(), w.wait()
            raise RuntimeError({HOSTILE!r})
        work.__code__ = work.__code__.replace(co_name={HOSTILE!r})
        work()
    """
    host.run(PYTHON, host.script(job, name), machine=["--gpu", f"{HOSTILE}:80:32".replace(";", "")], status=1)
    shown = HOSTILE.replace("\u202e", r"\xe2\x80\xae")
    with opened(browser, host, status=1) as page:
        page.evaluate("document.querySelectorAll('details').forEach((node) => (node.open = true))")
        page.wait_for_selector("#plain")
        assert shown + r"\xff" in page.evaluate(SWEEP)
        assert page.title().startswith(shown.replace("/", ""))
        for selector in (".finding", ".function", "#plain", ".model span"):
            assert "</script><img src=x onerror=alert(1)>" in page.locator(selector).first.text_content()
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
        assert "\u202e" not in page.content()


def test_kernel_runs_are_the_only_gpu_times(host, browser):
    record_kernel_runs(host)
    with opened(browser, host, status=0) as page:
        assert "Tracks marked GPU" in texts(page, "#timeline .lead")[0]
        lines = page.evaluate(SWEEP).splitlines()
        assert [line.split("|")[0] for line in lines if "on the GPU" in line] == ["scale", "scale"]


def test_steps_and_memory_of_one_rank(host, browser):
    text = """
        for step in range(40):
            from_loader(time.sleep, 0.06)  # fault
            allocate(256 << 20)
            trainer.step()
    """
    trained(host, text)
    with opened(browser, host, status=0) as page:
        place = f"at job.py:{fault_line(host)}"
        assert f"waiting for data {place}" in texts(page, "#steps .facts tr")[1]
        assert "grows by 256 MiB in each step" in texts(page, "#memory .chip")
        page.locator("#memory svg").hover()
        assert re.match(r"from step \d+ at most [\d.]+ GiB", texts(page, ".tooltip")[0])


def test_logs_and_dumps(host, browser):
    for rank in range(4):
        write_dump(host.folder, rank, [*history(), entry(6, size=10 + (rank == 2), done=False)])
    with opened(browser, host, "report", ".", status=1) as page:
        assert (texts(page, "th.marked"), texts(page, "#machines")) == (["6"], [])
    (host.folder / "job.log").write_text(traceback("ValueError: <img src=x onerror=alert(1)>", 1))
    with opened(browser, host, "report", "job.log", status=1) as page:
        assert "<img src=x" in texts(page, "#findings")[0]
    (host.folder / "job.log").write_text("")
    with opened(browser, host, "report", "job.log", status=3) as page:
        assert texts(page, ".verdict") == ["inconclusive"]


def test_1024_ranks(host, browser):
    arguments = [f"{host.folder}/", "1024", "200", "1", "1", "777"]
    subprocess.run([BUILD / "benchmarks/write_job", *arguments], check=True)
    try:
        with opened(browser, host, status=1) as page:
            assert (host.folder / "report.html").stat().st_size < 1 << 20
            assert page.locator("*").count() < 3000
            assert texts(page, ".grid tr + tr th") == ["rank 777", "ranks 0-776, 778-1023"]
            assert texts(page, "th.marked") == ["200"]
            assert texts(page, ".host h3") == ["node978 GPUs"]
            assert (page.locator(".dots i").count(), texts(page, ".node:has(.culprit)")) == (1024, ["node97"])
            page.click(".node:has-text('node127')")
            assert texts(page, ".host .user b")[-1] == "rank 1023"
            assert "the line marks rank 777" in texts(page, "#steps h3")[1]
            assert "rank 777: 70 GiB of 80 GiB" in texts(page, "#memory summary")[0]
            page.uncheck("#collectives input")
            assert page.locator(".grid tr + tr").count() == 1024
    finally:
        for trace in host.traces():
            trace.unlink()


def test_a_terminal_gets_advice_instead_of_markup(host):
    host.run(PROGRAMS / "demo", machine="--mismatch finish")
    master, terminal = pty.openpty()
    command = [GPUTRACE, "report", "--format", "html"]
    result = subprocess.run(command, cwd=host.folder, stdout=terminal, stderr=subprocess.PIPE, text=True, timeout=60)
    os.close(master), os.close(terminal)
    assert result.returncode == 2 and "--output report.html" in result.stderr
