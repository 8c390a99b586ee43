"""What `gputrace run` can start, and what it says of a job that leaves no trace."""

import pytest
from harness import GPUTRACE, PROGRAMS, SHIM

SOURCE = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <sys/wait.h>
    #include <unistd.h>
    extern "C" int allocate(), fail();
    int main(int count, char**) {
      printf("%d %d\\n", allocate(), fail());
      fflush(stdout);
      try { throw 1; } catch (int) {}
      if (fork() == 0) _exit(0);
      wait(nullptr);
      char* volatile memory = static_cast<char*>(malloc(1));
      free(memory);
      return count > 1 ? *memory : 0;
    }
"""
COMPILERS = [
    "g++ -fsanitize=address",
    "g++ -fsanitize=address -static-libasan",
    "g++ -fsanitize=thread",
    "g++ -fsanitize=leak,undefined",
    *(
        pytest.param(f"clang++ -fsanitize={kind}", marks=pytest.mark.matrix)
        for kind in ("address", "address -shared-libasan", "thread", "memory", "leak", "undefined")
    ),
]
FAULTS = PROGRAMS / "faults_shared"


def build(host, compiler):
    words = [*compiler.split(), host.script(SOURCE, "job.cpp"), PROGRAMS / "libclient13.so", "-o", "job"]
    if "-shared-libasan" in compiler:
        words.append("-Wl,-rpath," + host.run("clang", "-print-runtime-dir", preload=None).stdout.strip())
    host.run(*words, machine=None, preload=None, status=0)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_sanitized_program_runs_and_is_recorded(host, compiler):
    build(host, compiler)
    # With the simulator's audit library, the loader has no room for ThreadSanitizer's thread-local storage.
    on_host = ["env", "-u", "LD_AUDIT"]
    bare = host.run(*on_host, "./job", preload=None, status=0)
    for launcher in [], ["sh", "-c", "$0; exit $?"]:
        result = host.run(*on_host, GPUTRACE, "run", *launcher, "./job", preload=None, status=0)
        assert result.stdout == bare.stdout
        assert "Sanitizer" not in result.stderr
        assert host.events("--kind", "allocate")


def test_address_sanitizer_still_finds_faults_and_heeds_its_options(host):
    build(host, "g++ -fsanitize=address")
    result = host.run(GPUTRACE, "run", "./job", "misuse", preload=None, status=42, ASAN_OPTIONS="exitcode=42")
    assert "heap-use-after-free" in result.stderr


def test_a_bare_preload_starts_a_sanitized_program_in_the_documented_ways(host):
    build(host, "g++ -fsanitize=address")
    runtime = host.run("g++", "-print-file-name=libasan.so", preload=None).stdout.strip()
    host.run("./job", status=0, ASAN_OPTIONS="verify_asan_link_order=0")
    host.run("./job", status=0, preload=f"{runtime}:{SHIM}")


def test_a_folder_that_takes_no_trace_is_named(host):
    (host.folder / "file").touch()
    errors = host.run(GPUTRACE, "run", FAULTS, "other-gpu", preload=None, status=1, GPUTRACE_OUTPUT="file/x/").stderr
    assert errors.splitlines()[-1].startswith("gputrace: the command left no trace, and none can be written in file/x")


def test_a_job_that_could_not_record_is_not_said_to_have_made_no_call(host):
    limited = ["prlimit", "--fsize=60000", PROGRAMS / "helper", "ask", 1]
    errors = host.run(GPUTRACE, "run", *limited, preload=None, status=1, GPUTRACE_OUTPUT="new/folder/").stderr
    assert "not recording" in errors
    assert "or it could not record" in errors.splitlines()[-1]
