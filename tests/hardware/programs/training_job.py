"""training_job.py ddp|fsdp FAULT: a job for torchrun whose ranks share one GPU. Rank 1 has the fault, at step 3."""

import datetime
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

wrapper, fault = sys.argv[1:]
rank = int(os.environ["RANK"])
# NCCL then takes the ranks for separate machines, and joins them by socket.
os.environ |= {"NCCL_HOSTID": f"gputrace-host-{rank}", "LOCAL_RANK": "0"}
torch.cuda.set_device(0)
dist.init_process_group("nccl")
net = torch.nn.Sequential(torch.nn.Embedding(100, 32), torch.nn.Linear(32, 64), torch.nn.Linear(64, 4)).cuda()
if wrapper == "fsdp":
    for module in (*net, net):
        fully_shard(module)
model = net if wrapper == "fsdp" else torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
groups = [dist.new_group(), dist.new_group()]

for step in range(7 if (fault, rank) == ("uneven", 1) else 6):
    now = fault if (rank, step) == (1, 3) else None
    if step == 2:
        # Only now, since the first steps may take long on a shared GPU.
        for group in (None, *groups):
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=15), group)
    tokens = torch.full((8 + rank,), 100 if now == "bad-index" else 5, device="cuda")
    if now == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if now == "raises":
        raise ValueError("a bad batch")  # raises
    if now == "stuck":
        signal.pause()  # stuck
    if now == "too-large":
        torch.empty(1 << 40, device="cuda")  # too-large
    if now == "endless-kernel":
        torch.cuda._sleep(1 << 37)  # endless-kernel
    if now == "extra-barrier":
        dist.barrier()  # extra-barrier
    loss = model(tokens).square().mean()  # bad-index
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    metrics = torch.zeros(1 << 20 if now == "count" else 10, device="cuda")
    for group in reversed(groups) if now == "opposite-orders" else groups:
        dist.all_reduce(metrics, group=group)  # count opposite-orders
    metrics.cpu()
dist.barrier()
dist.destroy_process_group()
