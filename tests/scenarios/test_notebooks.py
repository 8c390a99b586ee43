"""gputrace kernel install, and %gputrace in a real ipykernel."""

import json

import pytest
from harness import CACHE, GPUTRACE, PROGRAMS, PYTHON, ROOT, SHIM

TORCH13 = CACHE / "torch13/bin/python"

NOTEBOOK = """
    import json, sys
    from jupyter_client.manager import KernelManager
    manager = KernelManager(kernel_name=sys.argv[1], transport="ipc", ip="kernel")
    manager.start_kernel()
    client = manager.blocking_client()
    client.wait_for_ready()
    outputs = []
    for cell in sys.argv[2:]:
        texts = []
        keep = lambda message: texts.append(message["content"].get("text", message["content"].get("evalue", "")))
        client.execute_interactive(cell, output_hook=keep, stop_on_error=False)
        outputs.append("".join(texts))
    manager.shutdown_kernel(now=True)
    print(json.dumps(outputs))
"""


def run_cells(host, kernel, *cells, **variables):
    result = host.run(TORCH13, host.script(NOTEBOOK), kernel, *cells, preload=None, status=0, **variables)
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(autouse=True)
def home(host):
    host.environment |= {"HOME": str(host.folder), "XDG_DATA_HOME": "", "JUPYTER_DATA_DIR": ""}


@pytest.mark.large
def test_the_magic_reports_on_its_own_kernel(host):
    result = host.tool("kernel", "install", VIRTUAL_ENV=str(CACHE / "torch13"))
    assert "(gputrace)" in result.stdout, result.stderr
    host.run(PROGRAMS / "faults_shared", "late-mask")
    outputs = run_cells(
        host,
        "gputrace",
        "%gputrace",
        "import torch\nweights = torch.ones(4, device='cuda')",
        "%cd /",
        "%gputrace",
        "batch = torch.ones(4)\nweights * batch",
        "%gputrace",
        "%gputrace --format brief",
        "%gputrace check",
    )
    assert "no CUDA or NCCL call yet" in outputs[0]
    assert "no problems found" in outputs[3], outputs
    assert "error[wrong-device-operand]" in outputs[5] and "2 | weights * batch" in outputs[5]
    assert len(outputs[6].splitlines()) == 5
    assert "torch 2.16.0" in outputs[7] and "A100 (sm_80)" in outputs[7]


@pytest.mark.large
def test_the_magic_in_a_kernel_that_is_not_recorded(host):
    variables = {"PYTHONPATH": ROOT / "tools/python", "PATH": GPUTRACE.parent}
    outputs = run_cells(host, "python3", "%load_ext gputrace", "%gputrace", "%gputrace explain deadlock", **variables)
    assert "gputrace kernel install" in outputs[1]
    assert "Example:" in outputs[2]


def test_installing_keeps_other_kernels_and_preloads(host):
    install = ["kernel", "install", "--python", PYTHON, "--prefix", "here"]
    assert "-m pip install ipykernel" in host.tool(*install).stderr
    host.script("", name="ipykernel.py")
    other = str(PROGRAMS / "libnext_user.so")
    assert host.tool(*install, "--display-name", "Mine", LD_PRELOAD=other).returncode == 0
    kernels = host.folder / "here/share/jupyter/kernels"
    spec = json.loads((kernels / "gputrace/kernel.json").read_text())
    assert (spec["env"], spec["display_name"]) == ({"LD_PRELOAD": f"{other}:{SHIM}"}, "Mine")
    assert "replaced" in host.tool(*install).stdout

    (kernels / "python3").mkdir()
    (kernels / "python3/kernel.json").write_text("{}")
    assert "did not make" in host.tool(*install, "--name", "python3").stderr
    assert (kernels / "python3/kernel.json").read_text() == "{}"
    assert "cannot name a kernel" in host.tool(*install, "--name", "../up").stderr
    assert "does not run" in host.tool("kernel", "install", "--python", "absent").stderr
