"""Calls and versions that the simulated host lacks, through a library that only accepts them."""

import subprocess

from harness import PYTHON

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
