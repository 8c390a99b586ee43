"""What is done for speed changes no record."""

import os
import subprocess

from harness import PYTHON, SHIM

# A kernel's first launch takes the long way, and its second the shortcut.
RANDOM_KERNELS = """
    import random, struct
    from gpu import *
    cuda, chance = ctypes.CDLL("libcuda.so.1"), random.Random(1)
    check(cudart.cudaSetDevice(1))
    foreign = allocate().value
    check(cudart.cudaSetDevice(0))
    check(cudart.cudaDeviceEnablePeerAccess(1, 0))
    managed = handle(cudart.cudaMallocManaged, c_size_t(64), 1).value
    own = [*(allocate().value + 8 * index for index in range(4)), managed]
    usual, rare = [*own, 0, 7, 7, 1 << 62], [foreign, handle(cudart.cudaMallocHost, c_size_t(64)).value, 1 << 30]
    streams = [None, handle(cudart.cudaStreamCreate)]
    for number in range(300):
        sizes = chance.choices([4, 8, 8, 8, 8, 16, 24, 128, 536, 1024], k=chance.choice([0, 1, 3, 3, 12]))[:12]
        sizes = sizes if sum(sizes) < 4000 else sizes[:3]
        parameters = ", ".join(f".param .align {min(size, 8)} .b8 p{index}[{size}]" for index, size in enumerate(sizes))
        text = f".version 8.0\\n.target sm_80\\n.address_size 64\\n.visible .entry k{number}({parameters}) {{ ret; }}"
        kernel = handle(cuda.cuModuleGetFunction, handle(cuda.cuModuleLoadData, text.encode()), b"k%d" % number)
        words = usual + chance.choice([[], [], rare]) + [1] * chance.choice([0, 200])
        values = [
            ctypes.create_string_buffer(struct.pack("128Q", *chance.choices(words, k=128))[:size]) for size in sizes
        ]
        arguments, stream = (c_void_p * len(values))(*map(ctypes.addressof, values)), chance.choice(streams)
        geometry = [chance.randint(1, top) for top in (1 << 20, 65535, 65535, 16, 8, 4, 1000)]
        for _ in range(2):
            check(cuda.cuLaunchKernel(kernel, *geometry, stream, arguments, None))
"""


def test_a_repeated_launch_is_recorded_like_the_first(host):
    host.run(PYTHON, host.script(RANDOM_KERNELS), status=0)
    launches = [event | {"time_ns": 0} for event in host.events("--kind", "launch")]
    assert len(launches) == 600
    assert launches[0::2] == launches[1::2]
    assert {len(launch["operands"]) for launch in launches} == set(range(9))


def test_a_process_without_cuda_touches_few_pages():
    def faults(preload):
        child = subprocess.Popen(["true"], env={"PATH": os.environ["PATH"], "LD_PRELOAD": preload})
        _, child.returncode, usage = os.wait4(child.pid, 0)
        return usage.ru_minflt

    # A table with a constructor of its own would cost hundreds.
    assert faults(str(SHIM)) - faults("") < 120
