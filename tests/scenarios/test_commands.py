"""The commands: their output, exit statuses and messages."""

import json
import os
import pty
import signal
import subprocess

import pytest
from harness import BUILD, GPUTRACE, PROGRAMS, PYTHON, ROOT, SOURCES, marked_line

FAULTS = PROGRAMS / "faults_shared"


@pytest.fixture
def faulty(host):
    host.run(FAULTS, "other-gpu", CUDA_VISIBLE_DEVICES="2,3")
    return host


def test_text(faulty):
    result = faulty.tool("report", "trace.bin")
    line = marked_line(SOURCES / "faults.cu", "at: other-gpu")
    assert result.returncode == 1
    for part in [
        "error[wrong-device-operand]: scale runs on cuda:0 (nvidia-smi GPU 2)",
        f"faults.cu:{line} in other_gpu",
    ]:
        assert part in result.stdout
    assert f"{line} |   scale<<<1, 32>>>(output, input, 32);" in result.stdout
    assert "cuda:0-1 = nvidia-smi 2-3" in result.stdout
    assert "\033" not in result.stdout
    assert "__libc_start" in faulty.tool("report", "--stack").stdout


def test_brief(faulty):
    assert len(faulty.tool("report", "--format", "brief").stdout.splitlines()) == 5


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(faulty, variables, coloured):
    reader, terminal = pty.openpty()
    subprocess.run(
        [BUILD / "bin/gputrace-report"], cwd=faulty.folder, stdout=terminal, env={"TERM": "xterm"} | variables
    )
    assert (b"\033[1;31merror" in os.read(reader, 4096)) == coloured


def test_the_json_fields_are_a_contract(faulty):
    report = faulty.report()
    assert list(report) == ["schema", "tool_version", "verdict", "run", "processes", "findings", "stacks", "gaps"]
    expected = {
        "id attempt started world_size": report["run"],
        "id host pid role rank state exit_code signal last_seen launches collectives devices": report["processes"][0],
        "ordinal nvidia_smi_index uuid pci_bus_id name compute_capability": report["processes"][0]["devices"][0],
        "rule severity confidence category summary evidence fix data fingerprint suppressed": report["findings"][0],
        "culprit_ranks culprits location stack": report["findings"][0],
        "file line function": report["findings"][0]["location"],
    }
    for names, record in expected.items():
        assert set(names.split()) <= set(record)


def test_fail_on_ignore_and_output(host):
    host.run(FAULTS, "late-mask")
    assert [host.tool("report", "--fail-on", level).returncode for level in ("error", "warning", "never")] == [0, 1, 0]
    assert host.tool("report", "--fail-on", "warning", "--ignore", "mask-set-too-late", "trace.bin").returncode == 0
    assert host.report("--ignore", "mask-set-too-late")["findings"][0]["suppressed"]
    assert host.tool("report", "--output", "out.txt").stdout == ""
    assert "mask-set-too-late" in (host.folder / "out.txt").read_text()
    for wrong in (["--ignore", "nonsense"], ["--format", "pdf"], ["--output", "trace.bin"], ["--attempt", "4"]):
        assert host.tool("report", *wrong).returncode == 2


def test_user_code(host):
    (host.folder / "site-packages").mkdir()
    host.script("import gpu\ndef run():\n    gpu.allocate(), 1 / 0", name="site-packages/mine.py")
    host.run(PYTHON, host.script("import sys\nsys.path.append('site-packages')\nimport mine\nmine.run()"))
    assert host.report()["findings"][0]["location"]["line"] == 4
    assert host.report("--user-code", "site-packages")["findings"][0]["location"]["line"] == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "there is no trace.bin"), (b"", "is empty"), (b"hello, world", "not a gputrace trace")]
    + [(b"GPUTRACE\1\0\0\0", "cut off"), (b"GPUTRACE\x63" + bytes(5000), "upgrade"), (b"GPUTPACK\1", "cut off")],
)
def test_unusable_input_names_the_cause(host, content, words):
    if content is not None:
        (host.folder / "trace.bin").write_bytes(content)
    result = host.tool("report", "--format", "json")
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (2, "error")
    assert words in result.stderr


def test_what_is_left_of_a_cut_off_trace_is_reported(faulty):
    os.truncate(faulty.folder / "trace.bin", 1 << 20)
    report = faulty.report()
    report.first("wrong-device-operand")
    assert "cut-off" in report.gaps
    faulty.run(FAULTS, "healthy")
    os.truncate(faulty.folder / "trace.bin", 8192)
    assert faulty.tool("report").returncode == 3


def test_the_same_file_twice_is_one_process(faulty):
    os.link(faulty.folder / "trace.bin", faulty.folder / "copy")
    assert len(faulty.report("trace.bin", "copy", ".")["processes"]) == 1


def test_text_from_a_trace_stays_text(host):
    host.run(PYTHON, host.script("import gpu\ngpu.allocate()\nraise ValueError('\\033[2J\\udcff')"))
    assert "\\x1b[2J\\xff" in host.tool("report").stdout
    assert host.report()["findings"][0]["data"]["message"] == "\033[2J\ufffd"


def test_a_trace_cannot_make_the_report_print_other_files(host):
    (host.folder / "key").write_text("private\n")
    host.run(PYTHON, host.script("import gpu\ngpu.allocate()\nexec(compile('1 / 0', 'key', 'exec'))"))
    assert host.report()["findings"][0]["location"] == {
        "file": "key",
        "line": 1,
        "function": "<module>",
        "language": "python",
        "source": None,
    }


@pytest.mark.parametrize("source", ["trace.bin", "trace.pack"])
def test_a_redacted_pack(host, source):
    host.run(PYTHON, host.script("import gpu\ngpu.allocate()\nraise ValueError('patient 7')"))
    assert host.tool("pack").returncode == 0
    assert host.tool("pack", source, "--redact", "-o", "issue.pack").returncode == 0
    report = host.report("issue.pack")
    assert report.first("unexplained-failure", "ValueError", line=3)["location"]["source"] is None
    assert "patient" not in json.dumps(report) and host.folder.name not in json.dumps(report)


def test_run_is_quiet_when_all_is_well_and_reports_when_not(host):
    assert host.run(GPUTRACE, "run", FAULTS, "healthy", preload=None, status=0).stderr == ""
    assert (
        "error[wrong-device-operand]"
        in host.run(GPUTRACE, "run", "--", FAULTS, "other-gpu", preload=None, status=1).stderr
    )
    assert "no trace" in host.run(GPUTRACE, "run", "sh", "-c", "exit 7", preload=None, status=7).stderr
    assert "cannot run" in host.run(GPUTRACE, "run", "absent", preload=None, status=127).stderr


def test_run_keeps_other_preloads(host):
    assert host.run(GPUTRACE, "run", FAULTS, "healthy", preload=PROGRAMS / "libnext_user.so").stdout == "interposed\n"


def test_run_passes_signals_on_and_records_a_kill(host):
    process = host.start(GPUTRACE, "run", FAULTS, "healthy", preload=None, machine="--kernel scale:hang")
    host.wait_until(host.traces)
    process.terminate()
    assert host.finish(process).returncode == -signal.SIGTERM
    host.report().assert_silent()
    script = host.script("import gpu, os\ngpu.allocate()\nos.kill(os.getpid(), 9)")
    assert "killed by SIGKILL" in host.run(GPUTRACE, "run", PYTHON, script, preload=None, status=-9).stderr


def test_devices(host):
    machine = "--gpu Slow:75:8 --gpu Fast:90:80:2"
    result = host.run(
        GPUTRACE, "devices", "--format", "json", preload=None, machine=machine, CUDA_VISIBLE_DEVICES="2,0"
    )
    devices = json.loads(result.stdout)["devices"]
    assert [(device["ordinal"], device["nvidia_smi_index"]) for device in devices] == [(0, 0), (1, 1), (None, 2)]
    assert "no ranges" in host.run(GPUTRACE, "devices", preload=None, CUDA_VISIBLE_DEVICES="0-2").stdout
    assert "no NVIDIA driver" in host.run(GPUTRACE, "devices", preload=None, machine="--driver none", status=2).stderr


def test_dump_filters(faulty):
    assert "launch of scale <<<[1,1,1], [32,1,1]>>>  at faults.cu:" in faulty.tool("dump").stdout
    assert len(faulty.events("--kernel", "scale")) == 2
    assert {event["device"] for event in faulty.events("--device", 1)} == {1}
    assert faulty.tool("dump", "--kind", "nonsense").returncode == 2


def test_explain_and_the_rules_page(host):
    assert "compiled" in host.tool("explain", "error[NO_KERNEL_IMAGE]").stdout
    assert "did you mean mask-malformed or mask-set-too-late" in host.tool("explain", "mask").stderr
    assert host.tool("explain", "--markdown").stdout == (ROOT / "docs/rules.md").read_text()


def test_an_installation_can_be_moved(host):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", host.folder / "first"], check=True, capture_output=True)
    moved = (host.folder / "first").rename(host.folder / "new place")
    host.run(moved / "bin/gputrace", "run", FAULTS, "other-gpu", preload=None)
    assert "wrong-device-operand" in host.run(moved / "bin/gputrace-report", preload=None, status=1).stdout


def test_a_pack_of_format_1_stays_readable(host):
    """The fixture is the demo on simulated GPUs, packed with --redact. Never regenerate it."""
    report = host.report(ROOT / "tests/fixtures/simulated-demo-v1.pack")
    assert report.first("collective-mismatch", "11 x float32", culprits=[1])["data"]["sequence"] == 8
    assert [(process["launches"], process["collectives"]) for process in report["processes"]] == [(18, 12)] * 4
    assert report.gaps == []
