"""Source lines of native code, from each compiler's debug information."""

import subprocess

import pytest
from harness import PYTHON, marked_line

LIBRARY = """
extern "C" int cudaMalloc(void**, unsigned long);
namespace model {
__attribute__((always_inline)) inline int reserve(void** memory) {
  return cudaMalloc(memory, 1UL << 50) * 2;  // at: call
}
__attribute__((noinline)) int load() {
  void* memory = nullptr;
  return reserve(&memory) + 1;  // at: inlined
}
}
extern "C" int start() { return model::load() + 1; }
"""


@pytest.mark.parametrize("optimisation", ["-O0", "-O2"])
@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=pytest.mark.matrix)])
def test_a_call_and_the_line_that_it_was_inlined_at(host, compiler, optimisation):
    source = host.script(LIBRARY, "model.cpp")
    # Clang writes no table of address ranges, so its object lies between two that are listed in one.
    for name in ("before", "after"):
        host.script(f"int {name}() {{ return 1; }}", f"{name}.cpp")
    for tool, name in [("g++", "before"), (compiler, "model"), ("g++", "after")]:
        subprocess.run([tool, "-g", optimisation, "-fPIC", "-c", f"{name}.cpp"], cwd=host.folder, check=True)
    script = host.script("""
        import ctypes, sys
        ctypes.CDLL("libcudart.so.13", ctypes.RTLD_GLOBAL)
        sys.exit(ctypes.CDLL("./libmodel.so").start())
    """)
    for objects in (["model.o"], ["before.o", "model.o", "after.o"]):
        subprocess.run(["g++", "-shared", "-Wl,--build-id", *objects, "-o", "libmodel.so"], cwd=host.folder, check=True)
        host.run(PYTHON, script)
        (failed,) = host.report("--stack").of_rule("out-of-memory")
        lines = [frame["line"] for frame in failed["stack"] if frame["file"] == str(source)]
        assert lines[:2] == [marked_line(source, "at: call"), marked_line(source, "at: inlined")]
