"""Asks the driver and NVML about faults, and about their own cost. Prints the answer to the question in argv[1]."""

import ctypes
import json
import os
import subprocess
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

XID_EVENTS, RECOVERY_ACTION, NOBODY = 8, 230, 65534
WRITER = b""".version 6.0
.target sm_50
.address_size 64
.visible .entry write_one(.param .u64 target) {
  .reg .u64 address;
  ld.param.u64 address, [target];
  st.global.u32 [address], 1;
  ret;
}
"""


def get(function, *arguments, kind=c_void_p):
    value = kind()
    if result := function(byref(value), *arguments):
        raise OSError(f"{function.__name__} returned {result}")
    return value


def with_context():
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(get(cuda.cuDevicePrimaryCtxRetain, 0))
    return cuda


def fault():
    """A kernel writes far past its block. It ends only this process's context."""
    cuda = with_context()
    function = get(cuda.cuModuleGetFunction, get(cuda.cuModuleLoadData, WRITER), b"write_one")
    target = c_uint64(get(cuda.cuMemAlloc_v2, c_size_t(2 << 20)).value + (256 << 20))
    cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, (c_void_p * 1)(ctypes.addressof(target)), None)
    if result := cuda.cuCtxSynchronize():
        raise RuntimeError(f"CUDA error {result}")


def gpus_of(nvml):
    handles = [c_void_p() for _ in range(get(nvml.nvmlDeviceGetCount_v2, kind=c_int).value)]
    return [
        handle for index, handle in enumerate(handles) if nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(handle)) == 0
    ]


def recovery_action(nvml, gpu):
    field = (ctypes.c_uint32 * 10)(RECOVERY_ACTION)
    return {"result": nvml.nvmlDeviceGetFieldValues(gpu, 1, field) or field[7], "action": field[8]}


def xids_without_root():
    child = subprocess.Popen(
        ["sh", "-c", 'read -r go && exec "$@"', "-", sys.executable, __file__, "fault"],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    if os.geteuid() == 0 and "LD_AUDIT" not in os.environ:
        os.setuid(NOBODY)
    nvml.nvmlInit_v2()
    events, gpus = get(nvml.nvmlEventSetCreate), gpus_of(nvml)
    registered = [nvml.nvmlDeviceRegisterEvents(gpu, c_uint64(XID_EVENTS), events) for gpu in gpus]
    child.communicate(b"\n")
    codes, data = [], (c_uint64 * 4)()
    while len(codes) < 16 and nvml.nvmlEventSetWait_v2(events, data, 1500) == 0:
        codes.append(data[2])
    try:
        os.close(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK))
        reads_log = True
    except OSError:
        reads_log = False
    return {
        "uid": os.geteuid(),
        "registers": 0 in registered,
        "hears_31": 31 in codes,
        "codes": codes,
        "recovery": recovery_action(nvml, gpus[0]),
        "reads_kernel_log": reads_log,
    }


def nvml_cost():
    """In the order in which the shim asks: after CUDA has started, and for all GPUs."""
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    times, room = {}, ctypes.create_string_buffer(256)

    def timed(name, work):
        began = time.perf_counter()
        work()
        times[name] = round((time.perf_counter() - began) * 1000, 2)

    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    timed("start", nvml.nvmlInit_v2)
    timed(
        "list",
        lambda: [
            (nvml.nvmlDeviceGetUUID(gpu, room, 96), nvml.nvmlDeviceGetPciInfo_v3(gpu, room)) for gpu in gpus_of(nvml)
        ],
    )
    timed("recovery", lambda: [recovery_action(nvml, gpu) for gpu in gpus_of(nvml)])
    timed("ecc", lambda: [nvml.nvmlDeviceGetTotalEccErrors(gpu, 1, 0, room) for gpu in gpus_of(nvml)])
    timed("nvlink", lambda: [nvml.nvmlDeviceGetNvLinkState(gpu, 0, room) for gpu in gpus_of(nvml)])
    timed("end", nvml.nvmlShutdown)
    return {"milliseconds": times, "within_patience": sum(times.values()) < 1000}


def driver_log():
    """What the driver logs of a healthy job with one handled error."""
    cuda, messages = with_context(), []
    if not hasattr(cuda, "cuLogsRegisterCallback"):
        print("this driver keeps no log", file=sys.stderr)
        sys.exit(77)
    listener = ctypes.CFUNCTYPE(None, c_void_p, c_int, ctypes.c_char_p, c_size_t)(
        lambda _, __, text, ___: messages.append(text.decode())
    )
    cuda.cuLogsRegisterCallback(listener, None, byref(c_void_p()))
    function = get(cuda.cuModuleGetFunction, get(cuda.cuModuleLoadData, WRITER), b"write_one")
    target = get(cuda.cuMemAlloc_v2, c_size_t(4))
    cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, (c_void_p * 1)(ctypes.addressof(target)), None)
    cuda.cuDeviceGet(byref(c_int()), 999)
    cuda.cuCtxSynchronize()
    return {"messages": messages}


QUESTIONS = (fault, xids_without_root, nvml_cost, driver_log)
print(json.dumps({each.__name__.replace("_", "-"): each for each in QUESTIONS}[sys.argv[1]]()))
