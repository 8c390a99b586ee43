"""Memory that is not from cudaMalloc: whose it is when a GPU is full, and who can reach it."""

import pytest
from machine_jobs import preloaded

GIB = 1 << 30
IN_A_POOL = "handle(cudart.cudaMallocAsync, c_size_t({}), None)"
UNMAPPED = "handle(driver.cuMemCreate, c_size_t({}), (ctypes.c_int * 8)(1, 0, 1, 0), ctypes.c_uint64(0))"


@pytest.mark.parametrize("holding", [IN_A_POOL, UNMAPPED], ids=["pool", "unmapped"])
def test_a_processs_own_memory_is_not_charged_to_another(host, holding):
    text = f"allocate()\n{holding.format(20 * GIB)}\nallocate({20 * GIB})"
    # Without NVML's list of holders, the shim's own count is all there is.
    finding = preloaded(host, text, GPUTRACE_NVML=0).first("out-of-memory", "this process holds 20 GiB")
    assert not finding["data"]["other_bytes"]


def test_jax_words_its_own_refusal(host):
    text = """
        class XlaRuntimeError(Exception): pass
        allocate(24 << 30)
        raise XlaRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.")
    """
    preloaded(host, text).first("out-of-memory", "RESOURCE_EXHAUSTED")


@pytest.mark.parametrize(("making", "is_reachable"), [("allocate()", True), (IN_A_POOL.format(1 << 20), False)])
def test_peer_access_does_not_open_a_pool(host, making, is_reachable):
    text = f"""
        block = {making}
        synchronize(), check(cudart.cudaSetDevice(1)), check(cudart.cudaDeviceEnablePeerAccess(0, 0))
        launch("work", None, block), synchronize()
    """
    report = preloaded(host, text)
    if is_reachable:
        report.assert_silent()
    else:
        report.first("wrong-device-operand", "runs on cuda:1")


def test_a_capture_that_began_unseen_does_not_hide_the_next(host):
    text = """
        allocate()
        stream = side_stream()
        check(Unseen(driver).cuStreamBeginCapture_v2(stream, 0))
        check(cudart.cudaStreamEndCapture(stream, byref(c_void_p())))
        graph_of(stream, lambda: launch("captured", stream))
    """
    preloaded(host, text, status=0)
    assert [event.get("captured") for event in host.events("--kind", "launch")] == [True]


def test_an_integrated_gpu_whose_memory_nvml_does_not_know(host):
    """As on DGX Spark."""
    machine = "--gpu GB10:121:32 --integrated --held 0:20"
    finding = preloaded(host, f"allocate()\nallocate({20 * GIB})", machine).first("out-of-memory", "the same RAM")
    assert (finding["data"]["cause"], finding["data"]["total_bytes"]) == ("other-process", 32 * GIB)
    assert finding["data"]["other_bytes"] == 20 * GIB
