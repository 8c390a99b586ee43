"""Runs a test's body on the simulated host, and calls the stand-ins through ctypes.

The driver reads its environment once, so each body runs in a process of its own, under the launcher.
"""

import ctypes
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build"))
SIMULATE = BUILD / "simulator" / "simulate"
GIB = 1 << 30
NOT_READY = 600
FLOAT32, SUM = 7, 0

Test = Callable[[], None]
bodies: dict[str, Test] = {}


def on_host(*options: str, **environment: str) -> Callable[[Test], Test]:
    def wrap(body: Test) -> Test:
        bodies[body.__name__] = body
        script = body.__code__.co_filename

        def test() -> None:
            inherited = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "NCCL_"))}
            command = [str(SIMULATE), *options, "--", sys.executable, script, body.__name__]
            assert subprocess.run(command, env=inherited | environment, timeout=120).returncode == 0

        return test

    return wrap


def output(function: Any, *arguments: Any, kind: Any = c_void_p) -> Any:
    """Calls a function that must succeed and whose first argument receives its answer."""
    value = kind()
    assert function(byref(value), *arguments) == 0
    return value


def driver(device: int = 0) -> ctypes.CDLL:
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuInit(0) == 0
    assert cuda.cuCtxSetCurrent(output(cuda.cuDevicePrimaryCtxRetain, device)) == 0
    return cuda


def ptx(target: str = "sm_80", version: str = "8.0") -> bytes:
    entry = ".entry scale(.param .u32 n, .param .u64 .ptr .align 1 data, .param .align 4 .b8 rest[12]) { ret; }"
    return f".version {version}\n.target {target}\n.address_size 64\n{entry}".encode()


def launch(cuda: ctypes.CDLL, data: c_void_p, stream: Any = None) -> Any:
    function = output(cuda.cuModuleGetFunction, output(cuda.cuModuleLoadData, ptx()), b"scale")
    values = (c_uint(1), data, ctypes.create_string_buffer(12))
    arguments = (c_void_p * 3)(*map(ctypes.addressof, values))
    return cuda.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, arguments, None)


def upload(cuda: ctypes.CDLL, data: bytes) -> Any:
    address = output(cuda.cuMemAlloc_v2, c_size_t(len(data)))
    assert cuda.cuMemcpyHtoD_v2(address, data, c_size_t(len(data))) == 0
    return address


def download(cuda: ctypes.CDLL, address: c_void_p, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    assert cuda.cuMemcpyDtoH_v2(buffer, address, c_size_t(size)) == 0
    return buffer.raw


def floats(*values: float) -> bytes:
    return bytes((ctypes.c_float * len(values))(*values))


def in_children(count: int, body: Callable[[int], None]) -> None:
    children = []
    for index in range(count):
        if (pid := os.fork()) == 0:
            signal.alarm(100)
            try:
                body(index)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * count


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def in_ranks(count: int, body: Callable[[int, ctypes.CDLL, ctypes.CDLL, c_void_p], None]) -> None:
    nccl = ctypes.CDLL("libnccl.so.2")
    unique = output(nccl.ncclGetUniqueId, kind=UniqueId)
    in_children(count, lambda rank: body(rank, driver(rank), nccl, output(nccl.ncclCommInitRank, count, unique, rank)))


def last_error(nccl: ctypes.CDLL) -> str:
    nccl.ncclGetLastError.restype = ctypes.c_char_p
    return str(nccl.ncclGetLastError(None).decode())


def run_named_body() -> None:
    """What a test file does when `on_host` runs it as a script."""
    bodies[sys.argv[1]]()
