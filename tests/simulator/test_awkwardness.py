"""The ways in which a real GPU host is inconvenient, and which the simulated one must share."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from simulated_host import (
    FLOAT32,
    NOT_READY,
    SUM,
    download,
    driver,
    floats,
    last_error,
    launch,
    on_host,
    output,
    ptx,
    run_named_body,
    upload,
)

CACHE = Path(os.environ.get("GPUTRACE_CACHE", Path.home() / ".cache/gputrace"))
PTXAS = CACHE / "cuda12/packages/nvidia/cuda_nvcc/bin/ptxas"
NEVER_UNASKED = ("--gpu-lag", "1000000")
INT8 = 0
MIB = 1 << 20
ZEROS = ctypes.create_string_buffer(16)
INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, IN_PROGRESS = 3, 4, 5, 7


class Rank:
    """One of several in this process. Its calls run on a thread of its own, so that a test can see them block."""

    def __init__(self, index: int) -> None:
        self.index, self.nccl, self.comm = index, CDLL("libnccl.so.2"), c_void_p()
        self.thread = ThreadPoolExecutor(1)
        self.cuda = self.thread.submit(driver, index).result()
        self.data = self.thread.submit(output, self.cuda.cuMemAlloc_v2, c_size_t(8 * MIB)).result()
        self.stream = self.thread.submit(output, self.cuda.cuStreamCreate, 1).result()

    def call(self, function: Callable[..., int], *arguments: Any) -> "Future[int]":
        return self.thread.submit(function, *arguments)

    def all_reduce(self) -> "Future[int]":
        return self.call(
            self.nccl.ncclAllReduce, self.data, self.data, c_size_t(1), FLOAT32, SUM, self.comm, self.stream
        )

    def send(self, peer: int, size: int = 1) -> "Future[int]":
        return self.call(self.nccl.ncclSend, self.data, c_size_t(size), INT8, peer, self.comm, self.stream)

    def receive(self, peer: int, size: int = 1) -> "Future[int]":
        return self.call(self.nccl.ncclRecv, self.data, c_size_t(size), INT8, peer, self.comm, self.stream)

    def synchronize(self) -> "Future[int]":
        return self.call(self.cuda.cuStreamSynchronize, self.stream)

    def state(self) -> int:
        assert self.nccl.ncclCommGetAsyncError(self.comm, byref(state := c_int())) == 0
        return state.value

    def settled_state(self) -> int:
        while (state := self.state()) == IN_PROGRESS:
            time.sleep(0.005)
        return state


def ranks(count: int) -> list[Rank]:
    members, comms = [Rank(index) for index in range(count)], (c_void_p * count)()
    assert members[0].nccl.ncclCommInitAll(comms, count, None) in (0, IN_PROGRESS)
    for member, comm in zip(members, comms, strict=True):
        member.comm = c_void_p(comm)
        assert member.settled_state() == 0
    return members


def succeed(*calls: "Future[int]") -> None:
    assert [call.result() for call in calls] == [0] * len(calls)


def blocked(call: "Future[int]") -> "Future[int]":
    """A busy machine can only make this pass wrongly, never fail."""
    assert not wait([call], timeout=0.15).done
    return call


@on_host(*NEVER_UNASKED)
def test_the_gpu_is_behind_its_host_until_the_host_waits() -> None:
    cuda = driver()
    event = output(cuda.cuEventCreate, 0)
    assert launch(cuda, c_void_p()) == cuda.cuEventRecord(event, None) == 0
    assert cuda.cuStreamQuery(None) == cuda.cuEventQuery(event) == NOT_READY
    assert cuda.cuEventSynchronize(event) == cuda.cuStreamQuery(None) == 0


@on_host()
def test_by_default_it_lags_and_then_catches_up_by_itself() -> None:
    cuda = driver()
    answers = [launch(cuda, c_void_p()) or cuda.cuStreamQuery(None) for _ in range(20)]
    assert NOT_READY in answers
    while cuda.cuStreamQuery(None) == NOT_READY:
        time.sleep(0.001)


@on_host("--kernel", "scale:illegal-address", "--fault-delay", "2", *NEVER_UNASKED)
def test_the_fault_delay_does_not_depend_on_the_lag() -> None:
    cuda = driver()
    assert [launch(cuda, c_void_p()) for _ in range(4)] == [0, 0, 0, 700]


@on_host("--driver", "12020")
def test_a_refused_driver_is_unloaded() -> None:
    def is_loaded() -> bool:
        return "/libcuda.so.1" in Path("/proc/self/maps").read_text()

    new = CDLL("libcudart.so.13")
    assert (new.cudaSetDevice(0), is_loaded()) == (35, False)
    assert output(new.cudaDriverGetVersion, kind=c_int).value == 12020
    assert (CDLL("libcudart.so.12").cudaSetDevice(0), is_loaded()) == (0, True)


def launcher(cuda: CDLL, function: c_void_p) -> Callable[..., int]:
    arguments = (c_void_p * 3)(*[ctypes.addressof(ZEROS)] * 3)

    def run(grid: tuple[int, int] = (1, 1), block: int = 32, shared: int = 0, cooperative: bool = False) -> int:
        call = cuda.cuLaunchCooperativeKernel if cooperative else cuda.cuLaunchKernel
        return int(call(function, *grid, 1, block, 1, 1, shared, None, arguments, None))

    return run


@on_host()
def test_limits_of_grids_blocks_and_shared_memory() -> None:
    cuda, dynamic_limit = driver(), 8
    function = output(cuda.cuModuleGetFunction, output(cuda.cuModuleLoadData, ptx()), b"scale")
    run = launcher(cuda, function)
    assert [run(grid=(1, 65535)), run(grid=(1, 65536)), run(block=1024), run(block=1025)] == [0, 1, 0, 1]
    assert [run(shared=48 << 10), run(shared=49 << 10)] == [0, 1]
    assert [cuda.cuFuncSetAttribute(function, dynamic_limit, size << 10) for size in (164, 163)] == [1, 0]
    assert run(shared=163 << 10) == 0
    assert [run((blocks, 1), 1024, cooperative=True) for blocks in (2 * 108, 2 * 108 + 1)] == [0, 720]


def demanding_cubin(target: str) -> bytes:
    """`bounded` has launch bounds and 40 KiB of shared memory; `hungry` keeps 100 values in registers."""
    values = range(100)
    text = f""".version 8.0
        .target {target}
        .address_size 64
        .entry bounded() .maxntid 128, 1, 1 {{ .shared .b32 tile[10240]; st.volatile.shared.u32 [tile], 1; ret; }}
        .entry hungry(.param .u64 data) {{
            .reg .b32 r<100>; .reg .b64 p; ld.param.u64 p, [data];
            {"".join(f"ld.volatile.global.u32 r{n}, [p];" for n in values)}
            {"".join(f"st.volatile.global.u32 [p], r{n};" for n in values)}
            ret;
        }}"""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(text)
        subprocess.run([PTXAS, f"-arch={target}", source, "-o", cubin], check=True)
        return cubin.read_bytes()


@on_host("--gpu", "H100:90:80", "--gpu", "A100:80:32")
def test_limits_that_a_compiled_kernel_brings() -> None:
    for device, target in enumerate(["sm_90", "sm_80"]):
        cuda = driver(device)
        module = output(cuda.cuModuleLoadData, demanding_cubin(target))
        bounded, hungry = (
            launcher(cuda, output(cuda.cuModuleGetFunction, module, name)) for name in (b"bounded", b"hungry")
        )
        assert [bounded(block=128), bounded(block=129)] == [0, 1]
        assert [bounded(shared=8 << 10), bounded(shared=(8 << 10) + 1)] == [0, 1]
        assert [hungry(block=512), hungry(block=1024)] == [0, 701]


@on_host()
def test_only_the_first_collective_blocks_the_host() -> None:
    first, second = ranks(2)
    succeed(blocked(first.all_reduce()), second.all_reduce())
    succeed(first.all_reduce())
    succeed(blocked(first.synchronize()), second.all_reduce())


@on_host(NCCL_RUNTIME_CONNECT="0")
def test_collectives_can_be_connected_in_advance() -> None:
    succeed(ranks(2)[0].all_reduce())


@on_host(NCCL_COMM_BLOCKING="0")
def test_a_non_blocking_communicator_connects_in_the_background() -> None:
    first, second = ranks(2)
    assert first.all_reduce().result() == IN_PROGRESS
    time.sleep(0.15)
    assert first.state() == second.all_reduce().result() == IN_PROGRESS
    assert first.settled_state() == second.settled_state() == 0


@on_host()
def test_each_direction_of_a_pair_connects_at_its_first_transfer() -> None:
    first, second, _ = ranks(3)
    succeed(blocked(first.send(1)), second.receive(0))
    succeed(first.send(1))
    succeed(blocked(first.receive(1)), second.send(0))


def check_send_buffer(sizes: list[int]) -> None:
    """Those messages finish without a receiver, and one byte more does not."""
    sender, receiver = ranks(2)
    succeed(sender.send(1), receiver.receive(0), receiver.synchronize())
    succeed(*[sender.send(1, size) for size in sizes], sender.synchronize())
    succeed(sender.send(1))
    succeed(blocked(sender.synchronize()), receiver.receive(0, sizes[0]))


@on_host()
def test_a_send_is_buffered_up_to_four_mebibytes_or_eight_messages() -> None:
    check_send_buffer([4 * MIB])
    check_send_buffer([1] * 8)


@on_host("--no-peer")
def test_without_nvlink_it_is_one_mebibyte() -> None:
    check_send_buffer([MIB])


@on_host()
def test_a_message_larger_than_the_buffer_arrives_whole() -> None:
    sender, receiver = ranks(2)
    message = os.urandom(7 * MIB + 5)
    sender.data = upload(driver(0), message)
    succeed(sender.send(1, len(message)), receiver.receive(0, len(message)), receiver.synchronize())
    assert download(driver(1), receiver.data, len(message)) == message


@on_host()
def test_destroy_and_abort_wait_for_graphs() -> None:
    for name in ("ncclCommDestroy", "ncclCommAbort"):
        (rank,), graph = ranks(1), c_void_p()
        cuda = driver()
        succeed(rank.call(cuda.cuStreamBeginCapture_v2, rank.stream, 0), rank.all_reduce())
        succeed(rank.call(cuda.cuStreamEndCapture, rank.stream, byref(graph)))
        executable = output(cuda.cuGraphInstantiateWithFlags, graph, c_size_t(0))
        assert cuda.cuGraphDestroy(graph) == 0
        ending = blocked(rank.call(getattr(rank.nccl, name), rank.comm))
        assert cuda.cuGraphExecDestroy(executable) == ending.result() == 0


@on_host("--kernel", "nccl:hang")
def test_abort_ends_a_kernel_whose_transport_hangs() -> None:
    (rank,) = ranks(1)
    succeed(rank.all_reduce())
    waiting = blocked(rank.synchronize())
    assert rank.nccl.ncclCommAbort(rank.comm) == waiting.result() == 0


@on_host()
def test_revoke_ends_waits_and_kernels_and_leaves_only_shrinking() -> None:
    first, second, third = members = ranks(3)
    nccl = first.nccl
    succeed(*[member.all_reduce() for member in members])
    succeed(first.all_reduce())
    on_gpu, connecting = blocked(first.synchronize()), blocked(second.send(third.index))
    assert nccl.ncclCommRevoke(first.comm, 0) == nccl.ncclCommRevoke(second.comm, 0) == on_gpu.result() == 0
    assert connecting.result() == INTERNAL_ERROR
    assert (first.all_reduce().result(), last_error(nccl)) == (INVALID_USAGE, "AllReduce: communicator was revoked")
    assert nccl.ncclCommRevoke(first.comm, 0) == nccl.ncclCommFinalize(first.comm) == INVALID_ARGUMENT
    survivors, excluded = [first, second], (c_int * 1)(third.index)
    succeed(
        *[
            rank.call(nccl.ncclCommShrink, c_void_p(rank.comm.value), excluded, 1, byref(rank.comm), None, 0)
            for rank in survivors
        ]
    )
    succeed(*[call for rank in survivors for call in (rank.all_reduce(), rank.synchronize())])


@on_host()
def test_windows_suspending_and_resuming_wait_for_all_ranks() -> None:
    first, second = ranks(2)
    nccl, window = first.nccl, c_void_p()
    calls: list[Callable[[Rank], Future[int]]] = [
        lambda rank: rank.call(nccl.ncclCommWindowRegister, rank.comm, rank.data, c_size_t(MIB), byref(window), 0),
        lambda rank: rank.call(nccl.ncclCommSuspend, rank.comm, 1),
        lambda rank: rank.call(nccl.ncclCommResume, rank.comm),
    ]
    for call in calls:
        succeed(blocked(call(first)), call(second))
    assert window and nccl.ncclCommWindowDeregister(first.comm, window) == 0


@on_host()
def test_a_stream_waits_for_as_many_signals_as_it_asked_for() -> None:
    first, second = ranks(2)
    two_from_second = (c_int * 4)(2, second.index, 0, 0)
    succeed(first.call(first.nccl.ncclWaitSignal, 1, two_from_second, first.comm, first.stream))
    waiting = first.synchronize()
    for _ in range(2):
        blocked(waiting)
        succeed(second.call(second.nccl.ncclSignal, first.index, 0, 0, 0, second.comm, second.stream))
    succeed(waiting)


@on_host()
def test_a_communicator_grows() -> None:
    members, unique = [*ranks(2), Rank(2)], ctypes.create_string_buffer(128)
    nccl = members[0].nccl
    assert nccl.ncclCommGetUniqueId(members[0].comm, unique) == 0
    told = [(unique, -1), (None, -1), (unique, 2)]
    succeed(
        *[
            rank.call(nccl.ncclCommGrow, c_void_p(rank.comm.value), 3, *told[rank.index], byref(rank.comm), None)
            for rank in members
        ]
    )
    for rank in members:
        rank.data = upload(driver(rank.index), floats(1))
    succeed(
        *[
            rank.call(nccl.ncclAllReduceConfig, rank.data, rank.data, c_size_t(1), FLOAT32, SUM, rank.comm, None, None)
            for rank in members
        ]
    )
    assert download(driver(2), members[2].data, 4) == floats(3)


@on_host()
def test_the_last_error_has_nccls_wording_and_is_never_cleared() -> None:
    (rank,) = ranks(1)
    expected = "Send : invalid root 3 (root should be in the 0..1 range)"
    assert (rank.send(3).result(), last_error(rank.nccl)) == (INVALID_ARGUMENT, expected)
    assert (rank.all_reduce().result(), last_error(rank.nccl)) == (0, expected)


if __name__ == "__main__":
    run_named_body()
