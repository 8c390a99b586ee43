"""Puts one question to the driver and prints the answer. Each needs a process in which CUDA has not started."""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

CAPABILITY_MAJOR, CAPABILITY_MINOR, PAGEABLE_MEMORY_ACCESS = 75, 76, 88


def driver():
    return ctypes.CDLL("libcuda.so.1")


def get(function, *arguments, kind=c_int):
    value = kind()
    if result := function(byref(value), *arguments):
        raise OSError(f"{function.__name__} returned {result}")
    return value


def count():
    result = driver().cuInit(0)
    return {"cuInit": result, "count": get(driver().cuDeviceGetCount).value if result == 0 else 0}


def nvml():
    library = ctypes.CDLL("libnvidia-ml.so.1")
    if result := library.nvmlInit_v2():
        raise OSError(f"nvmlInit_v2 returned {result}")
    text, handle, uuids = ctypes.create_string_buffer(96), c_void_p(), []
    for index in range(get(library.nvmlDeviceGetCount_v2).value):
        found = library.nvmlDeviceGetHandleByIndex_v2(index, byref(handle)) == 0
        uuids.append(text.value.decode() if found and library.nvmlDeviceGetUUID(handle, text, 96) == 0 else None)
    version = text.value.decode() if library.nvmlSystemGetDriverVersion(text, 96) == 0 else None
    return {"uuids": uuids, "driver": version, "NVIDIA_VISIBLE_DEVICES": os.environ.get("NVIDIA_VISIBLE_DEVICES")}


def describe_gpu():
    cuda, started = driver(), count()
    if started["count"] == 0:
        raise OSError(f"cuInit returned {started['cuInit']}")
    major, minor, pageable = (
        get(cuda.cuDeviceGetAttribute, attribute, 0).value
        for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR, PAGEABLE_MEMORY_ACCESS)
    )
    return {
        "name": get(cuda.cuDeviceGetName, 256, 0, kind=ctypes.c_char * 256).value.decode(),
        "uuid": f"GPU-{uuid.UUID(bytes=bytes(get(cuda.cuDeviceGetUuid_v2, 0, kind=ctypes.c_ubyte * 16)))}",
        "sm": major * 10 + minor,
        "pageable_access": bool(pageable),
        "visible": started["count"],
    }


def installed_versions():
    packages = {each.metadata["Name"] or "": each.version for each in importlib.metadata.distributions()}
    wanted = ("torch", "triton", "jax", "cupy", "nvidia-nccl")
    return {name: version for name, version in packages.items() if name.startswith(wanted)}


def survey():
    facts = {"gpu": None, "driver": None, "cuda": None, "problem": None}
    try:
        facts["gpu"] = describe_gpu()
        facts["cuda"] = get(driver().cuDriverGetVersion).value
        facts["driver"] = nvml()["driver"]
    except OSError as error:
        facts["problem"] = f"no {'NVML' if facts['gpu'] else 'GPU'}: {error}"
    return facts | {
        "python": platform.python_version(),
        "system": platform.platform(),
        "modules": [name for name in ("torch", "triton", "jax", "cupy") if importlib.util.find_spec(name)],
        "packages": installed_versions(),
    }


def count_before_init():
    first, second = (driver().cuDeviceGetCount(byref(c_int())) for _ in range(2))
    # Had those calls started the driver, this mask would come too late.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return {"first": first, "second": second, "count_after_hiding": count()["count"]}


def late_mask():
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    driver()
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    at_init = count()["count"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return {"read_at_init": at_init > 0, "later_change_ignored": count()["count"] == at_init}


def fork():
    cuda = driver()
    count()
    if (child := os.fork()) == 0:
        os._exit(min(255, cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0)))
    return {"child_result": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}


def load_kernel(path):
    cuda = driver()
    count()
    cuda.cuCtxSetCurrent(get(cuda.cuDevicePrimaryCtxRetain, 0, kind=c_void_p))
    image = Path(path).read_bytes()
    library = get(cuda.cuLibraryLoadData, image, None, None, 0, None, None, 0, kind=c_void_p)
    kernel = get(cuda.cuLibraryGetKernel, library, b"layout", kind=c_void_p)
    return cuda, kernel, get(cuda.cuKernelGetFunction, kernel, kind=c_void_p)


def kernel_as_function(path):
    cuda, kernel, _ = load_kernel(path)
    name, offset, size = c_char_p(), c_size_t(), c_size_t()
    return {
        "cuFuncGetName": cuda.cuFuncGetName(byref(name), kernel),
        "name": name.value and name.value.decode(),
        "cuFuncGetParamInfo": cuda.cuFuncGetParamInfo(kernel, c_size_t(0), byref(offset), byref(size)),
        "size": size.value,
    }


def parameters(path):
    def layout(query, handle):
        found, offset, size = [], c_size_t(), c_size_t()
        while (result := query(handle, c_size_t(len(found)), byref(offset), byref(size))) == 0 and len(found) < 16:
            found.append([offset.value, size.value])
        return {"parameters": found, "end": result}

    cuda, kernel, function = load_kernel(path)
    return {"kernel": layout(cuda.cuKernelGetParamInfo, kernel), "function": layout(cuda.cuFuncGetParamInfo, function)}


QUESTIONS = (survey, count, nvml, count_before_init, late_mask, fork, kernel_as_function, parameters)
question = {each.__name__.replace("_", "-"): each for each in QUESTIONS}[sys.argv[1]]
print(json.dumps(question(*sys.argv[2:])))
