"""NCCL's last error, in the wordings of its releases, joined with what was seen of the hosts."""

import pytest
from harness import GPUTRACE
from machine_jobs import command_for, kind_of, packed, preloaded, under_run

JOB = """
    w = connected_world()
    w.all_reduce()
    while cudart.cudaStreamQuery(w.stream) == NOT_READY: check(state_of(w)), time.sleep(0.01)
"""
LOW_LOCK_LIMIT = "import resource\nresource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))\nconnected_world()"
COMPLETION = "NET/IB{} Got completion from peer 10.0.0.2<4242> with {}"
RETRIES = COMPLETION.format(":", "status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_0")


def failing(result, text, nth=0):
    return ["--nccl-error", f"1:{result}:{nth}", "--nccl-says", text]


@pytest.mark.parametrize(
    ("result", "text", "cause", "action"),
    [
        ("internal", "Bootstrap : no socket interface found", "no-interface", "fix-job"),
        ("usage", "NET/Socket : no interface found", "no-interface", "fix-job"),
        (
            "system",
            "socketStartConnect: Connect to 10.0.0.2<1> failed : Software caused connection abort",
            "unreachable",
            "restart",
        ),
        (
            "remote",
            "socketPollConnect: connect to 10.0.0.2<1> returned No route to host, "
            "exceeded error retry count after 35 attempts",
            "unreachable",
            "restart",
        ),
        (
            "system",
            "unlink shared memory /dev/shm/nccl-a failed, error: No such file or directory (2)",
            "shared-memory-removed",
            "restart",
        ),
        (
            "system",
            "Error while attaching to shared memory segment /dev/shm/nccl- (size 0), "
            "error: No such file or directory (2)",
            "shared-memory",
            "fix-job",
        ),
        ("system", "Call to ibv_reg_mr_iova2 failed with error Bad address", "gpu-direct", "fix-job"),
        ("system", "Call to ibv_modify_qp failed with error Invalid argument", "ib-address", "fix-job"),
        (
            "system",
            "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1, curr state INIT",
            "ib-rails",
            "fix-job",
        ),
        (
            "internal",
            "NET/IB : Attempted to merge incompatible devices: [0]a:1/IB and [1]b:1/RoCE. "
            "Try selecting NICs of only one link type using NCCL_IB_HCA",
            "mixed-adapters",
            "fix-job",
        ),
        (
            "cuda",
            "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 "
            "at MC group 0 offset 0 : CUDA error 401 'x'.",
            "fabric-manager",
            "reset-gpu",
        ),
        ("system", "MNNVL (cliqueSize 8) is available but not working on this system.", "imex", "restart"),
        (
            "remote",
            COMPLETION.format(" :", "error 12, opcode 0, len 0, vendor err 129 (Recv)"),
            "ib-retries",
            "restart",
        ),
        ("remote", RETRIES, "ib-retries", "restart"),
        (
            "remote",
            COMPLETION.format(":", "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129 hca mlx5_0"),
            "ib-retries",
            "restart",
        ),
        (
            "remote",
            COMPLETION.format(":", "status=IBV_WC_LOC_PROT_ERR(4) opcode=IBV_WC_SEND(0) vendor_err=81 hca mlx5_0"),
            "gpu-direct",
            "fix-job",
        ),
        (
            "remote",
            COMPLETION.format(":", "status=10 opcode=4 len=12 vendor err 136 (Send)"),
            "ib-completion",
            "restart",
        ),
        ("system", "communicator encountered a fatal error (detected in ncclIbTest)", "ib-adapter", "restart"),
        (
            "usage",
            "NET/Socket : peer 10.0.0.2<1> message truncated : receiving 8 bytes instead of 4.",
            "sizes",
            "fix-job",
        ),
        ("system", "-", "unknown", "restart"),
    ],
    ids=lambda value: value if " " not in value else "",
)
def test_each_complaint_has_its_own_cause(host, result, text, cause, action):
    preloaded(host, JOB, failing(result, text), ranks=2)
    for report in (host.report(), packed(host, "--redact")):
        finding = report.first("network-error")
        assert (finding["data"]["cause"], finding["action"]) == (cause, action)
        assert (finding["category"] == "hardware") == (cause == "fabric-manager")


@pytest.mark.parametrize(
    ("text", "confidence"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)", "probable"),
        (
            "Error while creating shared memory segment /dev/shm/nccl-a (size 9637888), "
            "error: No space left on device (28)",
            "proven",
        ),
    ],
    ids=["2.18", "2.22"],
)
def test_a_small_dev_shm_is_the_jobs_setting(host, text, confidence):
    report = preloaded(host, JOB, [*failing("system", text), "--shm", "64"], ranks=2)
    assert kind_of(report.first("host-limit", "64 MiB", "NCCL's buffers")) == ("config", "fix-job", confidence)


def test_locked_memory(host):
    machine = failing("system", "Call to ibv_create_cq failed with error Cannot allocate memory")
    finding = preloaded(host, LOW_LOCK_LIMIT, machine, ranks=2).first("host-limit", "64 KiB", "ulimit -l", culprits=[1])
    assert finding["data"]["resource"] == "locked-memory"


@pytest.mark.parametrize(
    ("result", "text", "rule"),
    [
        ("usage", "Mismatched NCCL version detected : rank 0 version 22705 rank 1 version 22809", "library-conflict"),
        ("cuda", "Cuda failure 2 'out of memory'", "out-of-memory"),
        ("system", "Call to socket failed: Too many open files", "host-limit"),
    ],
)
def test_complaints_that_belong_to_other_rules(host, result, text, rule):
    assert preloaded(host, JOB, failing(result, text), ranks=2).first(rule, "NCCL")["action"] == "fix-job"


def test_a_warning_that_did_no_harm_is_not_the_cause(host):
    machine = [*failing("system", "-", nth=2), "--nccl-warns", "Call to ibv_reg_mr failed with error Bad address"]
    report = preloaded(host, JOB, machine, ranks=2)
    assert report.first("network-error")["data"]["cause"] == "unknown"
    assert "ibv_reg_mr" not in report.outline()


def test_a_text_that_does_not_fit_the_result_is_not_the_cause(host):
    machine = failing("remote", "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152", nth=2)
    assert preloaded(host, JOB, machine, ranks=2).first("network-error")["data"]["cause"] == "unknown"


def test_a_warning_alone_is_healthy(host):
    machine = ["--nccl-warns", "NET/IB : mlx5_0:1 Got async error event: port error", "--infiniband", "mlx5_0"]
    under_run(host, JOB, machine, ranks=2, status=0).assert_silent()


def on_two_hosts(host, text, machine):
    """Each has a data network, one of its own, and Docker's address. Only rank 1 meets the fault."""
    command = command_for(host, text, None)
    ranks = []
    for rank in range(2):
        addresses = {"data": f"10.0.0.{2 + rank}/24", "own": f"10.{rank + 1}.0.1/24", "docker": "172.17.0.1/16"}
        set_up = [f"hostname node{rank}", "ip link set lo up"]
        set_up += [f"ip address add {address} dev lo label lo:{name}" for name, address in addresses.items()]
        enter = ["unshare", "-run", "sh", "-c", " && ".join([*set_up, 'exec "$@"']), "-"]
        variables = {"TEST_RANK": rank, "TEST_SIZE": 2, "RANK": rank, "WORLD_SIZE": 2, "GPUTRACE_RUN_ID": "job"}
        options = [*machine, "--state", str(host.folder / "state")]
        ranks.append(host.start(*enter, GPUTRACE, "run", "--", *command, machine=options, preload=None, **variables))
    host.finish(ranks[1])
    return host.report()


def test_the_peer_of_a_completion_is_a_rank_on_a_host(host):
    finding = on_two_hosts(host, JOB, failing("remote", RETRIES, nth=2)).first(
        "network-error", "rank 0 on node0", culprits=[]
    )
    assert (finding["data"]["peer_host"], finding["data"]["peer_ranks"]) == ("node0", [0])
    assert kind_of(finding) == ("network", "restart", "probable")
    assert packed(host, "--redact").first("network-error")["data"]["peer"] is None
    assert "10.0.0" not in host.tool("report", "job.pack").stdout


@pytest.mark.parametrize(
    ("address", "cause"),
    [("10.1.0.1", "wrong-interface"), ("172.17.0.1", "wrong-interface"), ("10.0.0.2", "unreachable")],
)
def test_an_address_on_the_wrong_network(host, address, cause):
    machine = failing("system", f"socketStartConnect: Connect to {address}<1> failed : No route to host", nth=2)
    finding = on_two_hosts(host, JOB, machine).first("network-error", "lo:data (10.0.0.3)")
    assert finding["data"]["cause"] == cause
    assert ("NCCL_SOCKET_IFNAME=lo:data" in finding["fix"]) == (cause == "wrong-interface")


@pytest.mark.parametrize(
    ("file", "value", "category", "action"),
    [("state", "1: DOWN", "hardware", "drain-node"), ("counters/link_downed", "1", "network", "restart")],
)
def test_a_port_that_went_down(host, file, value, category, action):
    text = f"""
        w = connected_world()
        if RANK == 1: print("{value}", file=open("/sys/class/infiniband/mlx5_1/ports/1/{file}", "w"), flush=True)
        w.all_reduce()
        while True: check(state_of(w)), time.sleep(0.01)
    """
    machine = [*failing("remote", RETRIES, nth=2), "--infiniband", "mlx5_0", "--infiniband", "mlx5_1"]
    finding = preloaded(host, text, machine, ranks=2).first("network-error", "mlx5_1:1", culprits=[1])
    assert (finding["category"], finding["action"], finding["data"]["port"]) == (category, action, "mlx5_1:1")
    assert finding["data"]["gpu_uuid"].startswith("GPU-")


@pytest.mark.parametrize(("links", "mentions"), [("", True), ("--nvlink", False)])
def test_a_first_collective_that_hangs_over_pcie_mentions_acs(host, links, mentions):
    host.start(*command_for(host, "connected_world()", 2), machine=f"--kernel ncclDevKernel:hang {links}")
    fix = host.report_of_hang().first("stalled-collective", severity="warning")["fix"]
    assert ("ACS" in fix and "IOMMU" in fix) == mentions
