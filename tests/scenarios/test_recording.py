"""What the shim records, by each way in."""

import re
import subprocess

import pytest
from harness import CACHE, PROGRAMS, PYTHON, ROOT, SHIM

NVIDIA = {major: CACHE / f"cuda{major}/packages/nvidia" for major in (11, 12, 13)}
REAL_RUNTIMES = {
    11: NVIDIA[11] / "cuda_runtime/lib/libcudart.so.11.0",
    12: NVIDIA[12] / "cuda_runtime/lib/libcudart.so.12",
    13: NVIDIA[13] / "cu13/lib/libcudart.so.13",
}


@pytest.mark.parametrize(
    ("program", "machine"),
    [("forms_shared", ""), ("forms_static", ""), ("forms_per_thread", ""), ("forms_shared", "--private-runtime")],
)
def test_each_form_of_launch_is_one_event(host, program, machine):
    report = host.diagnose(PROGRAMS / program, machine=machine, status=0)
    report.assert_silent()
    assert report.gaps == []
    launches = host.events("--kind", "launch")
    assert [launch["grid"][0] for launch in launches] == list(range(1, 12))
    for launch in launches:
        assert (launch["kernel"], launch["device"], launch["block"], launch["result"]) == ("scale", 1, [32, 1, 1], 0)
        assert [operand["argument"] for operand in launch["operands"]] == [1, 2]
        assert (launch["library"], launch["architectures"]) == (str(PROGRAMS / program), "sm_80")
        assert launch["location"]["function"] == "main"
    assert len({launch["location"]["line"] for launch in launches}) == len(launches)
    assert launches[0]["stream"] == ("0x2" if "per_thread" in program else "0x1")
    assert [launch["grid"][0] for launch in launches if launch.get("captured")] == [10]
    assert len(host.events("--kind", "graph-launch")) == 1
    kinds = {event["memory"] for event in host.events("--kind", "allocate")}
    assert kinds == {"device", "managed", "pinned", "pool", "mapped"}


def test_an_old_driver_leaves_arguments_unread_and_says_so(host):
    script = host.script("""
        import ctypes
        driver, out = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(out), 0), driver.cuCtxSetCurrent(out)
        ptx = b".version 8.0\\n.target sm_80\\n.address_size 64\\n.visible .entry k() { ret; }\\n"
        driver.cuModuleLoadData(ctypes.byref(out), ptx), driver.cuModuleGetFunction(ctypes.byref(out), out, b"k")
        driver.cuLaunchKernel(out, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    """)
    assert host.diagnose(PYTHON, script, machine="--driver 12020").gaps == ["parameter-layout"]
    assert host.events("--kind", "launch")[0]["kernel"] == "k"


def test_two_runtimes_side_by_side_each_get_their_own_calls(host):
    script = host.script("""
        import _ctypes, ctypes, os
        for again in range(2):
            old, new = (ctypes.CDLL(f"{os.environ['PROGRAMS']}/libclient{major}.so") for major in (12, 13))
            print(old.allocate(), new.allocate(), old.fail(), new.last_error(), old.last_error())
            _ctypes.dlclose(old._handle), _ctypes.dlclose(new._handle)
    """)
    assert host.run(PYTHON, script, status=0).stdout == "0 0 101000 0 101000\n" * 2
    assert [event["api"] for event in host.events("--kind", "allocate")] == ["cudaMalloc"] * 4
    host.report().assert_silent()


def test_a_library_with_a_private_static_runtime(host):
    script = host.script("from gpu import *\nx = allocate()\ncheck(extension('extension_private').scale_into(x, x))")
    host.diagnose(PYTHON, script, status=0).assert_silent()
    assert [(event["api"], event["kernel"]) for event in host.events("--kind", "launch")] == [
        ("cuLaunchKernel", "scale")
    ]


def test_a_probe_does_not_find_cuda_in_the_shim(host):
    code = "import ctypes; print([hasattr(ctypes.CDLL(None), n) for n in ('cuInit', 'cudaMalloc', 'ncclAllReduce')])"
    assert host.run(PYTHON, "-c", code, machine=None).stdout == "[False, False, False]\n"


@pytest.mark.parametrize("order", ["{shim}:{other}", "{other}:{shim}"])
def test_another_interposer_on_either_side(host, order):
    preload = order.format(shim=SHIM, other=PROGRAMS / "libnext_user.so")
    assert host.run(PROGRAMS / "faults_shared", "healthy", preload=preload, status=0).stdout == "interposed\n"
    assert len(host.events("--kind", "sync-device")) == 1


def test_a_request_newer_than_the_headers_is_wrapped_if_the_call_is_unchanged(host):
    script = host.script("""
        from ctypes import *
        driver, init = CDLL("libcuda.so.1"), c_void_p()
        assert driver.cuGetProcAddress_v2(b"cuInit", byref(init), 13040, c_uint64(0), None) == 0
        CFUNCTYPE(c_int, c_uint)(init.value)(0)
    """)
    assert host.diagnose(PYTHON, script, machine="--driver 13040", status=0).gaps == []
    assert host.events("--kind", "start")[0]["location"]["line"] == 5


def test_the_drivers_log_is_recorded_but_not_what_the_shim_caused(host):
    host.run(PROGRAMS / "faults_shared", "healthy")
    assert host.events("--kind", "exception") == []
    report = host.diagnose(PROGRAMS / "faults_shared", "healthy", machine="--kernel scale:illegal-address")
    report.first("delayed-error", "the driver logged")


def test_a_call_that_never_returns_shows(host):
    host.start(PROGRAMS / "faults_shared", "healthy", machine="--kernel scale:hang")
    (call,) = host.wait_until(lambda: host.traces() and host.events("--kind", "sync-device"))
    assert call["result"] is None


def test_nccl_calling_itself_is_one_event(host):
    host.finish(host.ranks(1, "w = world()\nw.broadcast()\nw.wait()"))
    assert [event["api"] for event in host.events("--kind", "collective")] == ["ncclBcast"]


@pytest.mark.parametrize("program", ["faults_real_shared", "faults_real_static"])
def test_the_real_runtime_resolves_its_entry_points_through_the_hooks(host, program):
    plain = host.run(PROGRAMS / program, "healthy", machine="--real-runtime", preload=None)
    traced = host.run(PROGRAMS / program, "healthy", machine="--real-runtime")
    assert (traced.returncode, traced.stderr) == (plain.returncode, plain.stderr)
    assert host.events("--kind", "start")[0]["device_count"] == 4
    assert "untraced-calls" not in host.report().gaps


@pytest.mark.parametrize("major", REAL_RUNTIMES)
def test_the_real_runtime_without_a_driver(host, major):
    client = host.folder / "client"
    source = "int cudaMalloc(void**, unsigned long); int main() { void* p; return cudaMalloc(&p, 1); }"
    library = REAL_RUNTIMES[major]
    link = ["cc", "-xc", "-", "-xnone", library, f"-Wl,-rpath,{library.parent}", "-o", client]
    subprocess.run(link, input=source, text=True, check=True)
    report = host.diagnose(client, machine="--real-runtime --driver none", status=35)
    assert report.first("driver-too-old", "no NVIDIA driver")["data"]["runtime_version"].startswith(str(major))


def test_the_real_nccl_gets_its_calls(host):
    script = host.script(f"""
        import ctypes
        nccl = ctypes.CDLL("{NVIDIA[13]}/nccl/lib/libnccl.so.2")
        print(nccl.ncclGroupStart(), nccl.ncclGroupEnd(), nccl.ncclGroupEnd())
        print(nccl.ncclBcast(None, 1, 7, 0, None, None))
    """)
    assert host.run(PYTHON, script, machine=None).stdout == host.run(PYTHON, script, machine=None, preload=None).stdout
    assert [event["result"] for event in host.events("--kind", "group-end,collective")] == [0, 5, 4]


def compile_check(source, folders):
    includes = [f"-I{folder}" for folder in [ROOT, *folders]]
    subprocess.run(
        ["c++", "-std=c++20", "-fsyntax-only", "-w", *includes, "-xc++", "-"], input=source, text=True, check=True
    )


TABLE = (ROOT / "shim/api/table.def").read_text()
SIGNATURES = """
#define __CUDA_RUNTIME_H__
#include <cuda.h>
#include <nccl.h>
#include "shim/base/signatures.hpp"
using namespace gputrace::shim;
"""
CUDA13_HEADERS = [NVIDIA[13] / "cu13/include", NVIDIA[13] / "nccl/include"]


def same_types(rows):
    return "".join(f'static_assert(std::is_same_v<{kind}, decltype({name})>, "{name}");\n' for name, kind in rows)


@pytest.mark.parametrize(("major", "majors"), [(12, "k12|kUpTo12|kFrom12"), (13, "k13|kFrom12")])
def test_the_types_that_the_table_spells_out_match_the_runtimes_headers(major, majors):
    rows = re.findall(rf"^RUNTIME_IN\((?:{majors}), (\w+), (.+?), \(", TABLE, re.MULTILINE)
    folders = [NVIDIA[12] / f"cuda_{part}/include" for part in ("runtime", "nvcc", "cccl")] if major == 12 else []
    # It is newer than these headers.
    rows = [row for row in rows if row[0] != "cudaMemcpyWithAttributesAsync"]
    assert len(rows) > 8
    compile_check(f"#include <cuda_runtime_api.h>\n{SIGNATURES}{same_types(rows)}", folders + CUDA13_HEADERS)


@pytest.mark.large
def test_the_types_that_the_table_spells_out_match_the_newest_nccl():
    rows = re.findall(r"^NCCL_NEWER\((\w+), (.+?), \(", TABLE, re.MULTILINE)
    folders = [CACHE / "newest_nccl/packages/nvidia/nccl/include", *CUDA13_HEADERS]
    assert len(rows) > 8
    compile_check(f"#include <cuda_runtime_api.h>\n{SIGNATURES}{same_types(rows)}", folders)


def test_the_shim_needs_only_glibc_2_28():
    details = subprocess.check_output(["objdump", "-p", SHIM], text=True)
    assert set(re.findall(r"NEEDED +(\S+)", details)) <= {
        "libc.so.6",
        "libdl.so.2",
        "libpthread.so.0",
        "ld-linux-x86-64.so.2",
    }
    assert max(int(minor) for minor in re.findall(r" GLIBC_2\.(\d+)", details)) <= 28


@pytest.mark.matrix
def test_the_shim_records_under_glibc_2_28(host):
    libraries = CACHE / "glibc2.28/x86_64-conda-linux-gnu/sysroot/lib64"
    python = CACHE / "python3.12"
    search = f"{libraries}:{python}/lib:{REAL_RUNTIMES[12].parent}"
    script = host.script("import ctypes\nassert ctypes.CDLL('libcudart.so.12').cudaSetDevice(0) == 0")
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", search, python / "bin/python", script]
    host.diagnose(*command, machine=None, preload=None, LD_PRELOAD=SHIM, status=1).first("driver-too-old", line=2)
