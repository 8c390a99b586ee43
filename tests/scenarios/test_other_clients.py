"""Other real clients, each with a healthy and a faulty program."""

import pytest
from harness import CACHE, marked_line
from tiers import in_matrix_except

pytestmark = pytest.mark.large
TORCH13 = CACHE / "torch13/bin/python"
# CuPy expects a toolkit. PyTorch for CUDA 12 brings the same libraries.
CUDA12_LIBRARIES = ":".join(map(str, CACHE.glob("torch12/packages/nvidia/*/lib")))

CLIENTS = {
    "lightning": """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.offset = torch.nn.Linear(4, 4), torch.ones(4, device="cpu" if FAULTY else "cuda")
            def training_step(self, batch):
                return (self.layer(batch) + self.offset).sum()  # fault
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        trainer = lightning.Trainer(accelerator="gpu", devices=1, max_steps=2, barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4))
    """,
    "transformers": """
        import torch, transformers
        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, attn_implementation="eager")
        model = transformers.GPT2LMHeadModel(config).cuda()
        tokens = torch.ones(2, 8, dtype=torch.long, device="cpu" if FAULTY else "cuda")
        model(tokens, labels=tokens).loss.backward()  # fault
    """,
    "hydra": """
        import hydra, torch
        @hydra.main(version_base=None)
        def main(config):
            weights, batch = torch.ones(4, device="cuda"), torch.ones(4, device="cpu" if FAULTY else "cuda")
            weights * batch  # fault
        main()
    """,
    "triton": """
        import torch, triton, triton.language as tl
        @triton.jit
        def double(values):
            tl.store(values, tl.load(values) * 2)
        torch.ones(1, device="cuda:0")
        values = torch.ones(4, device="cuda:1" if FAULTY else "cuda:0")
        double[(1,)](values)  # fault
        torch.cuda.synchronize()
    """,
    "cupy": """
        import cupy
        double = cupy.RawKernel('extern "C" __global__ void twice(float* x) { *x *= 2; }', "twice")
        with cupy.cuda.Device(1 if FAULTY else 0):
            values = cupy.empty(4, cupy.float32)
        double((1,), (1,), (values,))  # fault
        cupy.cuda.Device().synchronize()
    """,
}


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("client", in_matrix_except(CLIENTS, "lightning", "transformers"))
def test_client(host, client, faulty):
    script = host.script(CLIENTS[client].replace("FAULTY", str(faulty)))
    report = host.diagnose(
        CACHE / "torch12/bin/python" if client == "cupy" else TORCH13,
        script,
        status=int(faulty),
        machine="--no-peer",
        HOME=host.folder,
        **({"LD_LIBRARY_PATH": CUDA12_LIBRARIES} if client == "cupy" else {}),
    )
    if faulty:
        report.first("wrong-device-operand", line=marked_line(script, "# fault"))
    else:
        report.assert_silent()
        assert report["processes"][0]["launches"] > 0


@pytest.mark.parametrize(
    ("python", "arrays", "device"),
    [
        pytest.param("torch12", "import cupy as library", "cuda:0", marks=pytest.mark.matrix),
        ("torch13", "import jax.numpy as library", "cpu"),
    ],
)
def test_arrays_of_other_frameworks_are_described(host, python, arrays, device):
    script = host.script(f"""
        import gpu
        {arrays}
        gpu.allocate()
        values = library.empty((2, 3), "float32")
        raise ValueError(len(values))
    """)
    host.run(CACHE / python / "bin/python", script, status=1, JAX_PLATFORMS="cpu", LD_LIBRARY_PATH=CUDA12_LIBRARIES)
    assert host.events("--kind", "exception")[-1]["values"] == [
        {"name": "values", "value": "[2, 3] float32", "device": device}
    ]


@pytest.mark.matrix
def test_a_jupyter_kernel(host):
    script = host.script("""
        import pathlib, time
        from jupyter_client.manager import KernelManager
        manager = KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        client = manager.blocking_client()
        client.wait_for_ready()
        cells = {
            "healthy": ["import torch\\nweights = torch.ones(4, device='cuda')"],
            "faulty": ["1 / 0", "batch = torch.ones(4)\\nweights * batch"],
        }
        for stage, texts in cells.items():
            for text in texts:
                client.execute_interactive(text, output_hook=lambda message: None, stop_on_error=False)
            pathlib.Path(stage).touch()
            while pathlib.Path(stage).exists():
                time.sleep(0.05)
    """)
    process = host.start(TORCH13, script, HOME=host.folder)
    host.wait_until(lambda: (host.folder / "healthy").exists() or process.poll() is not None)
    host.report().assert_silent()
    (host.folder / "healthy").unlink()
    host.wait_until((host.folder / "faulty").exists)
    report = host.report()
    latest = report.first("wrong-device-operand", "`batch` is on cpu", line=2, alone=False)
    assert latest["data"]["cell"].strip() == "batch = torch.ones(4)\nweights * batch"
    assert latest["location"]["source"] == "weights * batch"
    assert "ZeroDivisionError" in report["findings"][1]["summary"]
    assert report["processes"][0]["state"] == "running"
