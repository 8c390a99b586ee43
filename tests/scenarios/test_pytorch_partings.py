"""Why the ranks of real PyTorch, Lightning and Transformers jobs part. Each fix is applied, and the job then passes."""

import pytest
from harness import SOURCES, marked_line
from test_torchrun import TORCH13, torchrun
from tiers import in_matrix_except

pytestmark = pytest.mark.large
JOBS = SOURCES / "torch/partings"


def diagnose(host, size, script, job, hangs, **options):
    process = torchrun(host, size, script, job, **options)
    if hangs:
        return host.report_when(lambda report: any(each["severity"] == "error" for each in report.problems))
    host.finish(process)
    return host.report()


def assert_fix_works(host, size, script, job, fix, **options):
    host.kill_all()
    for trace in host.traces():
        trace.unlink()
    assert fix[0] in script.read_text()
    fixed = host.script(script.read_text().replace(*fix), "fixed.py")
    assert host.finish(torchrun(host, size, fixed, job, **options)).returncode == 0
    host.report().assert_silent()


SAME_LAYERS = ("(rank, step) == (1, 3)", "step == 3")
# By job: ranks, whether it hangs, the rule, the culprits, the step, what the finding says, and its fix as a change.
PLAIN = {
    "dropped_layer": (
        2,
        True,
        "collective-mismatch",
        [1],
        3,
        ["rank 1 skipped model.layers.2 at step 3", "group dp (ranks 0-1)", "every sharded module"],
        SAME_LAYERS,
    ),
    "lone_full_tensor": (
        2,
        True,
        "collective-mismatch",
        [0],
        2,
        ["only rank 0 calls all_gather for full_tensor()", "a barrier"],
        ("rank == 0", "True"),
    ),
    "bypassed": (
        2,
        False,
        "unsynchronized-gradients",
        [0, 1],
        0,
        ["took 20 steps without any reduction", "not model.module"],
        ("model.module(batch())  #", "model(batch())  #"),
    ),
    "unused_layer": (
        2,
        False,
        "unsynchronized-gradients",
        [1],
        3,
        ["model.layers.2.weight, model.layers.2.bias got no gradient", "find_unused_parameters=True"],
        ("parameters=False", "parameters=True"),
    ),
    "members_only": (
        3,
        True,
        "group-mismatch",
        [],
        None,
        ["ranks 1-2 called new_group for ranks 1-2", "on every rank"],
        ("rank > 0", "True"),
    ),
    "members_only_then_barrier": (
        3,
        True,
        "group-mismatch",
        [],
        None,
        ["only ranks 0-1 called new_group"],
        ("rank < 2", "True"),
    ),
    "own_group_first": (
        3,
        False,
        "group-mismatch",
        [],
        None,
        ["where rank 2 called it for ranks 1-2"],
        ("rank not in ranks", "0"),
    ),
    "cpu_length": (2, False, "wrong-device-operand", None, None, ["length = length.cuda()"], ("[17])", "[17]).cuda()")),
    "cpu_mask": (
        2,
        False,
        "wrong-device-operand",
        None,
        None,
        ["mask = mask.to(rows.device)"],
        ("* mask", "* mask.to(rows.device)"),
    ),
}


@pytest.mark.parametrize("job", in_matrix_except(PLAIN, "dropped_layer", "bypassed", "unused_layer", "members_only"))
def test_a_plain_job(host, job):
    size, hangs, rule, culprits, step, phrases, fix = PLAIN[job]
    script = JOBS / "plain.py"
    line = marked_line(script, f"# at: {'layer' if job == 'dropped_layer' else job}")
    finding = diagnose(host, size, script, job, hangs).first(rule, *phrases, culprits=culprits, line=line)
    assert finding["step"] == step
    if job == "dropped_layer":
        assert '"name":"dp"' in host.tool("report", "--format", "html").stdout
    assert_fix_works(host, size, script, job, fix)


@pytest.mark.matrix
def test_the_first_fsdp_names_its_modules_too(host):
    report = diagnose(host, 2, JOBS / "plain.py", "dropped_layer_in_first_fsdp", hangs=True)
    report.first("collective-mismatch", "model.layers.2", culprits=[1])


def test_local_sgd_is_silent(host):
    diagnose(host, 2, JOBS / "plain.py", "local_sgd", hangs=False).assert_silent()


TRAINERS = {
    "lightning-save": (0, 4, ["for a checkpoint", "on every rank"], (" and self.trainer.is_global_zero", "")),
    "lightning-metric": (
        0,
        4,
        ["a metric's compute()", "sync_on_compute=False"],
        (" and self.trainer.is_global_zero", ""),
    ),
    "lightning-uneven": (1, 6, ["rank 1 ran 7 steps and rank 0 ran 6", "same number of batches"], ("(7 if", "(6 if")),
    "transformers-save": (0, 4, ["for a checkpoint", "on every rank"], (" and state.is_world_process_zero", "")),
    "transformers-metric": (0, 4, ["gather_for_metrics()", "on every rank"], (" and state.is_world_process_zero", "")),
    "transformers-uneven": (
        1,
        6,
        ["rank 1 ran 7 steps and rank 0 ran 6", "same number of batches"],
        ("(7 if", "(6 if"),
    ),
}


@pytest.mark.parametrize("case", in_matrix_except(TRAINERS, "lightning-metric", "transformers-uneven"))
def test_a_trainer(host, case):
    trainer, fault = case.split("-")
    culprit, step, phrases, fix = TRAINERS[case]
    script = JOBS / f"with_{trainer}.py"
    report = diagnose(host, 2, script, fault, hangs=True)
    finding = report.first(
        "collective-mismatch", *phrases, culprits=[culprit], line=marked_line(script, f"# at: {fault}")
    )
    assert finding["step"] == step
    assert_fix_works(host, 2, script, fault, fix)


ONE_PROCESS = {
    "empty-replica": (
        """
        class Net(torch.nn.Linear):
            def forward(self, rows, scale=1.0):
                return super().forward(rows) * scale
        model = torch.nn.DataParallel(Net(8, 8).cuda(), [0, 1])
        for rows in torch.ones(9, 8).split(4):
            model(rows.cuda(), scale=0.5)  # fault
        """,
        ["replica-shape-mismatch", "1 row is split over 2 replicas", "in replica 1 on device 1", "by position"],
        ("scale=0.5", "0.5"),
    ),
    "read-in-capture": (
        """
        values = torch.ones(16, device="cuda")
        known = values.max().item()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            values * values.max().item()  # fault
        """,
        ["capture-violation", "read no value on the host"],
        ("* values.max().item()", "* known"),
    ),
    "failure-in-loader": (
        """
        samples = [torch.ones(2), torch.ones(3)]
        torch.ones(1, device="cuda")
        for rows in torch.utils.data.DataLoader(samples, batch_size=2, num_workers=1):  # fault
            rows.cuda()
        """,
        ["unexplained-failure", "stack expects each tensor to be equal size", "in DataLoader worker process 0"],
        ("ones(3)", "ones(2)"),
    ),
    "long-message": (
        """
        torch.ones(1, device="cuda")
        raise RuntimeError("cannot load:" + "\\n\\tmissing key" * 400 + "\\n\\tsize mismatch for head")  # fault
        """,
        ["unexplained-failure", "size mismatch for head"],
        ("raise ", ""),
    ),
}


@pytest.mark.parametrize("case", ONE_PROCESS)
def test_one_process(host, case):
    text, finding, fix = ONE_PROCESS[case]
    script = host.script("\n        import torch" + text)
    host.diagnose(TORCH13, script).first(*finding, line=marked_line(script, "# fault"))
    host.run(TORCH13, host.script(script.read_text().replace(*fix), "fixed.py"), status=0)
    host.report().assert_silent()
