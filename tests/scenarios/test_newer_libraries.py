"""Calls and versions that the simulated host lacks, through a library that only accepts them."""

import subprocess

import pytest
from harness import CACHE, PYTHON, SHIM

LIBRARY = """
typedef struct { char bytes[128]; } Id;
static char handles[2];
int ncclGetVersion(int* version) { *version = VERSION; return 0; }
int ncclGetUniqueId(Id* id) { id->bytes[0] = 1; return 0; }
int ncclCommInitRank(void** out, int size, Id id, int rank) { *out = handles; return RESULT; }
int ncclCommGrow(void* parent, int size, Id* id, int rank, void** out, void* config) { *out = handles + 1; return 0; }
int ncclAllReduceConfig(void* in, void* out, long count, int type, int op, void* comm, void* stream, void* config) {
  return 0;
}
"""


def build(host, name, version=23207, result=0):
    command = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", f"-DRESULT={result}", "-xc", "-", "-o", name]
    subprocess.run(command, input=LIBRARY, text=True, cwd=host.folder, check=True)


def run_ranks(host, size, text):
    script = host.script(
        "import ctypes, os\nfrom ctypes import byref, c_void_p\nRANK = int(os.environ['RANK'])\n" + text
    )
    for rank in range(size):
        host.run(PYTHON, script, machine=None, RANK=rank, WORLD_SIZE=size, GPUTRACE_RUN_ID="job")
    return host.report()


JOIN = """
class Id(ctypes.Structure): _fields_ = [("bytes", ctypes.c_char * 128)]
old, new = c_void_p(), c_void_p()
"""


def test_old_and_new_members_of_a_grown_communicator_are_joined(host):
    build(host, "libnccl.so.2")
    text = """
nccl = ctypes.CDLL("./libnccl.so.2")
if RANK < 2: nccl.ncclCommInitRank(byref(old), 2, Id(b"first"), RANK)
nccl.ncclCommGrow(old, 3, None if RANK == 1 else byref(Id(b"second")), 2 if RANK == 2 else -1, byref(new), None)
nccl.ncclAllReduceConfig(None, None, ctypes.c_long(11 if RANK == 2 else 10), 7, 0, new, None, None)
"""
    run_ranks(host, 3, JOIN + text).first("collective-mismatch", "ranks 0-1", culprits=[2])


def test_ranks_on_different_nccl_versions(host):
    build(host, "libnccl.so.2", result=5)
    build(host, "libnccl.so.2.old", version=22105, result=5)
    text = """
nccl = ctypes.CDLL("./libnccl.so.2.old" if RANK == 1 else "./libnccl.so.2")
raise SystemExit(nccl.ncclCommInitRank(byref(old), 3, Id(b"first"), RANK))
"""
    run_ranks(host, 3, JOIN + text).first("library-conflict", "2.21.5", "2.32.7", culprits=[1])


def test_a_call_that_cannot_be_wrapped_passes_through_and_is_a_gap(host):
    for copy in range(4):
        build(host, f"libcopy{copy}.so")
    text = "for copy in range(4): assert ctypes.CDLL(f'./libcopy{copy}.so').ncclGetUniqueId(byref(old)) == 0"
    report = run_ranks(host, 1, JOIN + text)
    assert (report.gaps, report["processes"][0]["exit_code"]) == (["untraced-calls"], 0)


FUTURE_DRIVER = """
static int sum(int a, int b, int c, int d, int e, int f, int g, float h) { return a + b + c + d + e + f + g + h; }
int cuGetProcAddress_v2(const char* name, void** out, int version, long flags, int* status) { *out = sum; return 0; }
int cuInit(int flags) { return 0; }
"""


@pytest.mark.parametrize("is_called", [False, True])
def test_an_unknown_entry_point_is_a_gap_only_once_it_is_called(host, is_called):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libcuda.so.1"],
        input=FUTURE_DRIVER,
        text=True,
        cwd=host.folder,
        check=True,
    )
    text = f"""
driver = ctypes.CDLL("./libcuda.so.1")
driver.cuInit(0), driver.cuGetProcAddress_v2(b"cuLaunchInTheFuture", byref(old), 13090, 0, None)
launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int] * 7, ctypes.c_float)(old.value)
assert not {is_called} or launch(1, 2, 4, 8, 16, 32, 64, 128) == 255
"""
    report = run_ranks(host, 1, JOIN + text)
    assert (report["processes"][0]["exit_code"], "untraced-calls" in report.gaps) == (0, is_called)


def test_a_missing_symbol_is_laid_to_its_own_library_and_to_whoever_loaded_that(host):
    def link(name, source, *libraries):
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-xnone",
            "-o",
            name,
            "-L.",
            *libraries,
            "-Wl,-z,now,-rpath,$ORIGIN",
        ]
        subprocess.run(command, input=source, text=True, cwd=host.folder, check=True)

    build(host, "libcudart.so.12")
    link("libcublasLt.so.12", "void cublasLtCreate(void) {}", "-Wl,-soname,libcublasLt.so.12")
    link("libother.so", "void cublasLtCreate(void); void f(void) { cublasLtCreate(); }", "-l:libcublasLt.so.12")
    link("libframework.so", "void cublasLtNew(void); void f(void) { cublasLtNew(); }")
    text = "for name in ('cudart.so.12', 'other.so', 'framework.so'): ctypes.CDLL(f'./lib{name}')"
    run_ranks(host, 1, text).first(
        "library-conflict", "libcublasLt.so.12 lacks cublasLtNew", "first loaded for ", "/libother.so"
    )


@pytest.mark.large
def test_pytorch_over_an_older_nccl(host):
    older = CACHE / "cuda13/packages/nvidia/nccl/lib/libnccl.so.2"
    report = host.diagnose(CACHE / "torch13/bin/python", "-c", "import torch", machine=None, preload=f"{SHIM}:{older}")
    report.first("library-conflict", "libnccl.so.2 lacks", "LD_PRELOAD names it")
