"""Takes the recording machine's folders out of a stored job, so that it can be committed and reads alike everywhere."""

import re
import struct

import zstandard
from stored_jobs import StoredJob

PACK_HEADER_SIZE, ENTRY_SIZE = 16, 768


def blank_folders(content, folders):
    """Lengths stay, since a trace refers to its texts by offset. `gputrace pack --redact` would erase evidence too."""
    for folder in sorted(folders, key=len, reverse=True):
        # Paths under /usr are the same everywhere, and tell a report that the code is not the user's.
        if not folder.startswith("/usr"):
            content = content.replace(folder.encode(), re.sub(rb"[^/]", b"_", folder.encode()))
    return content


def anonymous_pack(pack, folders):
    compressor = zstandard.ZstdCompressor(level=19, write_checksum=True)
    parts, at = [pack[:PACK_HEADER_SIZE]], PACK_HEADER_SIZE
    while at < len(pack):
        (size,) = struct.unpack_from("<Q", pack, at)
        trace = zstandard.decompress(pack[at + ENTRY_SIZE : at + ENTRY_SIZE + size])
        frame = compressor.compress(blank_folders(trace, folders))
        parts += [struct.pack("<Q", len(frame)), pack[at + 8 : at + ENTRY_SIZE], frame]
        at += ENTRY_SIZE + size
    return b"".join(parts)


def copy_anonymously(job, folder, tool):
    """The copy gets a verdict of its own, since its native code can no longer be found and given lines."""
    record, copy = job.record, StoredJob(folder / job.pack.name)
    folder.mkdir(parents=True, exist_ok=True)
    copy.pack.write_bytes(anonymous_pack(job.pack.read_bytes(), record["local_folders"]))
    copy.save({"test": record["test"], "flags": record["flags"]})
    copy.accept(tool)
    return copy
