"""DistributedDataParallel, for torchrun. With 'faulty', rank 1 fails on a batch while rank 0 reduces gradients."""

import os
import sys

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)).cuda()
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(6):
    batch = {"inputs": torch.randn(8, 32, device="cuda")}
    if sys.argv[1] == "faulty" and (rank, step) == (1, 3):
        batch.clear()
    loss = model(batch["inputs"]).square().mean()  # fault
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
dist.destroy_process_group()
