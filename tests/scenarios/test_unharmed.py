"""The job does and sees the same with and without the shim."""

import ctypes.util
import os
import re

import pytest
from harness import CACHE, PROGRAMS, PYTHON, SHIM

AWKWARD = PROGRAMS / "awkward"
JEMALLOC = ctypes.util.find_library("jemalloc")


def outcome(result):
    return result.returncode, result.stdout, result.stderr


def compare(host, *command, others=None, **options):
    """Runs it both ways, and returns what it printed."""
    plain = host.run(*command, **options | {"preload": others})
    assert outcome(host.run(*command, **options)) == outcome(plain)
    return plain


WITHOUT_CUDA = {
    "bash": """trap 'echo caught' USR1; kill -USR1 $$; (exit 3); echo $?
        yes | head -1; echo ${PIPESTATUS[@]}; trap; exit 5""",
    "dash": "dash -c 'export CUDA_VISIBLE_DEVICES=1; sleep 99 & kill -9 $!; wait $!; echo $?' 2>/dev/null",
    "zsh": "zsh -fc 'zmodload zsh/mathfunc; echo $((sqrt(4))); export CUDA_DEVICE_ORDER=x; sleep 99 & kill $!; wait'",
    "signals": "grep -E '^(Sig(Blk|Ign|Cgt)|Threads)' /proc/self/status; ls /proc/self/fd",
    "coreutils": """seq 200000 | sort -r --parallel=2 | md5sum; timeout 0.01 sleep 99; echo $?
        env CUDA_VISIBLE_DEVICES=3 printenv CUDA_VISIBLE_DEVICES; cp absent x; seq 3 | xargs -n1 false; echo $?""",
    "git": """export GIT_{AUTHOR,COMMITTER}_{NAME=a,EMAIL=a@localhost,DATE='@0 +0000'} GIT_CONFIG_GLOBAL=/dev/null
        git init -qb main . && seq 9 >a && git add a && git commit -m a && git gc -q && git clone -q . b
        git -C b log --stat; git checkout absent""",
    "compilers": """echo 'int main() { try { throw 7; } catch (int n) { return n; } }' >a.cpp
        g++ -O2 -flto a.cpp && ./a.out; echo $?; echo 'int x = y;' | gcc -xc -c -""",
}


def compare_script(host, script):
    plain = compare(host, "bash", "-c", f"rm -rf work; mkdir work; cd work; {script}", machine=None)
    assert "not found" not in plain.stderr
    assert list(host.folder.rglob("*trace*.bin")) == []
    return plain


@pytest.mark.parametrize("name", WITHOUT_CUDA)
def test_programs_without_cuda(host, name):
    assert compare_script(host, WITHOUT_CUDA[name]).stdout


GO = """
    package main

    // #include <stdlib.h>
    // #include <signal.h>
    import "C"
    import ("fmt"; "os"; "os/exec"; "runtime")

    func main() {
        os.Setenv("CUDA_VISIBLE_DEVICES", "1")
        done := make(chan error)
        for i := 0; i < 8; i++ {
            go func() {
                child := exec.Command("sleep", "99")
                child.Start()
                C.kill(C.int(child.Process.Pid), 9)
                runtime.GC()
                done <- child.Wait()
            }()
        }
        for i := 0; i < 8; i++ { fmt.Println(<-done) }
        defer func() { fmt.Println(recover()); C.exit(6) }()
        var missing *int
        fmt.Println(*missing)
    }
"""

JAVA = """
    public class Main {
        static int deep(int n) { return deep(n + 1) + 1; }
        public static void main(String[] arguments) throws Exception {
            Process child = new ProcessBuilder("sleep", "99").start();
            child.destroyForcibly();
            System.out.println(child.waitFor());
            try { deep(0); } catch (StackOverflowError error) { System.out.println("overflow"); }
            try { arguments = null; int n = arguments.length; } catch (NullPointerException error) { System.exit(6); }
        }
    }
"""


@pytest.mark.matrix
def test_go(host):
    host.script(GO, "main.go")
    caches = {"GOCACHE": host.folder / "cache", "GOPATH": host.folder / "go", "CGO_ENABLED": 1}
    host.run("go", "build", "main.go", machine=None, status=0, **caches)
    plain = compare_script(host, "../main")
    assert (plain.returncode, plain.stdout.count("signal: killed")) == (6, 8)


@pytest.mark.matrix
def test_java(host):
    host.script(JAVA, "Main.java")
    host.run("javac", "Main.java", machine=None, status=0)
    assert outcome(compare_script(host, "java -cp .. Main")) == (6, "137\noverflow\n", "")


@pytest.mark.parametrize(
    "scenario",
    [
        "plain",
        "fork-from-threads",
        "fork-then-cuda",
        "vfork",
        "exec",
        "descriptors",
        "chdir",
        "short-threads",
        "exit-handlers",
        "local",
        "global",
        "deepbind",
        "capture",
        "cancellation",
        "file-locks",
        "small-stacks",
        "remove-trace",
    ],
)
def test_awkward_jobs(host, scenario):
    plain = compare(host, AWKWARD, scenario, GPUTRACE_BUFFER="1M")
    assert plain.returncode == (4 if scenario == "cancellation" else 0)
    assert "KiB: 0" not in plain.stdout
    if scenario == "remove-trace":
        assert [(trace.stat().st_size, trace.stat().st_mode & 0o777) for trace in host.traces()] == [(0, 0o600)]
    else:
        report = host.report(".")
        assert sum(process["launches"] for process in report["processes"]) > 0
        assert "damaged" not in report.gaps


def test_a_process_that_execs_is_not_taken_for_a_killed_one(host):
    host.diagnose(AWKWARD, "exec", status=0).assert_silent()


def test_file_locks_when_traces_have_any_name(host):
    assert compare(host, AWKWARD, "file-locks", GPUTRACE_OUTPUT="%p.bin").stdout.count("is locked: 1") == 2


@pytest.mark.parametrize(
    "scenario", ["plain", "fork-then-cuda", "exec", "descriptors", "cancellation", "adopt-orphans", "small-stacks"]
)
def test_the_job_does_not_notice_its_copier(host, network, scenario):
    command = [AWKWARD, scenario]
    plain, traced = host.run(*command, preload=None), host.run(*command, **network.options)
    assert outcome(traced) == outcome(plain)
    host.wait_until(network.copies)


@pytest.mark.parametrize(
    "other", [JEMALLOC, PROGRAMS / "libearly.so", PROGRAMS / "libnext_user.so"], ids=["jemalloc", "early", "next"]
)
@pytest.mark.parametrize("order", ["{shim}:{other}", "{other}:{shim}"])
def test_another_preload_on_either_side(host, other, order):
    for command in ([AWKWARD, "exit-handlers"], [PROGRAMS / "faults_shared", "healthy"]):
        plain = compare(host, *command, others=other, preload=order.format(shim=SHIM, other=other))
        assert (plain.returncode, plain.stderr) == (0, "")
    sizes = [event["bytes"] for event in host.events("--kind", "allocate")]
    assert (sizes[0], sizes[-1]) == ((11, 12) if "early" in str(other) else (4096, 4096))


@pytest.mark.parametrize(
    ("preparation", "words"),
    [
        ("mount -t tmpfs -o ro none out", "Read-only file system"),
        ("mount -t tmpfs -o size=64k none out", "No space left on device"),
        ("mount -t tmpfs -o nr_inodes=1 none out", "No space left on device"),
        ("rmdir out; touch out", "Not a directory"),
        ("rmdir out; ln -s absent out", "No such file or directory"),
        ("ulimit -f 30000", "file size limit"),
    ],
)
def test_a_trace_that_cannot_be_made_costs_one_line(host, preparation, words):
    job = f"rm -rf out; mkdir out; {preparation}; {AWKWARD} plain; ls -A out/ 2>&1"
    command = ["unshare", "-rm", "bash", "-c", job]
    plain, traced = (host.run(*command, preload=preload, GPUTRACE_OUTPUT="out/") for preload in (None, SHIM))
    assert (traced.returncode, traced.stdout) == (plain.returncode, plain.stdout)
    assert "plain: failed 101, errno 77" in plain.stdout
    (line,) = traced.stderr.splitlines()
    assert words in line


def test_a_disk_that_fills_later_does_not_stop_the_recording(host):
    script = host.script("""
        from gpu import *
        allocate(1)
        os.system("cat /dev/zero >out/filler 2>/dev/null")
        for size in range(2, 5000):
            cudart.cudaFree(allocate(size))
    """)
    job = f"mkdir out; mount -t tmpfs -o size=4m none out; {PYTHON} {script} && cp out/trace.bin ."
    result = host.run("unshare", "-rm", "bash", "-c", job, GPUTRACE_OUTPUT="out/", GPUTRACE_BUFFER="1M")
    assert outcome(result) == (0, "", "")
    assert host.events("--kind", "allocate")[-1]["bytes"] == 4999


def test_a_missing_folder_is_made(host):
    compare(host, AWKWARD, "plain", GPUTRACE_OUTPUT="a/b/c/")
    assert host.report("a/b/c")["processes"][0]["launches"] == 2


def test_the_one_line_raises_no_sigpipe(host):
    script = host.script(f"""
        import os, signal
        reading, writing = os.pipe()
        os.close(reading), os.dup2(writing, 2), signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execl("{AWKWARD}", "awkward", "plain")
    """)
    assert compare(host, PYTHON, script, GPUTRACE_OUTPUT="/proc/absent/").returncode == 0


ODD_EXCEPTIONS = """
    import gpu, sys, traceback, types
    gpu.allocate()
    class cell(float): pass
    class int:
        def __index__(self): return print("the job's code ran") or 1
    def fail(odd=cell(1.5), number=int(), shared=1):
        keep = lambda: shared
        raise ValueError
    def caught(function):
        try: function()
        except Exception as error: return error
    def stripped_cause():
        raise KeyError from caught(fail).with_traceback(None)
    def cleared_cause():
        error = caught(fail)
        traceback.clear_frames(error.__traceback__)
        raise KeyError from error
    def own_cause():
        error = caught(fail)
        raise error from error
    def generator(value=3):
        yield
        fail()
    def made_up():
        raise KeyError().with_traceback(types.TracebackType(None, sys._getframe(), -1, 7))
    for function in (stripped_cause, cleared_cause, own_cause, lambda: list(generator()), made_up, fail):
        for strip in (False, True):
            try:
                function()
            except Exception as error:
                entries = error.__traceback__
                if strip:
                    error.__traceback__ = None
                print(len(traceback.format_tb(entries)))
                traceback.clear_frames(entries)
    stripped_cause()
"""


@pytest.mark.parametrize("minor", [None, *(pytest.param(minor, marks=pytest.mark.matrix) for minor in range(9, 15))])
def test_odd_exceptions_and_frames(host, minor):
    plain = compare(host, CACHE / f"python3.{minor}/bin/python" if minor else PYTHON, host.script(ODD_EXCEPTIONS))
    assert (plain.returncode, len(plain.stdout.splitlines())) == (1, 12)
    host.report().first("unexplained-failure", "KeyError")


def test_a_traceback_that_is_read_after_python_has_dropped_its_modules(host):
    script = host.script("""
        import gpu, os
        class Late:
            def fail(self):
                return 1 / 0
            def __del__(self, write=os.write, error=ZeroDivisionError):
                try:
                    self.fail()
                except error as caught:
                    caught.__traceback__.tb_next.tb_frame
                write(1, b"late")
        gpu.allocate()
        os.register_at_fork(before=Late().fail)
    """)
    assert outcome(compare(host, PYTHON, script)) == (0, "late", "")


@pytest.mark.large
def test_an_interrupt_is_not_lost_while_tensors_are_read(host):
    """No bytecode runs between the signal and the reading of the traceback, so Python has yet to handle it."""
    script = host.script("""
        import ctypes, functools, signal, torch
        def fail(tensor):
            raise ValueError
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ctypes.CDLL("libcudart.so.13").cudaSetDevice(0)
        try:
            fail(torch.zeros(3))
        except ValueError as error:
            steps = [functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT.value)]
            steps += [functools.partial(getattr, error.__traceback__.tb_next, "tb_frame")]
            try:
                (lambda: list(map(functools.partial.__call__, steps)))()
                for _ in range(1000):
                    pass
            except KeyboardInterrupt:
                print("interrupted")
    """)
    assert host.run(CACHE / "torch13/bin/python", script, status=0).stdout == "interrupted\n"
    assert b"float32" in (host.folder / "trace.bin").read_bytes()


# Modules that pass in seconds and do not depend on timing. TEST_CPYTHON_MODULES names others.
CPYTHON_MODULES = os.environ.get(
    "TEST_CPYTHON_MODULES",
    "test_audit test_traceback test_exceptions test_frame test_generators test_raise test_ctypes test_thread "
    "test_fork1 test_popen test_atexit test_code",
).split()
CPYTHON_RUNNER = """
    import ctypes, sys, unittest
    import test.support
    test.support.use_resources, test.support.verbose = [], 0
    if __name__ == "__main__":
        assert ctypes.CDLL("libcudart.so.13").cudaSetDevice(0) == 0
        with open(sys.argv[1], "w") as log:
            suite = unittest.defaultTestLoader.loadTestsFromNames([f"test.{name}" for name in sys.argv[2:]])
            result = unittest.TextTestRunner(log).run(suite)
            print("\\nRESULT", result.testsRun, len(result.skipped), file=log)
            print(*sorted(f"RESULT {case.id()}" for case, _ in result.failures + result.errors), sep="\\n", file=log)
"""


@pytest.mark.matrix
def test_cpythons_own_tests_while_recording(host):
    runner = host.script(CPYTHON_RUNNER)
    results = []
    # With a rank, the audit hook is in every interpreter from its start.
    for preload in (None, SHIM):
        variables = {"RANK": 0, "GPUTRACE_BUFFER": "1M", "GPUTRACE_OUTPUT": f"{host.folder}/traces/"}
        host.run("/usr/bin/python3", runner, "log", *CPYTHON_MODULES, preload=preload, status=0, **variables)
        results.append(re.findall("^RESULT (.*)", (host.folder / "log").read_text(), re.MULTILINE))
    assert results[1] == results[0]
    assert int(results[0][0].split()[0]) > 20 * len(results[0])
    assert host.events("--kind", "exception", "traces")
