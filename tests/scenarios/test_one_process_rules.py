"""Each one-process rule on programs built by nvcc, beside the healthy programs that resemble its fault."""

import pytest
from harness import BUSY_HOST, PROGRAMS, PYTHON, SOURCES, marked_line

TWO = "--gpu A100:80:32:2"


def at(mark):
    return marked_line(SOURCES / "faults.cu", f"at: {mark}")


@pytest.fixture(params=["faults_shared", "faults_static"])
def program(request):
    return PROGRAMS / request.param


HEALTHY = ["healthy", "unchecked", "probe", "peer", "shared-memory", "host-pointer", "stale-bytes", "reused-address"]
HEALTHY += ["own-stream", "wait-across", "early-mask", "child-mask", "retry", "two-kernels", "fall-back"]


@pytest.mark.parametrize("scenario", HEALTHY)
def test_healthy_look_alikes_are_silent(host, program, scenario):
    host.diagnose(program, scenario, status=0).assert_silent()


@pytest.mark.parametrize(("sm", "direction", "words"), [(75, "older", "too old"), (120, "newer", "too new")])
def test_no_kernel_image(host, program, sm, direction, words):
    report = host.diagnose(program, "healthy", machine=f"--gpu Card:{sm}:8")
    finding = report.first("no-kernel-image", program.name, words, "holds sm_80", f"code=sm_{sm}", line=at("healthy"))
    assert finding["data"]["direction"] == direction
    assert finding["culprits"][0]["gpu_uuid"] == report["processes"][0]["devices"][0]["uuid"]


def test_a_launch_that_nobody_checked_is_found_although_the_job_exits_0(host):
    report = host.diagnose(PROGRAMS / "faults_shared", "unchecked", machine="--gpu H100:90:80", status=0)
    report.first("no-kernel-image", "never ran", line=at("unchecked"))


@pytest.mark.parametrize(("scenario", "sm"), [("probe", 90), ("healthy", 89)])
def test_a_handled_probe_and_a_later_minor_version_are_fine(host, program, scenario, sm):
    host.diagnose(program, scenario, machine=f"--gpu Card:{sm}:8", status=0).assert_silent()


PTX_JOB = "from gpu import *\nx = allocate()\ncheck(extension('extension_ptx').scale_into(x, x))"


def test_jit_fallback_is_a_note(host):
    report = host.diagnose(PYTHON, host.script(PTX_JOB), status=0)
    report.assert_silent()
    assert report.of_rule("jit-fallback")[0]["data"]["ptx"] == "compute_75"
    assert not host.diagnose(PROGRAMS / "faults_shared", "healthy").of_rule("jit-fallback")


@pytest.mark.parametrize(("version", "fails"), [("8.8", True), ("8.4", False)])
def test_ptx_too_new(host, version, fails):
    script = host.script(f"""
        import ctypes, sys
        driver, out = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(out), 0), driver.cuCtxSetCurrent(out)
        ptx = b".version {version}\\n.target sm_80\\n.address_size 64\\n.visible .entry k() {{ ret; }}\\n"
        sys.exit(driver.cuModuleLoadData(ctypes.byref(out), ptx))
    """)
    report = host.diagnose(PYTHON, script, machine="--driver 12040")
    if fails:
        report.first("ptx-too-new", "PTX 8.8 (CUDA 12.9)", "CUDA 12.4", "575", line=6)
    else:
        report.assert_silent()


def test_driver_too_old(host):
    host.diagnose(PROGRAMS / "faults_shared", "healthy", machine="--driver 12040").first(
        "driver-too-old", "12.4", "580"
    )


def test_driver_too_old_when_the_job_falls_back_to_the_cpu(host, program):
    report = host.diagnose(program, "fall-back", machine="--driver 12040", status=0)
    report.first("driver-too-old", "went on without a GPU", severity="warning")


def test_a_machine_without_a_driver_is_only_a_note_if_the_job_copes(host):
    report = host.diagnose(PROGRAMS / "faults_shared", "fall-back", machine="--driver none", status=0)
    report.first("driver-too-old", "no NVIDIA driver", severity="note")


@pytest.mark.parametrize("machine", ["", "--private-runtime"])
def test_argument_on_another_gpu(host, program, machine):
    report = host.diagnose(program, "other-gpu", machine=machine)
    finding = report.first("wrong-device-operand", "scale runs on cuda:0", "float const*", line=at("other-gpu"))
    assert finding["data"] == {"kernel": "scale", "argument": 2, "device": "cuda:0", "operand_device": "cuda:1"}


def test_struct_whose_operands_all_live_elsewhere(host, program):
    host.diagnose(program, "all-elsewhere").first("wrong-device-operand", "cudaSetDevice(1)", line=at("all-elsewhere"))


def test_host_pointer_counts_only_with_a_fault_and_without_hmm(host, program):
    fault = "--kernel scale:illegal-address"
    host.diagnose(program, "host-pointer", machine=fault).first("wrong-device-operand", "CPU", line=at("host-pointer"))
    host.diagnose(program, "host-pointer", machine=f"{fault} --hmm").first("delayed-error")


def test_stale_bytes_are_not_blamed_for_an_unrelated_fault(host, program):
    host.diagnose(program, "stale-bytes", machine="--kernel scale:illegal-address").first("delayed-error")


def test_copy_in_the_wrong_direction(host):
    script = host.script("""
        from gpu import *
        first, second = ctypes.create_string_buffer(64), allocate()
        check(ctypes.CDLL("libcuda.so.1").cuMemcpyHtoD_v2(first, second, c_size_t(64)))
    """)
    host.diagnose(PYTHON, script).first("wrong-device-operand", "destination", "CPU memory", line=4)


@pytest.mark.parametrize("scenario", ["other-stream", "other-event"])
def test_wrong_device_stream(host, program, scenario):
    host.diagnose(program, scenario).first("wrong-device-stream", "cuda:0", "cuda:1", line=at(scenario))


@pytest.mark.parametrize(
    ("machine", "variables", "words"),
    [
        ("", {"CUDA_VISIBLE_DEVICES": "2,3"}, "cuda:0-1 = nvidia-smi 2-3"),
        ("--gpu Slow:80:8 --gpu Fast:86:8", {}, "fastest-first"),
    ],
)
def test_ordinal_remap(host, program, machine, variables, words):
    report = host.diagnose(program, "healthy", machine=machine, **variables)
    report.assert_silent()
    assert words in report.of_rule("ordinal-remap")[0]["summary"]
    assert not host.diagnose(program, "healthy", CUDA_VISIBLE_DEVICES="0,1").of_rule("ordinal-remap")


def test_invalid_ordinal(host, program):
    report = host.diagnose(program, "bad-ordinal", CUDA_VISIBLE_DEVICES="2,3")
    assert report.first("invalid-ordinal", "use 0-1", line=at("bad-ordinal"))["data"]["probably_meant"] == 1
    host.diagnose(program, "bad-ordinal", status=0).assert_silent()


def test_all_gpus_hidden(host, program):
    host.diagnose(program, "fall-back", CUDA_VISIBLE_DEVICES="-1").assert_silent()
    host.diagnose(program, "healthy", CUDA_VISIBLE_DEVICES="").first("cuda-unavailable", "hides all")


def test_mask_set_too_late(host, program):
    report = host.diagnose(program, "late-mask", status=0)
    report.first("mask-set-too-late", f"faults.cu:{at('first-call')}", line=at("late-mask"), severity="warning")


@pytest.mark.parametrize(
    ("mask", "meant"),
    [("0-2", "0,1,2"), ("[0,1]", "0,1"), ('"0,1"', "0,1"), ("0;1", "0,1"), ("0 1", "0,1"), ("all", "0,1,2,3")]
    + [("1,1", "1"), ("0,9,1", "0,1"), ("cuda:1", "1")],
)
def test_mask_malformed(host, mask, meant):
    report = host.diagnose(PROGRAMS / "faults_shared", "fall-back", CUDA_VISIBLE_DEVICES=mask)
    finding = report.first("mask-malformed", severity="warning")
    assert finding["fix"] == f"write CUDA_VISIBLE_DEVICES={meant}"


@pytest.mark.parametrize("mask", ["0, 1", "0,1,", "1\r", "3,0", "0,-1,1", "0,1,2,3,4,5"])
def test_masks_that_work_are_silent(host, mask):
    host.diagnose(PROGRAMS / "faults_shared", "healthy", CUDA_VISIBLE_DEVICES=mask, status=0).assert_silent()


def test_a_malformed_mask_is_the_cause_of_the_failure_that_follows(host, program):
    host.diagnose(program, "bad-ordinal", CUDA_VISIBLE_DEVICES="0-3").first(
        "mask-malformed", "cudaSetDevice" if "shared" in program.name else "(3)"
    )


def test_out_of_memory_names_the_other_holder_and_the_idle_gpus(host, program):
    report = host.diagnose(program, "fill-up", machine=BUSY_HOST)
    finding = report.first("out-of-memory", "another process holds 15.6 GiB", "pid 4190000", line=at("fill-up"))
    assert finding["data"]["idle_ordinals"] == [1, 2, 3, 4, 5, 6, 7]
    assert report.of_rule("idle-gpu")[0]["severity"] == "warning"


def test_idle_gpu_is_a_note(host, program):
    (note,) = host.diagnose(program, "healthy", machine=TWO).of_rule("idle-gpu")
    assert (note["severity"], note["data"]["ordinals"]) == ("note", [1])
    assert not host.diagnose(program, "peer", machine=TWO).of_rule("idle-gpu")


@pytest.mark.parametrize(("effect", "rule"), [("illegal-address", "delayed-error"), ("assert", "device-assert")])
def test_a_fault_is_traced_to_the_launches_since_the_last_synchronisation(host, program, effect, rule):
    report = host.diagnose(program, "two-kernels", machine=f"--kernel scale_packed:{effect}")
    finding = report.first(rule, "scale_packed", line=at("two-kernels"))
    assert [suspect["kernel"] for suspect in finding["data"]["suspects"]] == ["scale_packed"]


def test_an_error_left_over_from_a_probe(host):
    host.diagnose(PROGRAMS / "faults_shared", "left-over").first("delayed-error", "left over", line=at("left-over"))


def test_gpu_fault(host, program):
    report = host.diagnose(program, "healthy", machine="--kernel scale:ecc")
    assert (
        report.first("gpu-fault", report["processes"][0]["devices"][0]["uuid"], "--gpu-reset")["category"] == "hardware"
    )


def test_an_abort_is_an_unexplained_failure(host, program):
    report = host.diagnose(program, "abort", status=-6)
    report.first("unexplained-failure", "abort")
    assert (report["processes"][0]["state"], report["processes"][0]["signal"]) == ("killed", 6)


@pytest.mark.parametrize("uses_cuda", [True, False])
def test_fork_after_init(host, uses_cuda):
    script = host.script(f"""
        from gpu import *
        allocate()
        if os.fork() == 0:
            allocate() if {uses_cuda} else cudart.cudaGetDeviceCount(byref(c_void_p()))
        else:
            os.wait()
    """)
    report = host.diagnose(PYTHON, script)
    if uses_cuda:
        report.first("fork-after-init", "job.py:3", line=None)
    else:
        report.assert_silent()


def test_library_conflict_at_import(host):
    script = host.script("""
        import ctypes
        library = ctypes.CDLL("libnccl.so.2")
        raise ImportError("libtorch_cuda.so: undefined symbol: ncclFromTheFuture")
    """)
    host.diagnose(PYTHON, script).first("library-conflict", "libnccl.so.2 lacks ncclFromTheFuture", "2.28.9")
