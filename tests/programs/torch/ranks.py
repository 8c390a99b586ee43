"""A DistributedDataParallel job for torchrun. Its argument names the fault; 'healthy' has none."""

import datetime
import os
import signal
import sys

import torch
import torch.distributed as dist

fault = sys.argv[1]
rank = int(os.environ["RANK"])
torch.cuda.set_device(0 if fault == "same-gpu" else int(os.environ["LOCAL_RANK"]))
# Without a device_id, PyTorch 2.16 would choose by LOCAL_RANK, whatever the current device is.
device = torch.device("cuda", 0) if fault == "same-gpu" else None
timeout = datetime.timedelta(seconds=int(os.environ.get("TIMEOUT_S", 600)))
dist.init_process_group("nccl", timeout=timeout, device_id=device)
net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)).cuda()
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(6):
    strikes = rank == 1 and step == 3
    model(torch.randn(8 + rank, 32, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if strikes and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if strikes and fault == "stuck":
        signal.pause()
    if strikes and fault == "extra-barrier":
        dist.barrier()
    size = 11 if strikes and fault == "count" else 10
    dtype = torch.float16 if strikes and fault == "dtype" else torch.float32
    metrics = torch.zeros(size, dtype=dtype, device="cuda")
    dist.all_reduce(metrics)
    metrics.cpu()
dist.destroy_process_group()
