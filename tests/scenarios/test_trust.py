"""A stranger's trace is only ever text, and one's own holds no secrets."""

import gzip
import json
import os
import shutil
import socket
import struct
import subprocess
import unicodedata

import pytest
from crafted import Crafted, capped_report, pack_of, record
from harness import GPUTRACE, PROGRAMS, PYTHON

SECRET = "key = 'hunter2'"
HOSTILE = "\033]0;x\a\x9b2J\u202e\u2066\u200f\r\b".encode() + b'\xff\xc0\x9b\0"\\'


@pytest.fixture
def project(host):
    """gputrace runs in a project's folder. There are secrets beside it, and in it where no source file would be."""
    home = host.folder
    host.folder = home / "project"
    (host.folder / ".config").mkdir(parents=True)
    for path in (home / "settings.py", host.folder / "key", host.folder / ".config/settings.py"):
        path.write_text(SECRET)
    (host.folder / "train.py").write_text("print('shown')")
    (host.folder / "outside.py").symlink_to("../settings.py")
    (host.folder / "inside.py").symlink_to("key")
    (host.folder / "up").symlink_to("..")
    os.mkfifo(host.folder / "pipe.py")
    return host


def source_shown(host, trace, *arguments):
    """The line that the report shows. A pack, which may be sent back, must hold no other."""
    trace.save(host.folder / "trace.bin")
    source = capped_report(host, *arguments)["findings"][0]["location"]["source"]
    if not arguments:
        assert host.tool("pack").returncode == 0
        assert host.report("trace.pack")["findings"][0]["location"]["source"] == source
    return source


@pytest.mark.parametrize(
    "name",
    ["../settings.py", "up/settings.py", "outside.py", "absent/../outside.py", "inside.py", "absent/../inside.py"]
    + ["key", "key\0.py", ".config/settings.py", "pipe.py"],
    ids=repr,
)
def test_a_strangers_trace_shows_no_file_but_the_projects_sources(project, name):
    assert source_shown(project, Crafted().point_frames_at(f"{project.folder}/{name}".encode())) is None


def test_a_strangers_trace_shows_the_projects_sources_and_those_of_user_code(project):
    assert source_shown(project, Crafted().point_frames_at(project.folder / "train.py")) == "print('shown')"
    outside = Crafted().point_frames_at(project.folder.parent / "settings.py")
    assert source_shown(project, outside, "--user-code", "..") == SECRET


def test_the_home_folder_is_no_project(project):
    trace = Crafted().point_frames_at(project.folder / "train.py")
    project.folder = project.folder.parent
    project.environment["HOME"] = str(project.folder)
    assert source_shown(project, trace) is None


def test_a_pack_cannot_pass_for_a_trace_that_was_made_here(project):
    trace = Crafted(packed_on_own_host=1).as_if_made_here().point_frames_at(project.folder.parent / "settings.py")
    assert source_shown(project, trace) == SECRET
    for packed_ns in (0, -1, 1):
        (project.folder / "forged").write_bytes(pack_of(trace.set(packed_ns=packed_ns).entry()))
        assert "hunter" not in json.dumps(capped_report(project, "forged"))


def test_another_users_trace_from_this_host_shows_only_their_files(project):
    secret = project.folder.parent / "settings.py"
    trace = Crafted().as_if_made_here().point_frames_at(secret).save(project.folder / "trace.bin")
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(trace, 12345, 12345)
    assert project.report()["findings"][0]["location"]["source"] is None
    os.chown(secret, 12345, 12345)
    assert project.report()["findings"][0]["location"]["source"] == SECRET


def with_library(path, address=0x1130):
    """Every native frame lies in this library, which claims to have no build id."""
    trace = Crafted()
    library = trace.add(record("library", bytes(40) + bytes(path)))
    for body in trace.bodies("native_frame"):
        struct.pack_into("<IQ", trace.bytes, body + 4, library, address)
    return trace


def native_functions(host, trace):
    stack = capped_report(host, "--stack", trace.save(host.folder / "trace.bin"))["findings"][0]["stack"]
    return {frame["function"] for frame in stack if frame["language"] == "native"}


def test_a_strangers_trace_learns_no_names_from_a_library_that_it_cannot_identify(project):
    library = project.folder / "libprivate.so"
    compiler = ["cc", "-x", "c", "-", "-g", "-shared", "-Wl,--build-id=none", "-o", library]
    subprocess.run(compiler, input=b"int private_name(int x) { return x * x; }", check=True)
    symbols = subprocess.check_output(["nm", library], text=True).splitlines()
    (address,) = [int(line.split()[0], 16) + 2 for line in symbols if line.endswith("private_name")]
    assert native_functions(project, with_library(library, address).as_if_made_here()) == {"private_name"}
    assert native_functions(project, with_library(library, address)) == {hex(address)}
    (project.folder / "packed.so").write_bytes(gzip.compress(library.read_bytes()))
    for name in ("packed.so", "pipe.py", "key", "."):
        trace = with_library(project.folder / name, address).as_if_made_here()
        assert native_functions(project, trace) == {hex(address)}


def test_debug_links_are_not_followed_and_no_debuginfod_server_is_asked(host):
    program = host.folder / "job"
    shutil.copy(PROGRAMS / "faults_shared", host.folder / "job.debug")
    subprocess.run(
        ["objcopy", "-g", "--add-gnu-debuglink=job.debug", "job.debug", program], cwd=host.folder, check=True
    )
    host.run(program, "other-gpu")
    (host.folder / "job.debug").unlink()
    os.mkfifo(host.folder / "job.debug")
    with socket.create_server(("127.0.0.1", 0)) as server:
        host.environment |= {
            "DEBUGINFOD_URLS": f"http://127.0.0.1:{server.getsockname()[1]}",
            "DEBUGINFOD_CACHE_PATH": str(host.folder / "cache"),
            "DEBUGINFOD_TIMEOUT": "1",
            "no_proxy": "*",
        }
        assert host.report("--stack")["findings"][0]["location"]["function"] == "other_gpu"
        program.unlink()
        host.report("--stack").first("wrong-device-operand")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not (host.folder / "cache").exists()


def hostile_trace():
    trace = Crafted(run_id=HOSTILE, host=HOSTILE).point_frames_at(b"/" + HOSTILE)
    text = trace.add(record("text", HOSTILE))
    for body in trace.bodies("python_frame"):
        struct.pack_into("<I", trace.bytes, body + 8, text)
        struct.pack_into("<I", trace.bytes, body + 16, text)
    struct.pack_into("<I", trace.bytes, next(trace.bodies("command")) + 4, text)
    trace.add(record("untraced_call", HOSTILE) + record("variable", b"NCCL_" + HOSTILE + b"=" + HOSTILE))
    trace.add(record("snapshot", bytes(16) + HOSTILE) + record("held_gpu", bytes(16) + HOSTILE))
    trace.add(record("thread_stack", struct.pack("<II16x", 0, (body - trace["definitions_offset"]) // 8 - 1) + HOSTILE))
    for name in (b"RuntimeError", b"CUDA or NCCL", b"batch_shape", b"cudaMalloc", b"libextension", b"GPU-", b"scale"):
        assert name in trace.bytes
        trace.bytes = trace.bytes.replace(name, HOSTILE[: len(name)])
    return trace


@pytest.mark.parametrize(
    "command",
    [
        "report",
        "report --stack",
        "report --format brief",
        "report --list",
        "report --attempt 9",
        "dump",
        "pack",
        "watch",
    ]
    + ["report --stack --format json", "report --list --format json", "report --attempt 9 --format json"]
    + ["dump --format jsonl"],
)
def test_no_command_lets_a_trace_act_on_the_terminal(host, command):
    hostile_trace().save(host.folder / "trace.bin")
    (host.folder / os.fsdecode(b"trace." + HOSTILE.replace(b"\0", b"") + b".bin")).touch()
    result = subprocess.run([GPUTRACE, *command.split()], cwd=host.folder, capture_output=True)
    text = (result.stdout + result.stderr).decode()
    assert "\\x1b" in text or "\\u001b" in text
    assert {letter for letter in text if unicodedata.category(letter) in ("Cc", "Cf", "Zl", "Zp")} == {"\n"}
    if "json" in command:
        assert all(map(json.loads, result.stdout.splitlines() if "jsonl" in command else [result.stdout]))


def test_no_secret_reaches_a_trace_or_a_snapshot(host):
    script = host.script("""
        import gpu, os, signal, sys, traceback
        class Client:
            def __init__(self):
                self.token = os.environ["HF_TOKEN"]
        def train(password, client=Client()):
            text, data, options, pin = password + "a", password.encode(), {"key": password, password: 1}, 7731955102
            shape = [8, 512]
            gpu.world().all_reduce()
            raise ValueError("no secret")
        try:
            train(sys.argv[-1])
        except ValueError:
            traceback.print_exc(), open("ready", "w"), signal.pause()
    """)
    names = "HF_TOKEN AWS_SECRET_ACCESS_KEY NCCL_SECRET CUDA_LICENSE_KEY PYTORCH_TOKEN MASTER_ADDR SLURM_JWT"
    variables = dict.fromkeys(names.split(), "hunter1") | {"NCCL_DEBUG": "WARN"}
    for preload in ({}, {"preload": None}):
        process = host.start(PYTHON, "-X", "hunter2", script, "--key=hunter3", "hunter4", **variables, **preload)
        host.wait_until((host.folder / "ready").exists)
        (host.folder / "ready").unlink()
        report = host.tool("attach", process.pid, "--stack", "--format", "json").stdout
        assert "job.py" in report and "NCCL_DEBUG" in report and "hunter" not in report
    trace = (host.folder / "trace.bin").read_bytes()
    assert b"shape" in trace and b"no secret" in trace
    assert b"hunter" not in trace and struct.pack("<q", 7731955102) not in trace
