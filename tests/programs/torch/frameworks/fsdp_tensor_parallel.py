"""FSDP2 over tensor parallelism on four ranks, for torchrun.

With 'faulty', rank 3 is stuck loading a batch. Rank 0 shares neither group with it, and waits for those that do.
PyTorch's watchdog gives up on it.
"""

import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

rank = int(os.environ["RANK"])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
blocks = [torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32)) for _ in range(2)]
model = torch.nn.Sequential(*blocks).cuda()
for block in blocks:
    parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(block, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(5):
    if sys.argv[1] == "faulty" and step == 3:
        # Only now, since a busy machine may take long over the first steps.
        for group in mesh.get_all_groups():
            dist.set_timeout(datetime.timedelta(seconds=8), group)
    batch = torch.randn(8, 32, device="cuda")  # last call
    if sys.argv[1] == "faulty" and (rank, step) == (3, 3):
        time.sleep(1000)  # fault
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
dist.destroy_process_group()
