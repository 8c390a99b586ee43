"""A GPU that fails, against a kernel that fails: Xids, NVML's health, and what each means for the operator."""

import pytest
from machine_jobs import fault_line, kind_of, packed, preloaded, under_run

ONE_KERNEL = """
    block = allocate(1 << 20)
    launch("work", None, block)  # fault
    synchronize()
"""
TRAINING = """
    w = connected_world()
    for _ in range(3): launch("work", w.stream), w.all_reduce(), watch(w.stream, 3), w.wait()
"""


def uuid_of(report, rank=0):
    return report["processes"][rank]["devices"][rank]["uuid"]


@pytest.mark.parametrize(
    ("xid", "action"), [(79, "drain-node"), (48, "reset-gpu"), (74, "reset-gpu"), (62, "reset-gpu"), (94, "restart")]
)
def test_a_hardware_xid_names_the_gpu_and_the_action(host, xid, action):
    under_run(host, TRAINING, f"--kernel work:xid={xid}:gpu=1:nth=2", ranks=3)
    for report in (host.report(), packed(host, "--redact")):
        finding = report.first("gpu-fault", f"Xid {xid}", uuid_of(report, 1), culprits=[1])
        assert (kind_of(finding), finding["victim_ranks"]) == (("hardware", action, "proven"), [0, 2])
        assert finding["data"]["gpu_uuid"] == uuid_of(report, 1)
        assert (finding["data"]["host"], finding["data"]["xids"]) == (report["processes"][1]["host"], [xid])
    assert f"action: {action}" in host.tool("report").stdout


@pytest.mark.parametrize(("xid", "words", "action"), [(79, "is lost", "drain-node"), (62, "be reset", "reset-gpu")])
def test_a_bare_preload_asks_nvml_when_a_call_fails(host, xid, words, action):
    finding = preloaded(host, ONE_KERNEL, f"--kernel work:xid={xid}").first("gpu-fault", words)
    assert (finding["action"], finding["data"]["xids"]) == (action, [])


def test_a_bare_preload_reads_the_kernels_log(host):
    report = preloaded(host, ONE_KERNEL, "--kernel work:xid=46 --kernel-log", GPUTRACE_NVML=0)
    assert report.first("gpu-fault", "Xid 46")["action"] == "reset-gpu"


def test_a_gpu_whose_firmware_hangs_is_no_stalled_kernel(host):
    text = "w = connected_world()\nlaunch('work', w.stream), step(w)"
    report = under_run(host, text, "--kernel work:xid=119:gpu=1", ranks=2, options=["--hang-timeout", 7], status=124)
    assert report.first("gpu-fault", "Xid 119", culprits=[1])["action"] == "reset-gpu"


def test_the_peers_of_a_lost_gpu_are_not_blamed_for_their_own_errors(host):
    text = """
        w = connected_world()
        if RANK == 0: time.sleep(0.1)
        launch("work", w.stream), w.wait()
    """
    machine = "--kernel work:xid=79:gpu=1 --kernel work:illegal-address:gpu=0"
    under_run(host, text, machine, ranks=2).first("gpu-fault", "fallen off the bus", culprits=[1])


@pytest.mark.parametrize("past", [12, 4096])
def test_an_xid_31_is_placed_against_the_allocations(host, past):
    report = under_run(host, ONE_KERNEL, f"--kernel work:illegal-address:past={past} --kernel-log")
    place = f"{'12 bytes' if past == 12 else '4 KiB'} past the block of 1 MiB made at job.py:{fault_line(host) - 1}"
    finding = report.first("delayed-error", "Xid 31", place, line=fault_line(host))
    assert (kind_of(finding), finding["data"]["xids"]) == (("code", "fix-job", "proven"), [31])


def test_an_xid_31_in_a_freed_block(host):
    text = """
        kept, block = allocate(), allocate(1 << 20)
        with open(os.environ["SIMULATE_STATE"] + "/kmsg", "a") as log:
            check(cudart.cudaFree(block))  # fault
            address = f"0x{block.value >> 32:x}_{block.value & 0xFFFFFFFF:08x}"
            fault = f"MMU Fault: ENGINE GRAPHICS faulted @ {address}. Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_READ"
            now = int(time.monotonic() * 1e6)
            print(f"4,1,{now},-;NVRM: Xid (0000:17:00): 31, pid='<unknown>', name=<unknown>, {fault}", file=log)
        launch("work", None), synchronize()
    """
    report = preloaded(host, text, "--fail cuCtxSynchronize:700 --kernel-log")
    report.first("delayed-error", "the kernel read", f"freed at job.py:{fault_line(host)}")


def test_an_assertion_keeps_its_xid(host):
    finding = under_run(host, ONE_KERNEL, "--kernel work:assert").first("device-assert", "Xid 43")
    assert finding["action"] == "fix-job"


@pytest.mark.parametrize(
    ("machine", "kind"),
    [
        ("--fail cuCtxSynchronize:226", ("unknown", "restart", "probable")),
        ("--fail cuCtxSynchronize:719", ("code", "fix-job", "probable")),
        ("--fail cuCtxSynchronize:721", ("code", "fix-job", "proven")),
        ("--kernel work:illegal-address --mps", ("unknown", "restart", "probable")),
        ("--kernel work:illegal-address --broken 3:lost", ("code", "fix-job", "proven")),
        ("--kernel work:illegal-address --broken 0:drain-and-reset", ("code", "fix-job", "proven")),
    ],
)
def test_without_evidence_against_its_gpu_the_kernel_is_the_suspect(host, machine, kind):
    assert kind_of(under_run(host, ONE_KERNEL, machine).first("delayed-error", "work", line=fault_line(host))) == kind


@pytest.mark.parametrize("machine", ["--kernel work:xid=63", "--broken 3:lost", "--broken 1:reboot", "--mps"])
def test_what_did_not_hurt_the_job_leaves_it_clean(host, machine):
    report = under_run(host, ONE_KERNEL, machine, status=0)
    report.assert_silent()
    assert not report.of_rule("gpu-fault")


def test_a_worn_gpu_is_a_note_with_an_action(host):
    report = under_run(host, ONE_KERNEL, "--broken 0:drain-and-reset", status=0)
    report.assert_silent()
    assert [finding["action"] for finding in report.of_rule("gpu-fault")] == ["reset-gpu"]


def test_another_programs_xids_are_not_the_jobs(host):
    text = """
        with open(os.environ["SIMULATE_STATE"] + "/kmsg", "a") as log:
            now = int(time.monotonic() * 1e6)
            print(f"4,1,{now - 40_000_000},-;NVRM: Xid (PCI:0000:17:00): 48, pid=5, before the job", file=log)
            print(f"4,2,{now},-;NVRM: Xid (PCI:0000:1e:00): 79, pid=5, on another GPU", file=log)
            print(f"12,3,{now},-;NVRM: Xid (PCI:0000:17:00): 79, written by a program", file=log)
        allocate(), launch("work", None), synchronize()
    """
    preloaded(host, text, "--kernel work:illegal-address --kernel-log").first("delayed-error", "null pointer")


@pytest.mark.parametrize(("gravity", "rule"), [("Fatal", "gpu-fault"), ("Non-fatal", "delayed-error")])
def test_an_error_of_a_switch_goes_by_its_word(host, gravity, rule):
    text = f"""
        allocate(), launch("work", None)
        with open(os.environ["SIMULATE_STATE"] + "/kmsg", "a") as log:
            now = int(time.monotonic() * 1e6)
            print(f"3,1,{{now}},-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, {gravity}, Link 30 Fault", file=log)
        synchronize()
    """
    assert preloaded(host, text, "--fail cuCtxSynchronize:719 --kernel-log").first(rule)["confidence"] == "probable"


def test_a_gpu_that_was_lost_before_the_job_is_why_a_rank_has_none(host):
    report = under_run(host, "connected_world()", "--gpu A100:80:32:2 --broken 1:lost", ranks=2)
    assert report.first("gpu-fault", "nvidia-smi's GPU 1", "lost")["action"] == "drain-node"


def test_a_size_that_equals_a_low_address_is_no_pointer(host):
    text = """
        ctypes.CDLL(None).mmap(c_void_p(1 << 26), c_size_t(1 << 20), 3, 0x100022, -1, c_size_t(0))
        block = allocate()
        launch("innocent", None, block, c_void_p(1 << 26)), launch("work", None, block), synchronize()
    """
    preloaded(host, text, "--kernel work:illegal-address").first("delayed-error", "work")


@pytest.mark.parametrize(("machine", "rule"), [("--broken 1:lost", "gpu-fault"), ("--gpu A100:80:32:3", None)])
def test_a_job_that_counts_its_gpus_and_gives_up(host, machine, rule):
    text = "cudart.cudaGetDeviceCount(byref(count := ctypes.c_int()))\nassert count.value == 4, 'need 4 GPUs'"
    report = under_run(host, text, machine)
    assert report.first(rule or "unexplained-failure")["action"] == ("drain-node" if rule else "fix-job")


def test_a_peers_short_timeout_does_not_hide_a_hung_gpu(host):
    text = """
        w = connected_world()
        launch("work", w.stream), w.all_reduce()
        if RANK == 0: watch(w.stream, timeout=2)
        w.wait()
    """
    report = under_run(host, text, "--kernel work:xid=119:gpu=1", ranks=2)
    assert report.first("gpu-fault", "Xid 119", culprits=[1])["action"] == "reset-gpu"
