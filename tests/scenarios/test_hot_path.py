"""What is done for speed changes no record."""

import os
import re
import signal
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


# Writes an illegal instruction over the functions of the shim whose offsets it is given.
BLOCK_THE_LONG_WAY = """
    import platform, sys
    from gpu import *
    values, library = allocate(), extension()
    check(library.scale_into(values, values))
    base = int(next(line for line in open("/proc/self/maps") if "libgputrace" in line).split("-")[0], 16)
    with open("/proc/self/mem", "r+b", 0) as memory:
        for offset in sys.argv[1:]:
            memory.seek(base + int(offset, 16))
            memory.write(b"\\x0f\\x0b" if platform.machine() == "x86_64" else bytes(4))
    for _ in range(3):
        check(library.scale_into(values, values))
    print("repeated", flush=True)
    library.scale_into(values, c_void_p(1 << 40))
"""


def test_a_repeated_launch_takes_the_shortcut(host):
    """Without this, the test above would also pass if the shortcut were never taken."""
    symbols = subprocess.check_output(["nm", "--demangle", SHIM], text=True)
    long_way = re.findall(r"^(\w+) [tT] gputrace::shim::Launch::(?:enter|leave)\([^[\n]*$", symbols, re.MULTILINE)
    result = host.run(PYTHON, host.script(BLOCK_THE_LONG_WAY), *long_way)
    # The last launch has an unknown address, so it needs the long way, and shows that this is blocked.
    assert (result.stdout, result.returncode) == ("repeated\n", -signal.SIGILL)
    assert [len(launch["operands"]) for launch in host.events("--kind", "launch")[:4]] == [2] * 4


def test_a_process_without_cuda_touches_few_pages():
    def faults(preload):
        child = subprocess.Popen(["true"], env={"PATH": os.environ["PATH"], "LD_PRELOAD": preload})
        _, child.returncode, usage = os.wait4(child.pid, 0)
        return usage.ru_minflt

    # A table with a constructor of its own would cost hundreds.
    assert faults(str(SHIM)) - faults("") < 120
