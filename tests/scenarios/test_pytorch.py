"""Unmodified PyTorch, for CUDA 13 and for CUDA 12, in one process."""

import pytest
from harness import BUSY_HOST, CACHE, SOURCES, marked_line
from tiers import in_matrix_except

pytestmark = pytest.mark.large
CASES = SOURCES / "torch"
TORCH13 = CACHE / "torch13/bin/python"
ONE, TWO = "--gpu A100:80:32", "--gpu A100:80:32:2"

FAULTS = {
    "old_gpu.py": (
        ["--gpu", "GeForce GTX TITAN:35:6:4"],
        "no-kernel-image",
        ["sm_35", "libtorch_cuda.so holds sm_7", "too old", "TORCH_CUDA_ARCH_LIST"],
    ),
    "cpu_index.py": (ONE, "wrong-device-operand", ["`token_ids` is on cpu", "weight` is on cuda:0", "move the batch"]),
    "cpu_accumulator.py": (
        ONE,
        "wrong-device-operand",
        ["`total` is a CPU scalar, updated in place with `step_loss` on cuda:0", "out of place"],
    ),
    "physical_ids.py": (BUSY_HOST, "invalid-ordinal", ["id 6 does not exist", "GPUs 1-6 as 0-5", "use 0-5"]),
    "which_gpu_is_full.py": (BUSY_HOST, "out-of-memory", ["cuda:0 (nvidia-smi GPU 1)", "this process filled it"]),
    "which_gpu_is_full.py --late": (
        BUSY_HOST,
        "mask-set-too-late",
        ["already read the variable at which_gpu_is_full.py:9", "nvidia-smi's GPU 0", "another process holds 15.6 GiB"],
    ),
    "replica_lengths.py": (
        TWO,
        "replica-shape-mismatch",
        [
            "on cuda:0, `scores` is [75, 8, 54, 54]",
            "`keep` is [75, 1, 1, 61]",
            "cuda:1; at this line: ran",
            "own slice",
        ],
    ),
    "idle_second_gpu.py": ("--gpu Card:75:11:2", "out-of-memory", ["cuda:1 was visible and never used", "spread"]),
    "unsplit_state.py": (TWO, "replica-shape-mismatch", ["each of 2 replicas got 64 of 128 rows", "`state` was sized"]),
}


@pytest.mark.parametrize("case", FAULTS)
def test_faulty_case(host, torch_python, case):
    machine, rule, phrases = FAULTS[case]
    name, *arguments = case.split()
    report = host.diagnose(torch_python, CASES / name, *arguments, machine=machine, status=1)
    finding = report.first(rule, *phrases, line=marked_line(CASES / name, "# fault"))
    assert finding["location"]["file"] == str(CASES / name)
    assert report.gaps == []


# What each finding's fix says, as a change to the program.
FIXES = {
    "cpu_index.py": ("self.table(token_ids)", 'self.table(token_ids.to("cuda:0"))'),
    "cpu_accumulator.py": ("total += step_loss", "total = total + step_loss"),
    "physical_ids.py": ("device_ids=wanted", "device_ids=list(range(6))"),
    "which_gpu_is_full.py": ("range(40)", "range(20)"),
    "replica_lengths.py": ("int(lengths.cpu().max())", "keep.size(-1)"),
    "unsplit_state.py": ("1, self.batch,", "1, turns.size(0),"),
}


@pytest.mark.parametrize("case", in_matrix_except(FIXES, "cpu_accumulator.py", "unsplit_state.py"))
def test_the_fix_works(host, case):
    text = (CASES / case).read_text()
    assert FIXES[case][0] in text
    host.diagnose(TORCH13, host.script(text.replace(*FIXES[case])), machine=FAULTS[case][0], status=0).assert_silent()


def test_healthy_replicas(host, torch_python):
    report = host.diagnose(torch_python, CASES / "healthy_replicas.py", status=0)
    report.assert_silent()
    launches = host.events("--kind", "launch")
    assert len(launches) == report["processes"][0]["launches"] > 300
    # Autograd's threads have no Python frames, yet their work leads back to the call of backward().
    backward = [event for event in launches if "ackward" in event["symbol"]]
    assert {event["location"]["line"] for event in backward} == {
        marked_line(CASES / "healthy_replicas.py", ".backward()")
    }


def test_healthy_patterns(host, torch_python):
    report = host.diagnose(torch_python, CASES / "healthy_patterns.py", status=0)
    report.assert_silent()
    assert host.events("--kind", "graph-launch")
    assert any(event["result"] == 2 for event in host.events("--kind", "allocate"))


@pytest.mark.parametrize("ending", in_matrix_except(["hanging", "killed"], "killed"))
def test_the_finding_is_there_while_the_job_hangs_and_after_sigkill(host, ending):
    script = host.script(f"""
        import atexit, runpy, time
        atexit.register(time.sleep, 1000)
        runpy.run_path({str(CASES / "which_gpu_is_full.py")!r})
    """)
    host.start(TORCH13, script, machine=BUSY_HOST)
    report = host.report_when(lambda report: any(finding["severity"] == "error" for finding in report.problems))
    if ending == "killed":
        host.kill_all()
        report = host.report()
    report.first("out-of-memory")


def test_extension_without_a_device_guard(host):
    script = host.script("""
        import ctypes, os, torch
        extension = ctypes.CDLL(os.environ["PROGRAMS"] + "/libextension.so")
        _, values = torch.ones(32, device="cuda:0"), torch.ones(32, device="cuda:1")
        extension.scale_into(ctypes.c_void_p(values.data_ptr()), ctypes.c_void_p(values.data_ptr()))
        torch.cuda.synchronize(0)
    """)
    finding = host.diagnose(TORCH13, script).first(
        "wrong-device-operand",
        "scale runs on cuda:0, but its argument 1 (float*) points to memory on cuda:1",
        "CUDAGuard",
        line=marked_line(SOURCES / "extension.cu", "at: extension"),
    )
    assert finding["stack"][-1] == {"file": str(script), "line": 5, "function": "<module>", "language": "python"}


VARIATIONS = {
    "optimizer state": (
        """
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        model.cuda()
        optimizer.step()  # fault
        """,
        ("wrong-device-operand", "is on cpu", "before creating the optimizer"),
    ),
    "loss across two gpus": (
        """
        output, target = torch.ones(4, device="cuda:0"), torch.ones(4, device="cuda:1")
        torch.nn.functional.mse_loss(output, target)  # fault
        """,
        ("wrong-device-operand", "`target` is on cuda:1, but `output` is on cuda:0"),
    ),
    "temporary operand": (
        """
        x = torch.ones(4, device="cuda")
        x + torch.ones(4)  # fault
        """,
        ("wrong-device-operand", "device=x.device"),
    ),
    "printed and swallowed": (
        """
        x, y = torch.ones(4, device="cuda"), torch.ones(4)
        try:
            x + y  # fault
        except RuntimeError as error:
            print(error)
            raise SystemExit(1)
        """,
        ("wrong-device-operand", "`y` is on cpu"),
    ),
    "spawned worker": (
        """
        def work(rank):
            weights, batch = torch.ones(4, device="cuda"), torch.ones(4)
            return weights * batch  # fault
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=1)
        """,
        ("wrong-device-operand", "`batch` is on cpu"),
    ),
    "pool worker": (
        """
        def work(index):
            torch.ones(4, device=f"cuda:{index}")  # fault
        if __name__ == "__main__":
            with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.map(work, [7])
        """,
        ("invalid-ordinal", "id 7"),
    ),
    "cuda in a loader worker": (
        """
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index):
                return torch.ones(4).cuda()  # fault
        torch.ones(1).cuda()
        list(torch.utils.data.DataLoader(Data(), num_workers=1))
        """,
        ("fork-after-init", "job.py:6"),
    ),
    "shape mistake under DataParallel that is not the split's": (
        """
        class Net(torch.nn.Module):
            def forward(self, x):
                return x + torch.ones(5, device=x.device)  # fault
        torch.nn.DataParallel(Net().cuda())(torch.ones(64, 3).cuda())
        """,
        ("unexplained-failure", "must match"),
    ),
    "the same mistake, when one replica's exception is lost in a flood": (
        """
        import time, traceback
        def fail(number):
            raise ValueError(number)
        class Net(torch.nn.Module):
            def forward(self, x):
                wrong = torch.ones(5, device=x.device)
                if x.device.index == 3:
                    time.sleep(1)
                    for number in range(200):
                        try: fail(number)
                        except ValueError: traceback.format_exc()
                return x + wrong  # fault
        torch.nn.DataParallel(Net().cuda())(torch.ones(64, 3).cuda())
        """,
        ("unexplained-failure", "must match"),
    ),
    "replicas that return different lengths": (
        """
        class Net(torch.nn.Module):
            def forward(self, x, lengths):
                return x[:, : int(lengths.cpu().max())]
        model = torch.nn.DataParallel(Net().cuda(), device_ids=[0, 1])
        model(torch.ones(4, 6).cuda(), torch.tensor([3, 3, 5, 5]).cuda())  # fault
        """,
        ("replica-shape-mismatch", "[2, 3] float32 on cuda:0 and [2, 5] float32 on cuda:1"),
    ),
    "an error about types that names a CUDA kernel": (
        """
        x, y = torch.ones(4, device="cuda"), torch.ones(4)
        (x & x), y  # fault
        """,
        ("unexplained-failure", "not implemented"),
    ),
    "unrelated error among tensors on two devices": (
        """
        x, y = torch.ones(4, device="cuda"), torch.ones(4)
        {}[len(x) + len(y)]  # fault
        """,
        ("unexplained-failure", "KeyError"),
    ),
}


@pytest.mark.parametrize("variation", in_matrix_except(VARIATIONS, "spawned worker", "cuda in a loader worker"))
def test_variation(host, variation):
    text, (rule, *phrases) = VARIATIONS[variation]
    script = host.script("        import torch" + text)
    host.diagnose(TORCH13, script, status=1).first(rule, *phrases, line=marked_line(script, "# fault"))


@pytest.mark.matrix
def test_replicas_whose_exceptions_were_overwritten_are_not_taken_for_successes(host):
    script = host.script("""
        import time, torch, traceback
        def fail(x, depth):
            if depth == 0:
                raise ValueError(time.time_ns())
            fail(x, depth - 1)
        class Net(torch.nn.Module):
            def forward(self, x):
                wrong = torch.ones(5, device=x.device)
                if x.device.index == 0:
                    time.sleep(1)
                    for depth in range(80, 120):
                        try: fail(x, depth)
                        except ValueError: traceback.format_exc()
                return x + wrong  # fault
        torch.nn.DataParallel(Net().cuda())(torch.ones(64, 3).cuda())
    """)
    report = host.diagnose(TORCH13, script, status=1)
    assert "overwritten-exceptions" in report.gaps and "skipped-exceptions" not in report.gaps
    report.first("unexplained-failure", "must match", line=marked_line(script, "# fault"))


def test_device_assert(host):
    script = host.script("""
        import torch
        scores, labels = torch.ones(4, 3, device="cuda"), torch.full((4,), 3, device="cuda")
        loss = torch.nn.functional.cross_entropy(scores, labels)
        doubled = loss * 2
        print(doubled.item())
    """)
    report = host.diagnose(TORCH13, script, machine="--kernel nll_loss:assert")
    report.first("device-assert", "nll_loss", "job.py:6", line=4)


def test_inspecting_tensors_runs_none_of_the_programs_code(host):
    script = host.script("""
        import torch, traceback
        class Noisy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                print("ran", function.__name__)
                return super().__torch_function__(function, types, args, kwargs)
        def fail(x):
            raise ValueError
        x = torch.ones(3, device="cuda").as_subclass(Noisy)
        try:
            fail(x)
        except ValueError:
            traceback.format_exc()
        x.dim()
    """)
    assert host.run(TORCH13, script, status=0).stdout == "ran dim\n"
    assert {"name": "x", "value": "[3] float32", "device": "cuda:0"} in host.events("--kind", "exception")[0]["values"]
