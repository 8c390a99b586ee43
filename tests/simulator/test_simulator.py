"""Checks the simulated host against CUDA's, NCCL's and NVML's documented behaviour."""

import ctypes
import os
import subprocess
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from simulated_host import (
    FLOAT32,
    GIB,
    NOT_READY,
    SIMULATE,
    SUM,
    UniqueId,
    download,
    driver,
    floats,
    in_children,
    in_ranks,
    last_error,
    launch,
    on_host,
    output,
    ptx,
    run_named_body,
    upload,
)


def test_launcher_rejects_bad_descriptions() -> None:
    for options in (["--gpu", "A100"], ["--held", "9:1"], ["--kernel", "x:explode"], ["--unknown"]):
        assert subprocess.run([str(SIMULATE), *options, "--", "true"], capture_output=True).returncode == 2


def test_launcher_keeps_pid_and_status() -> None:
    with subprocess.Popen([SIMULATE, "--", "sh", "-c", "echo $$; exit 7"], stdout=subprocess.PIPE) as process:
        assert (int(process.communicate()[0]), process.returncode) == (process.pid, 7)


@on_host("--gpu", "Old:70:16", "--gpu", "New:90:80:2", CUDA_VISIBLE_DEVICES="2,0,7,1")
def test_mask_applies_once_to_fastest_first_order() -> None:
    cuda = driver()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert cuda.cuInit(0) == 0
    assert output(cuda.cuDeviceGetCount, kind=c_int).value == 2
    assert [output(cuda.cuDeviceGetName, 8, n, kind=ctypes.c_char * 8).value for n in (0, 1)] == [b"Old", b"New"]


@on_host()
def test_forked_child_cannot_use_cuda() -> None:
    cuda = driver()

    def child(_: int) -> None:
        assert cuda.cuInit(0) == cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t(1)) == 3

    in_children(1, child)


@on_host("--driver", "12020")
def test_resolver_follows_version_flag_and_driver() -> None:
    cuda = driver()

    def resolve(name: bytes, version: int, flags: int = 0) -> Any:
        address = c_void_p()
        assert cuda.cuGetProcAddress_v2(name, byref(address), version, c_size_t(flags), None) == 0
        return address.value

    assert resolve(b"cuCtxCreate", 11040) == ctypes.cast(cuda.cuCtxCreate_v3, c_void_p).value
    assert resolve(b"cuMemcpyHtoD", 7000, 2) == ctypes.cast(cuda.cuMemcpyHtoD_v2_ptds, c_void_p).value
    assert resolve(b"", 0) is resolve(b"cuFuncGetName", 12030) is None
    assert ctypes.CDLL("libcudart.so.12").cudaSetDevice(0) == 0
    assert ctypes.CDLL("libcudart.so.13").cudaSetDevice(0) == 35


@on_host("--driver", "none")
def test_runtime_without_driver() -> None:
    runtime = ctypes.CDLL("libcudart.so.13")
    assert runtime.cudaGetDeviceCount(byref(c_int())) == runtime.cudaGetLastError() == runtime.cudaGetLastError() == 35
    assert output(runtime.cudaDriverGetVersion, kind=c_int).value == 0


@on_host()
def test_last_error_is_per_runtime_copy() -> None:
    old, new = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL("libcudart.so.13")
    assert new.cudaSetDevice(9) == 101
    assert [old.cudaGetLastError(), new.cudaGetLastError(), new.cudaGetLastError()] == [0, 101, 0]


@on_host("--gpu", "B300:103:32", "--driver", "12090")
def test_architecture_and_ptx_version_rules() -> None:
    cuda = driver()
    expected = {"sm_80": 0, "sm_100f": 0, "sm_103a": 0, "sm_100a": 209, "sm_120": 209}
    assert {target: cuda.cuModuleLoadData(byref(c_void_p()), ptx(target)) for target in expected} == expected
    assert cuda.cuModuleLoadData(byref(c_void_p()), ptx(version="9.0")) == 222
    assert cuda.cuModuleLoadData(byref(c_void_p()), b"not code") == 200


@on_host()
def test_parameter_layout() -> None:
    cuda = driver()
    library = output(cuda.cuLibraryLoadData, ptx(), None, None, 0, None, None, 0)
    kernel = output(cuda.cuLibraryGetKernel, library, b"scale")
    offset, size, layout = c_size_t(), c_size_t(), list[tuple[int, int]]()
    while cuda.cuKernelGetParamInfo(kernel, c_size_t(len(layout)), byref(offset), byref(size)) == 0:
        layout.append((offset.value, size.value))
    assert layout == [(0, 4), (8, 8), (16, 12)]


@on_host("--gpu", "A100:80:80", "--held", "0:10")
def test_memory_is_shared_between_processes_and_freed_at_exit() -> None:
    def fill(_: int) -> None:
        output(driver().cuMemAlloc_v2, c_size_t(60 * GIB))

    in_children(1, fill)
    cuda, nvml = driver(), ctypes.CDLL("libnvidia-ml.so.1")
    output(cuda.cuMemAlloc_v2, c_size_t(60 * GIB))
    assert cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t(15 * GIB)) == 2
    gpu, count, processes = c_void_p(), c_uint(4), (c_size_t * 2 * 4)()
    assert nvml.nvmlInit() == nvml.nvmlDeviceGetHandleByIndex(0, byref(gpu)) == 0
    assert nvml.nvmlDeviceGetComputeRunningProcesses(gpu, byref(count), processes) == 0
    held = {pid & 0xFFFFFFFF: size // GIB for pid, size in processes[: count.value]}
    assert held == {4190000: 10, os.getpid(): 60}


@on_host()
def test_foreign_pointer_faults_later_unless_peer_access_is_on() -> None:
    cuda = driver(0)
    owner, data = output(cuda.cuCtxGetCurrent), upload(cuda, b"data")
    driver(1)
    assert [cuda.cuCtxEnablePeerAccess(owner, 0) for _ in range(2)] == [0, 704]
    assert launch(cuda, data) == cuda.cuCtxSynchronize() == 0
    driver(2)
    assert launch(cuda, data) == 0
    assert cuda.cuCtxSynchronize() == cuda.cuMemAlloc_v2(byref(c_void_p()), c_size_t(1)) == 700


@on_host("--kernel", "scale:hang:nth=2")
def test_streams_and_events_keep_order() -> None:
    cuda = driver()
    first, second, idle = (output(cuda.cuStreamCreate, 1) for _ in range(3))
    event = output(cuda.cuEventCreate, 0)
    assert launch(cuda, c_void_p(), first) == cuda.cuStreamSynchronize(first) == 0
    assert launch(cuda, c_void_p(), first) == cuda.cuEventRecord(event, first) == 0
    assert cuda.cuStreamWaitEvent(second, event, 0) == 0
    assert [cuda.cuEventQuery(event), cuda.cuStreamQuery(second), cuda.cuStreamQuery(idle)] == [NOT_READY, NOT_READY, 0]
    assert launch(driver(1), c_void_p(), idle) == 400


@on_host()
def test_capture_defers_work_and_forbids_waiting() -> None:
    cuda = driver()
    stream, data, graph = output(cuda.cuStreamCreate, 0), upload(cuda, b"old"), c_void_p()
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == cuda.cuMemsetD8Async(data, ord("x"), c_size_t(3), stream) == 0
    assert cuda.cuStreamEndCapture(stream, byref(graph)) == 0
    assert download(cuda, data, 3) == b"old"
    assert cuda.cuGraphLaunch(output(cuda.cuGraphInstantiateWithFlags, graph, c_size_t(0)), stream) == 0
    assert download(cuda, data, 3) == b"xxx"
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
    assert [cuda.cuStreamSynchronize(stream), cuda.cuStreamEndCapture(stream, byref(graph))] == [900, 901]


@on_host()
def test_collectives_move_bytes_between_processes() -> None:
    def run(rank: int, cuda: ctypes.CDLL, nccl: ctypes.CDLL, comm: c_void_p) -> None:
        mine, everyone = upload(cuda, floats(rank + 1)), upload(cuda, floats(0, 0, 0))
        assert nccl.ncclAllGather(mine, everyone, c_size_t(1), FLOAT32, comm, None) == 0
        assert nccl.ncclAllReduce(mine, mine, c_size_t(1), FLOAT32, SUM, comm, None) == 0
        assert download(cuda, everyone, 12) + download(cuda, mine, 4) == floats(1, 2, 3, 6)
        large = upload(cuda, bytes([rank]) * 1_000_000)
        assert nccl.ncclBcast(large, c_size_t(250_000), FLOAT32, 2, comm, None) == 0
        assert download(cuda, large, 1_000_000) == b"\2" * 1_000_000
        child, new_rank = c_void_p(), c_int()
        assert nccl.ncclCommSplit(comm, rank % 2, -rank, byref(child), None) == 0
        assert (nccl.ncclCommUserRank(child, byref(new_rank)), new_rank.value) == (0, [1, 0, 0][rank])
        assert nccl.ncclCommDestroy(child) == nccl.ncclCommDestroy(comm) == 0

    in_ranks(3, run)


@on_host("--mismatch", "finish=1", "--gpu-lag", "0")
def test_mismatch_blocks_the_stream_until_abort() -> None:
    def run(rank: int, cuda: ctypes.CDLL, nccl: ctypes.CDLL, comm: c_void_p) -> None:
        data = upload(cuda, floats(1, 2))
        assert nccl.ncclAllReduce(data, data, c_size_t(1 + rank), FLOAT32, SUM, comm, None) == 0
        if rank == 0:
            assert cuda.cuStreamQuery(None) == NOT_READY
            assert nccl.ncclCommAbort(comm) == 0
        assert cuda.cuCtxSynchronize() == 0

    in_ranks(2, run)


@on_host("--nccl-error", "0:remote", "--gpu-lag", "0")
def test_network_error_is_asynchronous() -> None:
    def run(_: int, cuda: ctypes.CDLL, nccl: ctypes.CDLL, comm: c_void_p) -> None:
        data, state = upload(cuda, floats(1)), c_int()
        assert nccl.ncclAllReduce(data, data, c_size_t(1), FLOAT32, SUM, comm, None) == 0
        assert (nccl.ncclCommGetAsyncError(comm, byref(state)), state.value) == (0, 6)
        assert last_error(nccl).startswith("socketProgress: Connection closed by remote peer ")

    in_ranks(1, run)


@on_host()
def test_two_ranks_cannot_share_a_gpu() -> None:
    nccl = ctypes.CDLL("libnccl.so.2")
    unique = output(nccl.ncclGetUniqueId, kind=UniqueId)

    def run(rank: int) -> None:
        assert nccl.ncclCommInitRank(byref(c_void_p()), 2, unique, rank) == 5

    in_children(2, run)


if __name__ == "__main__":
    run_named_body()
