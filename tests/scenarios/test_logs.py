"""Job logs and kernel logs, alone and beside traces."""

import gzip
import json
import subprocess
import textwrap
import time

import pytest
from harness import GPUTRACE
from logs import steps, summary, traceback, watchdog
from machine_jobs import preloaded, trained

BAD_ADDRESS = "RuntimeError: CUDA error: an illegal memory access was encountered\nFor debugging consider passing X=1"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:4100"
NCCL_ERROR = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:93, unhandled system error, NCCL version 2.21.5\n"
    "ncclSystemError: System call failed.\nLast error:\n"
)
FULL = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 80.00 GiB "
    "of which 1.00 GiB is free. Including non-PyTorch memory, this process has {} GiB memory in use. Of the allocated "
    "memory {} GiB is allocated by PyTorch, and {} GiB is reserved by PyTorch but unallocated."
)
FAILED = steps() + traceback(BAD_ADDRESS, 2) + traceback(LOST_PEER, 0, 50) + summary({0: 1, 1: -15, 2: -6, 3: -15})


def xid(code, pid=77, address="0000:3b:00", stamp="[ 1843.308145]"):
    return f"{stamp} NVRM: Xid (PCI:{address}): {code}, pid={pid}, name=python, Ch 00000008\n"


def read(host, *texts):
    for index, text in enumerate(texts):
        (host.folder / f"{index}.log").write_bytes(text if isinstance(text, bytes) else text.encode())
    return host.report(*(f"{index}.log" for index in range(len(texts))))


def assert_inconclusive(report):
    assert (report["findings"], report["verdict"]) == ([], "inconclusive"), report.outline()
    assert "gputrace run" in report["gaps"][-1]["message"]


def prefixed(prefix):
    return lambda text: textwrap.indent(text, prefix, lambda line: True)


FORMS = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "hard-spaces": lambda text: text.replace("  ", "\u00a0 "),
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "colour": lambda text: "".join(f"\033[1;31m{line}\033[0m\n" for line in text.splitlines()),
    "srun": prefixed(" 0: "),
    "pdsh": prefixed("node1: "),
    "time": prefixed("2026-01-02T03:14:05.123456Z "),
    "bracketed-time": prefixed("[2026-01-02 03:14:05] "),
    "kubectl": prefixed("[pod/trainer-0/main] "),
    "compose": prefixed("worker-1  | "),
    "grep": prefixed("job.log:"),
    "indented": prefixed("    "),
    "progress-bar": lambda text: text.replace("[rank2]: Trace", " 41%|██  | 41/100\r 42%|██  | 42/100[rank2]: Trace"),
    "docker": lambda text: "".join(json.dumps({"log": line + "\n"}) + "\n" for line in text.splitlines()),
    "zeros-ahead": lambda text: "\0" * 200_000 + text,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_root_cause_of_the_summary_is_a_victim(host, form):
    finding = read(host, FORMS[form](FAILED)).first("delayed-error", culprits=[2], line=33)
    assert (finding["confidence"], finding["victim_ranks"], finding["action"]) == ("probable", [0, 1, 3], "fix-job")
    assert (finding["sources"][0]["file"], finding["sources"][0]["line"]) == ("0.log", 27)
    assert finding["location"]["source"] == "loss = model(batch)"


def test_standard_input(host):
    result = subprocess.run([GPUTRACE, "report", "-"], input=FAILED, capture_output=True, text=True)
    assert (result.returncode, "standard input:27: " in result.stdout, "train.py" in result.stdout) == (1, True, True)


def test_interleaved_tracebacks(host):
    pairs = zip(
        traceback("KeyError: 'labels'", 1).splitlines(True), traceback(LOST_PEER, 0, 50).splitlines(True), strict=True
    )
    read(host, "".join(map("".join, pairs))).first("dead-rank", "KeyError: 'labels'", culprits=[1], line=33)


@pytest.mark.parametrize("release", ["2.0", "2.4", "2.5", "2.6"])
def test_the_watchdog_in_each_wording(host, release):
    silent = "".join(watchdog(rank, release) for rank in (0, 1, 3))
    read(host, silent).first("missing-rank", "number 7", culprits=[2])
    differs = silent + watchdog(2, release, "BROADCAST")
    read(host, differs).first("collective-mismatch", "broadcast", culprits=[2])
    assert read(host, silent + watchdog(2, release)).first("stalled-collective", culprits=[])["action"] == "restart"


@pytest.mark.parametrize("width", [130, 140, 150, 160, 170, 180])
def test_wrapped_lines(host, width):
    text = watchdog(0) + watchdog(1, count=11) + watchdog(2)
    wrapped = "".join(line[n : n + width] + "\n" for line in text.splitlines() for n in range(0, len(line), width))
    read(host, wrapped).first("collective-mismatch", "11 values", culprits=[1])


def test_groups_are_told_apart_by_their_names(host):
    pairs = [watchdog(rank, count=10 + rank // 2, group=str(1 + rank // 2), member=rank % 2) for rank in range(4)]
    read(host, "".join(pairs)).first("stalled-collective", culprits=[])


def test_the_one_rank_without_a_timeout_where_the_groups_members_are_unknown(host):
    pairs = [watchdog(rank, group=str(1 + rank), member=0) for rank in range(3)]
    read(host, "".join(pairs) + summary({0: -6, 3: -15})).first("missing-rank", culprits=[3])


def test_one_call_from_different_lines(host):
    stack = (
        "[rank{}]:[E102 03:14:05.9 x.cpp:7] Stack trace of the failed collective: \n#0 train from /job/train.py:{}\n"
    )
    text = "".join(watchdog(rank) + stack.format(rank, 40 + rank // 2) for rank in range(3))
    assert read(host, text).first("stalled-collective", "rank 2: at /job/train.py:41")["action"] == "fix-job"


def test_a_file_for_each_node_or_rank(host):
    second = traceback("ValueError: no labels") + summary({1: 1, 0: -15}, "node2", first_rank=2)
    first = watchdog(0) + watchdog(1) + summary({0: -6, 1: -6})
    read(host, first, second).first("dead-rank", "rank 3 on node2", "no labels", culprits=[3], line=33)
    for rank, text in enumerate([traceback(LOST_PEER), steps(), traceback(BAD_ADDRESS)]):
        (host.folder / f"ranks/rank_{rank}.err").parent.mkdir(exist_ok=True)
        (host.folder / f"ranks/rank_{rank}.err").write_text(text)
    host.report("ranks").first("delayed-error", culprits=[2])


def test_error_json(host):
    for attempt, (local, message) in enumerate([(0, BAD_ADDRESS), (1, "ValueError: no labels")]):
        path = host.folder / f"logs/run_x/attempt_{attempt}/{local}/error.json"
        path.parent.mkdir(parents=True)
        path.write_text(
            json.dumps(
                {"message": {"message": message, "extraInfo": {"py_callstack": traceback(message, function="wrapper")}}}
            )
        )
    (host.folder / "logs/run_x/attempt_2/0").mkdir(parents=True)
    (host.folder / "job.log").write_text(steps())
    for folder in ("logs", "."):
        host.report(folder).first("dead-rank", "no labels", culprits=[1], line=33)


def test_exceptions_inside_exceptions(host):
    worker = "OSError: Caught OSError in DataLoader worker process 0.\nOriginal " + traceback(
        "OSError: cut off", line=8
    )
    read(host, traceback(worker.rstrip(), 1)).first("dead-rank", "cut off", "train.py:33", culprits=[1], line=8)
    chain = (
        traceback("KeyError: 3", line=5) + "\nDuring handling of the above exception, another exception occurred:\n\n"
    )
    read(host, chain + traceback("ValueError: bad")).first("unexplained-failure", "followed from KeyError: 3", line=33)
    spawned = (
        "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 1 terminated with the following error:\n"
    )
    read(host, traceback(spawned + traceback(BAD_ADDRESS, line=8))).first("delayed-error", culprits=[1], line=8)


@pytest.mark.parametrize(
    ("message", "rule", "action"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", "device-assert", "fix-job"),
        ("torch.AcceleratorError: CUDA error: unspecified launch failure", "delayed-error", "restart"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu-fault", "reset-gpu"),
        ("RuntimeError: CUDA error: invalid device ordinal", "invalid-ordinal", "fix-job"),
        (
            "RuntimeError: CUDA error: no kernel image is available for execution on the device",
            "no-kernel-image",
            "fix-job",
        ),
        ("RuntimeError: No CUDA GPUs are available", "cuda-unavailable", "fix-job"),
        (
            "RuntimeError: Expected all tensors to be on the same device, but found cuda:0 and cpu!",
            "wrong-device-operand",
            "fix-job",
        ),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "host-limit", "fix-job"),
        (
            NCCL_ERROR + "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 3b000",
            "duplicate-gpu",
            "fix-job",
        ),
        (NCCL_ERROR + "Bootstrap : no socket interface found", "network-error", "fix-job"),
        (
            NCCL_ERROR + "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 401",
            "network-error",
            "reset-gpu",
        ),
        (
            NCCL_ERROR + "NET/IB: Got completion from peer 10.0.0.5<4100> with status=12 opcode=0 len=0 vendor err 129",
            "network-error",
            "restart",
        ),
    ],
)
def test_an_error_gets_the_rule_that_a_trace_would(host, message, rule, action):
    assert read(host, steps() + traceback(message)).first(rule, line=33)["action"] == action


@pytest.mark.parametrize(
    ("figures", "cause"),
    [((79, 58, 20), "fragmentation"), ((20, 19, 0.5), "other-process"), ((79, 78, 0.5), "unknown")],
)
def test_out_of_memory(host, figures, cause):
    finding = read(host, traceback(FULL.format(*figures), 1)).first("out-of-memory", "cuda:1", culprits=[1])
    assert finding["data"]["cause"] == cause


def test_nccls_first_warning_says_more_than_the_last_error(host):
    warning = "node1:1001:1044 [1] misc/shmutils.cc:88 NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9 bytes, "
    text = warning + "error: No space left on device (28)\n" + traceback(NCCL_ERROR + "[Proxy Service 1] Failed", 1)
    read(host, text + summary({1: 1, 0: -15})).first("host-limit", "/dev/shm on node1", "0.log:1:", culprits=[1])


def collectives(rank, counts):
    head = f"node1:{500 + rank}:{500 + rank} [{rank}] NCCL INFO "
    start = f"{head}comm 0x5{rank} rank {rank} nranks 3 cudaDev {rank} nvmlDev {rank} busId 3b000 "
    start += "commId 0xab - Init COMPLETE\n"
    call = "AllReduce: opCount 0 sendbuff 0x1 recvbuff 0x1 count {} datatype 7 op 0 root 0 comm 0x5{} [nranks=3]\n"
    return [start, *(head + call.format(count, rank) for count in counts)]


def test_nccls_lines_of_collectives(host):
    usual = [1, 2, 3] * 4
    lines = [collectives(rank, [*usual, 9 if rank == 1 else 8]) for rank in range(3)]
    read(host, *map("".join, lines)).first("collective-mismatch", "collective 13", culprits=[1])
    # The end of a healthy log, where each rank's lines begin at another call.
    assert_inconclusive(read(host, *("".join(collectives(rank, usual)[2 + rank :]) for rank in range(3))))


OOM_KILL = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=8812.0. Some of the step tasks have been OOM Killed.\n"
)
CANCELLED = "slurmstepd: error: *** JOB 8812 ON node1 CANCELLED AT 2026-01-02T03:14:05 DUE TO {} ***\n"


def test_slurm(host):
    killed = summary({1: -9, 0: -15})
    read(host, killed).first("dead-rank", "SIGKILL", "dmesg", culprits=[1])
    read(host, killed + OOM_KILL + "srun: error: node1: task 0: Out Of Memory\n").first("host-limit", culprits=[1])
    tasks = "srun: error: node2: task 4: Out Of Memory\nsrun: error: node1: tasks 0-3,5: Terminated\n"
    assert read(host, OOM_KILL + tasks).first("host-limit", "node2", culprits=[4])["action"] == "fix-job"
    assert read(host, CANCELLED.format("NODE FAILURE")).first("dead-rank", culprits=[])["action"] == "restart"
    report = read(host, steps() + CANCELLED.format("TIME LIMIT"))
    assert_inconclusive(report)
    assert (report["run"]["ending"], "TIME LIMIT" in report["gaps"][0]["message"]) == ("interrupted", True)


@pytest.mark.parametrize(
    ("text", "rule", "action"),
    [
        (xid(13) + xid(43), "delayed-error", "fix-job"),
        (xid(94), "gpu-fault", "restart"),
        (xid(119), "gpu-fault", "reset-gpu"),
        (xid(13) + xid(79), "gpu-fault", "drain-node"),
        (
            "NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: installed in this system has\nNVRM: fallen off the bus and",
            "gpu-fault",
            "drain-node",
        ),
        ("Memory cgroup out of memory: Killed process 77 (python) total-vm:9kB\n", "host-limit", "fix-job"),
    ],
)
def test_a_kernels_log_alone(host, text, rule, action):
    assert read(host, text).first(rule)["action"] == action


def test_an_xid_goes_with_the_rank_that_failed_or_else_with_nobody(host):
    failed = traceback("RuntimeError: CUDA error: unspecified launch failure", 1) + summary({1: 1, 0: -15})
    dmesg = "NVRM: GPU at PCI:0000:3b:00: GPU-8932f937-d72c-4106-c12f-20bd9faed9f6\n" + xid(79, pid=0)
    finding = read(host, failed, dmesg).first("gpu-fault", "node1", "1.log:2:", culprits=[1])
    assert (finding["action"], finding["data"]["gpu_uuid"][:12]) == ("drain-node", "GPU-8932f937")
    assert read(host, failed, xid(31, pid=1001)).first("delayed-error", culprits=[1])["action"] == "fix-job"
    last_year = read(host, failed, xid(79, stamp="2025-06-01T10:00:00,000000+00:00"))
    assert (last_year.first("delayed-error")["action"], "other-events" in last_year.gaps) == ("restart", True)
    read(host, traceback("ValueError: no labels"), dmesg).first("unexplained-failure", "no labels")


@pytest.mark.parametrize("dated", [True, False])
def test_a_kernels_log_adds_to_a_trace(host, dated):
    report = trained(host, "trainer.step()", "--kernel forward:xid=32", run=preloaded, GPUTRACE_NVML=0)
    report.first("delayed-error")
    address = report["processes"][0]["devices"][0]["pci_bus_id"].removesuffix(".0")
    stamp = time.strftime("[%a %b %d %H:%M:%S %Y]") if dated else "[ 99.1]"
    (host.folder / "dmesg.txt").write_text(xid(79, 0, "0000:ff:00", stamp) + xid(119, 0, address, stamp))
    finding = host.report("trace.bin", "dmesg.txt").first("gpu-fault", "dmesg.txt:2:")
    assert (finding["action"], finding["confidence"]) == ("reset-gpu", "proven" if dated else "probable")


@pytest.mark.parametrize(
    "text",
    [
        "",
        steps(),
        steps() + "upload failed\n" + traceback("ConnectionError: hung up", function="upload") + steps(),
        traceback(FULL.format(79, 78, 0.5)) + "retrying with half the batch\n" + steps(3),
        steps() + "Exception ignored in: <function __del__>\n" + traceback("OSError: closed", function="__del__"),
        "Exception in thread Thread-3:\n" + traceback("OSError: closed", function="_bootstrap_inner") + steps(),
        "node1:5:6 [0] ib.cc:9 NCCL WARN NET/IB : mlx5_0:1 Got async event : port error\n",
        "node1:5:6 [0] ib.cc:9 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory\n" + steps(),
        traceback("OSError: busy") + steps() + traceback("OSError: hung up"),
        "Setting OMP_NUM_THREADS environment variable for each process to be 1\n" + traceback("OSError: hung up"),
        "sample: 'what does CUDA error: an illegal memory access was encountered mean?'\n",
        "test_cuda.py FAILED to mention it\nValueError: as an example\nKilled process 12 (tail)\n" + xid(63),
    ],
    ids=[
        "empty",
        "steps",
        "caught",
        "retried",
        "at-exit",
        "thread",
        "port",
        "warning",
        "again",
        "torchrun",
        "quoted",
        "look-alikes",
    ],
)
def test_a_healthy_log_raises_nothing(host, text):
    assert_inconclusive(read(host, text))


@pytest.mark.parametrize("text", [summary({0: 1, 1: -15}), summary({0: -6, 1: -15}), traceback(LOST_PEER, 0)])
def test_a_failure_with_no_cause_in_sight(host, text):
    report = read(host, text)
    assert_inconclusive(report)
    assert report["run"]["ending"] == "failed" and "0.log:" in report["gaps"][0]["message"]


SERVER = "(VllmWorker rank=3 pid=226) ERROR 06-26 23:10:17 [executor.py:527] "
WORKER_DIED = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"


@pytest.mark.parametrize(
    ("text", "rule", "culprits"),
    [
        (
            "[ERROR] [launch.py:324] ['python', '--local_rank=1'] exits with return code = -11",
            "unexplained-failure",
            [],
        ),
        ("it/s][rank: 1] Child process with PID 28 terminated with code -9. Forcefully", "dead-rank", [1]),
        ("[1,2]<stderr>:[node1:17086] Signal: Segmentation fault (11)", "dead-rank", [2]),
        (prefixed(SERVER)(traceback(BAD_ADDRESS, function="serve")) + "POST /v1 500\n", "delayed-error", [3]),
        (traceback(WORKER_DIED) + CAUSED + traceback("RuntimeError: it exited"), "host-limit", []),
        ("F0426 17:52:54.04 3 x.cc:5] Check failed: Cuda Error: uncorrectable ECC error encountered", "gpu-fault", []),
        ("[default2]:[rank2]: RuntimeError: found NaN in local grad norm", "dead-rank", [2]),
        (xid(45).replace("\n", " caused by previous Xid 149"), "gpu-fault", []),
        ("   ".join(summary({1: -9, 0: -15}).splitlines()[:2]), "dead-rank", [1]),
    ],
    ids=["deepspeed", "lightning", "mpi", "server", "chained", "c++", "one-line", "earlier-xid", "joined"],
)
def test_other_writers(host, text, rule, culprits):
    read(host, text).first(rule, culprits=culprits)


def test_old_watchdog_lines_that_cannot_be_of_one_group(host):
    assert_inconclusive(read(host, watchdog(0, "2.0", sequence=96120) + watchdog(1, "2.0", sequence=64088)))


def test_what_fails_while_the_scheduler_ends_the_job_is_no_cause(host):
    fallout = traceback(WORKER_DIED.replace("Bus error", "Terminated"), 1) + summary({1: 1})
    report = read(host, steps() + CANCELLED.format("PREEMPTION") + fallout)
    assert_inconclusive(report)
    assert "PREEMPTION" in host.tool("report", "--format", "brief", "0.log").stdout


def test_only_the_last_attempt_counts(host):
    first = traceback(BAD_ADDRESS, 1) + summary({1: 1}).splitlines(True)[0] + steps()
    read(host, first + traceback("ValueError: no labels", 0) + summary({0: 1, 1: -15})).first("dead-rank", culprits=[0])
    read(host, first + "I0102 [default] worker group successfully finished. Waiting\n").assert_silent()


def test_text_stays_text(host):
    read(host, traceback("ValueError: </script><img src=x>\033]0;title\a\u202e\x9b2J", 1))
    for form in ("text", "brief", "json", "html"):
        shown = host.tool("report", "--format", form, "0.log").stdout
        assert "img src" in shown and not set(shown) & set("\033\a\u202e\x9b")
        assert form != "html" or "<img" not in shown


def test_limits(host):
    read(host, "x" * 3_000_000 + "\n" + FAILED).first("delayed-error", culprits=[2])
    whole = gzip.compress((FAILED + "".join(f"{n * 7919 % 10007}\n" for n in range(9000))).encode())
    assert "unreadable" in read(host, whole[:-2000]).gaps
    (host.folder / "0.log").write_text("".join(f"n:{pid}:1 [0] x NCCL WARN y\n" for pid in range(1, 70_000)))
    result = host.tool("report", "0.log")
    assert (result.returncode, "which is the limit" in result.stderr) == (2, True)
    assert "one of the inputs" in host.tool("report", "0.log", "-o", "0.log").stderr
