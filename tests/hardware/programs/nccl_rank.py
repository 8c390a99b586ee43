"""One rank on cuda:0: nccl_rank.py MEETING_FILE COUNT. Its last all-reduce has COUNT values."""

import ctypes
import json
import os
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

FLOAT32, SUM = 7, 0
COUNTS = [16, 16, int(sys.argv[2])]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def call(function, *arguments):
    if result := function(*arguments):
        sys.exit(f"{function.__name__} returned {result}")


def load_nccl():
    wheels = [path for folder in sys.path for path in Path(folder).glob("nvidia/nccl/lib/libnccl.so.2")]
    try:
        return ctypes.CDLL(str(wheels[0]) if wheels else "libnccl.so.2")
    except OSError as error:
        print(f"NCCL is not installed: {error}", file=sys.stderr)
        sys.exit(77)


def share_id(meeting):
    if RANK == 0:
        unique = UniqueId()
        call(nccl.ncclGetUniqueId, byref(unique))
        meeting.with_suffix(".new").write_bytes(bytes(unique))
        meeting.with_suffix(".new").rename(meeting)
    while not meeting.exists():
        time.sleep(0.01)
    return UniqueId.from_buffer_copy(meeting.read_bytes())


def all_reduce(count):
    values, buffer = (ctypes.c_float * count)(*[RANK + 1] * count), c_void_p()
    size = c_size_t(ctypes.sizeof(values))
    call(cuda.cuMemAlloc_v2, byref(buffer), size)
    call(cuda.cuMemcpyHtoD_v2, buffer, values, size)
    call(nccl.ncclAllReduce, buffer, buffer, c_size_t(count), FLOAT32, SUM, communicator, None)
    call(cuda.cuStreamSynchronize, None)
    call(cuda.cuMemcpyDtoH_v2, values, buffer, size)
    return set(values) == {SIZE * (SIZE + 1) / 2}


def give_up():
    print("the last collective hangs", file=sys.stderr, flush=True)
    os._exit(3)


nccl, cuda = load_nccl(), ctypes.CDLL("libcuda.so.1")
context, communicator, version = c_void_p(), c_void_p(), c_int()
call(cuda.cuInit, 0)
call(cuda.cuDevicePrimaryCtxRetain, byref(context), 0)
call(cuda.cuCtxSetCurrent, context)
call(nccl.ncclGetVersion, byref(version))
call(nccl.ncclCommInitRank, byref(communicator), SIZE, share_id(Path(sys.argv[1])), RANK)
correct = [all_reduce(count) for count in COUNTS[:-1]]
# The ranks are connected by now, so a long wait is a hang.
watchdog = threading.Timer(6, give_up)
watchdog.daemon = True
watchdog.start()
correct.append(all_reduce(COUNTS[-1]))
call(nccl.ncclCommDestroy, communicator)
print(json.dumps({"nccl": version.value, "collectives": len(COUNTS), "correct": all(correct)}))
