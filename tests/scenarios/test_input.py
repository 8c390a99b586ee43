"""Damaged, oversized and merely untidy input."""

import gzip
import json
import os
import random
import shutil
import struct
import tarfile
import threading

import pytest
from crafted import FIELDS, PACK_V1, RINGS, TRACE_V1, Crafted, capped, capped_report, pack_of, record
from harness import PROGRAMS, PYTHON

GIB = 1 << 30
FAULTS = PROGRAMS / "faults_shared"


def messages(report):
    return report.get("message", "") + " ".join(gap["message"] for gap in report["gaps"])


@pytest.mark.parametrize("source", [TRACE_V1, PACK_V1], ids=["trace", "pack"])
def test_a_file_cut_anywhere_says_so(host, source):
    whole = source.read_bytes()
    for size in [8, 15, 703, 704, 784, len(whole) - 1, *random.Random(1).sample(range(len(whole)), 20)]:
        (host.folder / "cut").write_bytes(whole[:size])
        assert "cut off" in messages(capped_report(host, "cut")), size


@pytest.mark.parametrize(
    "fields",
    [
        {"calls_offset": 1 << 40},
        {"calls_size": 0},
        {"collectives_chunk_size": 7},
        {"failures_offset": 2**64 - 8},
        {"definitions_used": 2**32 - 1},
        {"allocation_slots_used": 2**32 - 1},
        {"file_size": 2**64 - 1},
    ],
    ids=str,
)
def test_a_damaged_header_gives_the_rest_and_a_gap_and_so_does_its_pack(host, fields):
    Crafted(**fields).save(host.folder / "trace.bin")
    report = capped_report(host)
    assert ("damaged" in report.gaps, report["processes"][0]["collectives"]) == (True, 3)
    assert capped(host, "pack").returncode == 0
    assert "damaged" in capped_report(host, "trace.pack").gaps


def test_pages_that_never_reached_the_disk_are_a_gap(host):
    trace = Crafted()
    trace.bytes[trace["calls_offset"] :] = bytes(trace["calls_size"])
    assert "damaged" in capped_report(host, trace.save(host.folder / "trace.bin")).gaps


def test_no_value_of_a_header_field_crashes_a_command(host):
    for name, (offset, form) in FIELDS.items():
        trace, size = Crafted(), struct.calcsize(form)
        trace.bytes[offset : offset + size] = b"\xff" * (size - 1) + b"\x7f"
        trace.save(host.folder / "trace.bin")
        for command in ("report", "dump", "pack"):
            result = capped(host, command)
            assert result.returncode != 2 or "trace.bin" in result.stderr, (name, command, result.stderr)


def test_a_trace_at_the_start_of_a_huge_sparse_file_is_read(host):
    os.truncate(Crafted().save(host.folder / "trace.bin"), 1 << 40)
    capped_report(host).first("out-of-memory")


@pytest.mark.parametrize(("rings", "words"), [(["calls"], "not enough memory to read"), (RINGS, "regions overlap")])
def test_huge_regions_are_refused(host, rings, words):
    trace = Crafted(file_size=4 * GIB)
    for ring in rings:
        trace.set(**{f"{ring}_size": 3 * GIB, f"{ring}_chunks": 2**32 - 1, f"{ring}_tickets": 2**64 - 1})
    os.truncate(trace.save(host.folder / "trace.bin"), 1 << 40)
    for command in (["report"], ["report", "--list"], ["dump"], ["pack"]):
        result = capped(host, *command)
        assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_zstd_bomb_is_refused(host):
    (host.folder / "bomb").write_bytes(pack_of(Crafted(packed_ns=1).entry(zeroes=8 * GIB)))
    assert "over 256 MiB, which is the limit" in capped_report(host, "bomb")["message"]


def test_many_small_zstd_bombs_are_refused(host):
    trace = Crafted(packed_ns=1)
    del trace.bytes[4096:]
    (host.folder / "bomb").write_bytes(pack_of(*(trace.set(nonce=n).entry(zeroes=200 << 20) for n in range(500))))
    assert "1000 times its size, which is the limit" in messages(capped_report(host, "bomb"))


def test_absurd_counts_in_a_pack(host):
    entry = Crafted(packed_ns=1).entry()
    (host.folder / "count").write_bytes(pack_of(entry, count=2**32 - 1))
    (host.folder / "size").write_bytes(pack_of(struct.pack("<Q", 1 << 39) + entry[8:]))
    (host.folder / "few").write_bytes(pack_of(entry, entry, count=1))
    (host.folder / "none").write_bytes(pack_of(entry, count=0))
    (host.folder / "many").write_bytes(pack_of(entry, *[bytes(64) + Crafted(nonce=1).bytes[:704]] * 2**17))
    for name in ("count", "size"):
        os.truncate(host.folder / name, 1 << 40)
    causes = {"count": "after 1 of its 4294967295", "few": "other bytes follow", "many": "more than 131072 processes"}
    for name, words in causes.items():
        report = capped_report(host, name)
        assert (report["findings"][0]["rule"], words in messages(report)) == ("out-of-memory", True)
    for name in ("size", "none"):
        assert f"{name} is damaged" in capped_report(host, name)["message"]
    (host.folder / "many").unlink()


def test_an_absurd_world_size_counts_as_unknown(host):
    report = capped_report(host, Crafted(world_size=2**31 - 1).save(host.folder / "trace.bin"))
    assert report["run"]["world_size"] == 2


def test_too_many_definitions_are_refused(host):
    trace = Crafted()
    trace.add(record("variable", b"") * 2**20)
    assert "more than 1048576 definitions" in capped_report(host, trace.save(host.folder / "trace.bin"))["message"]


FLOODS = {
    "command": lambda n: bytes(16),
    "variable": lambda n: b"NCCL_%d=1" % n,
    "library": lambda n: struct.pack("<QII24x", n, 1, 13000) + b"/%d/libcudart.so.13" % n,
    "device": lambda n: struct.pack("<iii172x", n + 2, n, 80),
    "mask_change": lambda n: struct.pack("<QQ24x", 2**63, 2**63),
    "communicator": lambda n: struct.pack("<Q52xii524x", n + 1, 0, 2),
    "kept_event": lambda n: struct.pack("<H6xii8xQ8x", 40, 1, n, 2**40 - n),
    "child_event": lambda n: struct.pack("<Qi12x", n, n),
    "snapshot": lambda n: bytes(16) + b"%d" % n,
    "thread_stack": lambda n: struct.pack("<16xii", n, 1),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_one_record_takes_no_quadratic_time(host, kind):
    trace = Crafted()
    trace.add(b"".join(record(kind, FLOODS[kind](n)) for n in range(100_000)))
    trace.save(host.folder / "trace.bin")
    assert [capped(host, command).returncode for command in ("report", "pack")] == [1, 0]
    (host.folder / "trace.bin").unlink()


def test_a_long_chain_of_frames_is_cut(host):
    trace = Crafted()
    first = trace.add(record("text", b"x" * 100_000))
    start = trace["definitions_used"] // 8
    chain = (struct.pack("<IIIiI", start + 4 * (n - 1), first, first, n + 1, 0) for n in range(200_000))
    trace.add(b"".join(record("python_frame", frame) for frame in chain))
    # The exception's record is followed by its four variables and its type.
    exception = trace.bytes.index(b"RuntimeError") - 4 * 144 - 32
    struct.pack_into("<I", trace.bytes, exception + 20, start + 4 * 199_999)
    stack = capped_report(host, trace.save(host.folder / "trace.bin"))["findings"][0]["stack"]
    assert len([frame for frame in stack if frame["language"] == "python"]) == 512


def test_pipes_devices_and_loops_are_refused_and_passed_over_in_a_folder(host):
    os.mkfifo(host.folder / "trace.pipe.bin")
    (host.folder / "trace.zero.bin").symlink_to("/dev/zero")
    (host.folder / "trace.loop.bin").symlink_to("trace.loop.bin")
    (host.folder / "trace.dangling.bin").symlink_to("absent")
    for name, words in [("pipe", "not a regular"), ("zero", "not a regular"), ("loop", "symbolic links")]:
        assert words in capped_report(host, f"trace.{name}.bin")["message"]
    shutil.copy(TRACE_V1, host.folder / "trace.bin")
    assert capped_report(host, ".").gaps == ["missing-ranks"]


def gzip_in_place(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    path.unlink()


def test_gzipped_traces_and_packs_give_the_same_report(host):
    script = "w = world()\nw.all_reduce(11 if RANK == 2 else 10)\nw.wait()"
    host.finish(host.ranks(3, script, machine="--mismatch finish", GPUTRACE_BUFFER="256K"))
    expected, events = host.report(), host.events()
    assert host.tool("pack", "-o", "packs/").returncode == 0
    packed = host.report("packs")
    for path in [*host.traces(), host.folder / "packs/trace.pack"]:
        gzip_in_place(path)
    (host.folder / "dataset.gz").write_bytes(gzip.compress(bytes(9999))[:20])
    assert [host.report(*paths) for paths in ([], ["."], ["trace.bin.gz"])] == [expected] * 3
    assert [host.report(path) for path in ("packs", "packs/trace.pack.gz")] == [packed] * 2
    assert host.events() == events
    assert host.tool("pack", "packs", "-o", "again.pack").returncode == 0
    host.report("again.pack").first("collective-mismatch", culprits=[2])


@pytest.mark.parametrize("source", [TRACE_V1, PACK_V1], ids=["trace", "pack"])
def test_a_gzipped_file_that_is_cut_off_damaged_or_a_bomb_says_so(host, source):
    whole = gzip.compress(source.read_bytes())
    cases = [
        (whole[:12], "cut off"),
        (whole[: len(whole) // 2], "cut off"),
        (whole[:-8] + bytes(8), "damaged"),
        (whole + gzip.compress(bytes(1 << 20)) * 8192, "over 256 MiB, which is the limit"),
    ]
    for content, words in cases:
        (host.folder / "file.gz").write_bytes(content)
        assert words in messages(capped_report(host, "file.gz")), words


def test_other_archives_are_recognised(host):
    for name, mode, words in [("a.tgz", "w:gz", "a tar file"), ("a.txz", "w:xz", "a xz file")]:
        with tarfile.open(host.folder / name, mode) as archive:
            archive.add(TRACE_V1, "trace.bin")
        assert f"{words}; unpack it first" in host.tool("report", name).stderr


def test_the_name_of_the_output_chooses_its_format(host):
    def written(name, *command):
        assert host.tool(*command, "-o", name).returncode in (0, 1)
        return (host.folder / name).read_text()

    for name in ("a.html", "A.HTM"):
        assert written(name, "report", PACK_V1).lower().startswith("<!doctype html")
    assert json.loads(written("a.json", "report", PACK_V1))["verdict"] == "findings"
    assert json.loads(written("b.json", "check", "--gpu", "A100", PROGRAMS / "libextension.so"))["verdict"] == "clean"
    assert written("a.txt", "report", PACK_V1).startswith("run ")
    assert written("c.json", "report", PACK_V1, "--format", "text").startswith("run ")
    assert host.tool("report", PACK_V1, "-o", "-").stdout.startswith("run ")


@pytest.mark.parametrize("command", ["report", "dump", "pack", "export", "watch"])
def test_no_command_leaves_out_a_named_run_silently(host, command):
    result = host.tool(command, PACK_V1, shutil.copy(TRACE_V1, host.folder))
    assert "the paths also hold run" in result.stdout + result.stderr


@pytest.mark.parametrize(("value", "mode"), [("", 0o600), ("0644", 0o644), ("anyone", 0o600)])
def test_a_pack_is_as_private_as_a_trace(host, value, mode):
    result = host.tool("pack", TRACE_V1, GPUTRACE_MODE=value)
    assert (host.folder / "trace.pack").stat().st_mode & 0o777 == mode
    assert ("GPUTRACE_MODE=anyone" in result.stderr) == (value == "anyone")


def test_packs_joined_with_cat_are_read_whole(host):
    (host.folder / "all").write_bytes(PACK_V1.read_bytes() + pack_of(Crafted(packed_ns=1).entry()))
    assert sorted(run["processes"] for run in host.report("--list", "all")["runs"]) == [1, 4]


def test_output_never_destroys_a_pack_or_a_pipe(host):
    shutil.copy(PACK_V1, host.folder / "job.pack")
    assert "is a pack" in host.tool("report", "job.pack", "-o", "job.pack").stderr
    assert host.tool("pack", "job.pack", "-o", "job.pack").returncode == 0
    os.mkfifo(host.folder / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append((host.folder / "pipe").read_bytes()), daemon=True)
    reader.start()
    assert host.tool("pack", "job.pack", "-o", "pipe").returncode == 0
    assert (host.folder / "pipe").is_fifo()
    reader.join()
    (host.folder / "received").write_bytes(received[0])
    host.report("received").first("collective-mismatch")


def test_pack_says_what_it_left_out(host):
    shutil.copy(TRACE_V1, host.folder / "trace.bin")
    (host.folder / "trace.node0.7.bin").touch()
    assert "left out: trace.node0.7.bin is empty" in host.tool("pack").stderr


def test_traces_can_be_renamed_copied_and_mixed_with_other_files(host):
    script = "w = world()\nw.all_reduce(11 if RANK == 2 else 10)\nw.wait()"
    host.finish(host.ranks(3, script, machine="--mismatch finish", GPUTRACE_BUFFER="256K"))
    expected = host.report()["findings"]
    folder = host.folder / "résultats (1)" / "訓練 100%"
    folder.mkdir(parents=True)
    names = ["Copy of trace.bin", "-rank.BIN", os.fsdecode(b"caf\xe9")]
    for name, trace in zip(names, host.traces()):
        shutil.copy(trace, folder / f"{name}.bak")
        trace.rename(folder / name)
    for name, content in [("._trace.bin", b"\0\5\26\7"), ("weights.bin", bytes(9999)), ("empty", b""), ("a", b"GPU")]:
        (folder / name).write_bytes(content)
    for paths in ([folder], [f"{folder}/"], ["."], [folder / names[2]], [folder / names[0], folder / names[0], folder]):
        report = host.report(*paths)
        assert (report["findings"], len(report["processes"]), report.gaps) == (expected, 3, []), paths


def test_a_trace_is_read_without_its_libraries_and_sources(host):
    program = shutil.copy(FAULTS, host.folder / "my program")
    host.run(program, "other-gpu")
    assert host.report()["findings"][0]["location"]["line"]
    for replace in (lambda: shutil.copy(PROGRAMS / "demo", program), lambda: os.unlink(program)):
        replace()
        location = host.report().first("wrong-device-operand", "scale runs on cuda:0")["location"]
        assert (location["file"], location["line"]) == (str(program), None)


def test_a_script_saved_on_windows(host):
    script = host.folder / "entraîner le modèle.py"
    script.write_bytes("\ufeffimport gpu; gpu.allocate(); naïve = 1 / 0\r\n".encode())
    host.run(PYTHON, script)
    assert host.report()["findings"][0]["location"]["source"] == "import gpu; gpu.allocate(); naïve = 1 / 0"


@pytest.mark.parametrize(
    ("mask", "meant"), [("0\n1", "0,1"), ("“0，1”", "0,1"), ("1 - 3", "1,2,3"), ("device=2", "2"), ("0.1", "0,1")]
)
def test_masks_as_people_type_them(host, mask, meant):
    finding = host.diagnose(FAULTS, "fall-back", CUDA_VISIBLE_DEVICES=mask).first("mask-malformed", severity="warning")
    assert finding["fix"] == f"write CUDA_VISIBLE_DEVICES={meant}"


@pytest.mark.parametrize("mask", ["", "-1", '"-1"', "[]", "0,1 # mine"])
def test_masks_that_do_what_was_meant_are_silent(host, mask):
    host.diagnose(FAULTS, "fall-back", CUDA_VISIBLE_DEVICES=mask).assert_silent()


def test_a_uuid_with_and_without_its_prefix(host):
    uuid = host.diagnose(FAULTS, "healthy")["processes"][0]["devices"][2]["uuid"]
    host.diagnose(FAULTS, "healthy", CUDA_VISIBLE_DEVICES=uuid, status=0).assert_silent()
    finding = host.diagnose(FAULTS, "fall-back", CUDA_VISIBLE_DEVICES=uuid.lower()).first(
        "mask-malformed", severity="warning"
    )
    assert finding["fix"] == f"write CUDA_VISIBLE_DEVICES={uuid}"
