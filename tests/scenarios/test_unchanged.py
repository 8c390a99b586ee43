"""The shim changes nothing for the job: not what loads, how long it waits, its limits or the driver's log."""

import subprocess

import pytest
from harness import BUILD, PROGRAMS, PYTHON, marked_line


def library(host, name, source, *options):
    path = host.script(source, name=f"{name}.c")
    subprocess.run(["gcc", "-shared", "-fPIC", path, "-o", host.folder / name, *options], check=True)
    return host.folder / name


def old_nccl_and_its_user(host, declaration):
    old = library(host, "libnccl_old.so", "int ncclGetVersion(int* version) { *version = 21803; return 0; }")
    source = f"""
        int ncclGetVersion(int*);
        {declaration} int ncclCommRevoke(void*, int);
        int has_revoke(void) {{ return ncclCommRevoke != 0; }}
        int revoke_it(int* version) {{ return ncclGetVersion(version) + ncclCommRevoke(0, 0); }}
    """
    return library(host, "libframework.so", source, "-Wl,--no-as-needed", old)


def test_a_load_that_only_the_shim_makes_possible_is_reported(host):
    framework = old_nccl_and_its_user(host, "")
    script = host.script(f"import ctypes\nctypes.CDLL('{framework}').revoke_it(ctypes.byref(ctypes.c_int()))  # load")
    assert "undefined symbol: ncclCommRevoke" in host.run(PYTHON, script, preload=None, status=1).stderr
    assert "libframework.so: undefined symbol: ncclCommRevoke" in host.run(PYTHON, script).stderr
    host.report().first("library-conflict", "libframework.so needs ncclCommRevoke", line=marked_line(script, "# load"))


def test_a_weak_import_of_what_only_the_shim_has_stays_null(host):
    framework = old_nccl_and_its_user(host, "__attribute__((weak))")
    script = host.script(f"import ctypes\nprint(ctypes.CDLL('{framework}').has_revoke())")
    for options in ({"preload": None}, {}):
        result = host.run(PYTHON, script, status=0, **options)
        assert (result.stdout, result.stderr) == ("0\n", "")


def test_an_import_that_a_library_does_define_raises_nothing(host):
    source = "int ncclCommRevoke(void*, int);\nint revoke_it(void) { return ncclCommRevoke(0, 0); }"
    framework = library(host, "libframework.so", source, BUILD / "simulator/libnccl.so.2")
    script = host.script(f"import ctypes\nctypes.CDLL('{framework}').has = 1\nimport gpu\ngpu.allocate()")
    assert host.run(PYTHON, script, status=0).stderr == ""
    host.report().assert_silent()


@pytest.mark.parametrize(("setting", "words"), [("1", "did not answer"), ("off", "was switched off")])
def test_nvml_that_never_answers_holds_up_no_job(host, setting, words):
    source = """
        #include <fcntl.h>
        #include <unistd.h>
        int nvmlInit_v2(void) {
          creat("asked", 0600);
          for (;;) pause();
        }
        int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
    """
    sick = library(host, "libsick.so", source, "-Wl,-soname,libnvidia-ml.so.1,--no-as-needed")
    script = host.script(f"import ctypes\nctypes.CDLL('{sick}')\nimport gpu\ngpu.allocate()")
    report = host.diagnose(PYTHON, script, GPUTRACE_NVML=setting, status=0)
    report.assert_silent()
    assert (host.folder / "asked").exists() == (setting == "1")
    assert any(f"NVML {words}" in gap["message"] for gap in report["gaps"])


def test_the_drivers_log_holds_only_the_jobs_own_errors(host):
    script = host.script("""
        from gpu import *
        driver, messages = ctypes.CDLL("libcuda.so.1"), []
        form = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_int, ctypes.c_char_p, c_size_t)
        listener = form(lambda data, level, message, size: messages.append(message))
        check(driver.cuLogsRegisterCallback(listener, None, byref(c_void_p())))
        cudart.cudaRuntimeGetVersion(byref(ctypes.c_int()))
        x = allocate()
        extension().scale_into(x, x), cudart.cudaDeviceSynchronize(), cudart.cudaMalloc(byref(x), c_size_t(1 << 50))
        print(messages)
    """)
    plain = host.run(PYTHON, script, machine="--driver 13020", preload=None, status=0).stdout
    assert host.run(PYTHON, script, machine="--driver 13020", status=0).stdout == plain != "[]\n"
    (launch,) = host.events("--kind", "launch")
    assert len(launch["operands"]) == 2


def test_routine_messages_of_the_driver_push_out_no_exception(host):
    script = host.script("""
        import traceback
        from gpu import *
        allocate()
        try:
            raise ValueError("early")
        except ValueError:
            traceback.format_exc()
        for _ in range(5000):
            cudart.cudaFree(c_void_p(8))
    """)
    assert "overwritten-exceptions" not in host.diagnose(PYTHON, script, GPUTRACE_BUFFER="256K", status=0).gaps


@pytest.mark.parametrize("command", ["/bin/true", f"{PROGRAMS}/helper ask 0"])
def test_a_process_that_does_no_gpu_work_fits_a_small_data_limit(host, command):
    assert host.run("bash", "-c", f"ulimit -d 8000 && exec {command}", status=0).stderr == ""
