"""Traces and packs that no shim would write, made from the format 1 fixture."""

import json
import resource
import struct
import subprocess
from pathlib import Path

from harness import GPUTRACE, PATIENCE, ROOT, Report

TRACE_V1 = ROOT / "tests/fixtures/simulated-oom-v1.bin"
PACK_V1 = ROOT / "tests/fixtures/simulated-demo-v1.pack"
HEADER_SIZE = 704
RINGS = {"failures": 448, "collectives": 512, "calls": 576}
FIELDS = {
    "version": (8, "I"),
    "file_size": (16, "Q"),
    "run_id": (24, "96s"),
    "host": (120, "72s"),
    "boot_id": (192, "40s"),
    "nonce": (248, "Q"),
    "rank": (288, "i"),
    "world_size": (296, "i"),
    "last_seen_ns": (328, "q"),
    "definitions_offset": (344, "Q"),
    "definitions_size": (352, "Q"),
    "allocations_size": (368, "Q"),
    "definitions_used": (376, "I"),
    "allocation_slots_used": (380, "I"),
    "packed_ns": (640, "q"),
    "packed_on_own_host": (660, "I"),
}
RING_FIELDS = {"offset": (0, "Q"), "size": (8, "Q"), "chunk_size": (16, "I"), "chunks": (20, "I"), "tickets": (24, "Q")}
FIELDS |= {f"{ring}_{name}": (RINGS[ring] + at, form) for ring in RINGS for name, (at, form) in RING_FIELDS.items()}
TYPE_NAMES = """unfinished text api_names command variable library native_frame python_frame module kernel
initialisation device mask_change memory_state communicator kept_event child_event untraced_call snapshot thread_stack
held_gpu"""
TYPES = {name: number for number, name in enumerate(TYPE_NAMES.split())}


def record(kind, body):
    return struct.pack("<II", 8 + len(body), TYPES[kind]) + body + bytes(-len(body) % 8)


class Crafted:
    def __init__(self, **fields):
        self.bytes = bytearray(TRACE_V1.read_bytes())
        self.set(**fields)

    def __getitem__(self, name):
        offset, form = FIELDS[name]
        return struct.unpack_from(f"<{form}", self.bytes, offset)[0]

    def set(self, **fields):
        for name, value in fields.items():
            offset, form = FIELDS[name]
            struct.pack_into(f"<{form}", self.bytes, offset, value)
        return self

    def add(self, records):
        """Appends definitions, and returns the id of the first. The region moves to the end, where it can grow."""
        start, used = self["definitions_offset"], self["definitions_used"]
        if start + used != len(self.bytes):
            self.set(definitions_offset=len(self.bytes))
            self.bytes += self.bytes[start : start + used]
        self.bytes += records
        self.set(definitions_used=used + len(records), definitions_size=used + len(records), file_size=len(self.bytes))
        return used // 8

    def bodies(self, kind):
        """Where the body of each definition of this kind starts."""
        offset, end = self["definitions_offset"] + 8, self["definitions_offset"] + self["definitions_used"]
        while offset < end:
            size, found = struct.unpack_from("<II", self.bytes, offset)
            if found == TYPES[kind]:
                yield offset + 8
            offset += size + -size % 8

    def point_frames_at(self, file):
        """Every Python frame becomes line 1 of this file."""
        text = self.add(record("text", bytes(file) if isinstance(file, Path) else file))
        for body in self.bodies("python_frame"):
            struct.pack_into("<I", self.bytes, body + 4, text)
            struct.pack_into("<i", self.bytes, body + 12, 1)
        return self

    def as_if_made_here(self):
        return self.set(boot_id=Path("/proc/sys/kernel/random/boot_id").read_bytes().strip(), last_seen_ns=4 * 10**18)

    def save(self, path):
        path.write_bytes(self.bytes)
        return path

    def entry(self, zeroes=0):
        """As a pack holds it. The zstd frame stores the trace, and then that many zeroes in next to no room."""
        block = 128 << 10
        parts = [self.bytes[at : at + block] for at in range(0, len(self.bytes), block)]
        blocks = [(len(part) << 3, part) for part in parts] + [(block << 3 | 2, b"\0")] * (zeroes // block) + [(1, b"")]
        frame = struct.pack("<IBBQ", 0xFD2FB528, 0xC0, 0x38, len(self.bytes) + zeroes)
        frame += b"".join(head.to_bytes(3, "little") + content for head, content in blocks)
        return struct.pack("<Q56x", len(frame)) + self.bytes[:HEADER_SIZE] + frame


def pack_of(*entries, count=None, version=1):
    return b"GPUTPACK" + struct.pack("<II", version, len(entries) if count is None else count) + b"".join(entries)


def capped(host, *arguments):
    """Runs gputrace with 1 GB of memory and 20 s of processor time, which a loaded machine does not use up."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [GPUTRACE, *map(str, arguments)]
    options = {"cwd": host.folder, "env": host.environment, "timeout": PATIENCE, "stdin": subprocess.DEVNULL}
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, **options)
    assert result.returncode in (0, 1, 2, 3), result
    return result


def capped_report(host, *arguments):
    return Report(json.loads(capped(host, "report", "--format", "json", *arguments).stdout))
