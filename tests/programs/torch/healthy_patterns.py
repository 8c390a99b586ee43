"""Correct code that looks like a fault."""

import os
import subprocess
import traceback

import torch

# A model split over two GPUs, copies between them, pinned memory and CPU scalars.
first, second = torch.nn.Linear(8, 8).to(0), torch.nn.Linear(8, 8).to(1)
batch = torch.ones(4, 8).pin_memory().to(0, non_blocking=True)
(second(first(batch).to(1)) * torch.tensor(2.0)).sum().backward()

# Errors that are handled.
try:
    torch.empty(1 << 40, device="cuda")
except torch.OutOfMemoryError:
    traceback.format_exc()
try:
    batch + torch.ones(4, 8)
except RuntimeError:
    batch + 1
event = torch.cuda.Event()
event.record()
while not event.query():
    pass

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    batch.mul_(2)
graph.replay()

# Forked loader workers, and a mask that is only for a child.
for rows in torch.utils.data.DataLoader(torch.ones(10, 8), batch_size=4, num_workers=1):
    first(rows.cuda())
os.environ["CUDA_VISIBLE_DEVICES"] = "3"
subprocess.run(["true"], check=True)
first(batch)
torch.cuda.synchronize()
