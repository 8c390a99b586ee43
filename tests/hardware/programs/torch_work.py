"""Healthy PyTorch work: torch_work.py MODE [--no-cudnn]. Prints one JSON object."""

import hashlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.manual_seed(0)
if "--no-cudnn" in sys.argv:
    torch.backends.cudnn.enabled = False
    os.environ["DISABLE_ADDMM_CUDA_LT"] = "1"


def trainer():
    """PyTorch's own kernels, cuDNN's and cuBLAS's, from the main thread and from autograd's."""
    torch.backends.cudnn.deterministic = True
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10)).cuda()
    images, targets = torch.randn(32, 3, 16, 16).cuda(), torch.randn(32, 10).cuda()

    def step():
        model.zero_grad()
        loss = nn.functional.mse_loss(model(images), targets)
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.002 * parameter.grad
        return loss.item()

    return model, step


def train():
    model, step = trainer()
    losses = [step() for _ in range(5)]
    weights = repr([parameter.tolist() for parameter in model.parameters()])
    return {
        "losses": losses,
        "weights": hashlib.sha256(weights.encode()).hexdigest(),
        "correct": losses[-1] < losses[0],
    }


def profile():
    _, step = trainer()
    step()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profiler:
        step()  # The profiler may miss the first kernels, so counting starts at a marker.
        torch.cuda._sleep(1000)
        for _ in range(3):
            step()
        torch.cuda._sleep(1000)
        step()
    profiler.export_chrome_trace("profile.json")
    events = [
        each for each in json.loads(Path("profile.json").read_text())["traceEvents"] if each.get("cat") == "kernel"
    ]
    return {"kernels": [event["name"] for event in sorted(events, key=lambda event: event["ts"])]}


def graph():
    replays = 5
    values = torch.zeros(256, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        values.copy_(values * 2 + 1)
    for _ in range(replays):
        captured.replay()
    return {"replays": replays, "correct": values.tolist() == [2**replays - 1] * 256}


def all_reduce():
    store = Path("store").absolute().as_uri()
    torch.distributed.init_process_group("nccl", store, rank=0, world_size=1, device_id=torch.device("cuda", 0))
    values = torch.arange(777.0).cuda()
    torch.distributed.all_reduce(values)
    correct = values.tolist() == list(range(777))
    torch.distributed.destroy_process_group()
    return {"count": len(values), "correct": correct}


def time_launches():
    batches, batch = 101, 200
    values, times = torch.zeros(32, device="cuda"), []
    for _ in range(batches):
        start = time.perf_counter_ns()
        for _ in range(batch):
            values.add_(1)
        times.append((time.perf_counter_ns() - start) / batch)
        torch.cuda.synchronize()
    return {"launches": batches * batch, "launch_ns": statistics.median(times), "step_ns": time_steps()}


def time_under_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        return time_launches()


def time_steps():
    layer = nn.TransformerEncoderLayer(d_model=64, nhead=4, dim_feedforward=128, batch_first=True)
    model = nn.TransformerEncoder(layer, num_layers=2).cuda()
    optimiser, batch, times = torch.optim.AdamW(model.parameters()), torch.zeros(4, 16, 64, device="cuda"), []
    for _ in range(51):
        start = time.perf_counter_ns()
        optimiser.zero_grad()
        model(batch).sum().backward()
        optimiser.step()
        times.append(time.perf_counter_ns() - start)
        torch.cuda.synchronize()
    return statistics.median(times)


MODES = {
    "time-profiled": time_under_profiler,
    "train": train,
    "profile": profile,
    "graph": graph,
    "all-reduce": all_reduce,
    "time": time_launches,
}
print(json.dumps(MODES[sys.argv[1]]()))
