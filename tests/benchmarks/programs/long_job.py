"""A rank of a data-parallel Transformer, which trains until its trace has wrapped both rings.

It then rests until the file `go` appears, and hangs: in one more step, rank 1 reduces a value too many.
"""

import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, METRICS = 400, 180

dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
torch.backends.cudnn.enabled = False
layer = torch.nn.TransformerEncoderLayer(d_model=64, nhead=4, dim_feedforward=128, batch_first=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, num_layers=4).cuda())
optimiser = torch.optim.AdamW(model.parameters())
batch, metric = torch.zeros(4, 16, 64, device="cuda"), torch.zeros(16, device="cuda")


def step(metrics, values=10):
    optimiser.zero_grad()
    model(batch).sum().backward()
    optimiser.step()
    for _ in range(metrics):
        dist.all_reduce(metric[:values])
    torch.cuda.synchronize()


for _ in range(STEPS):
    step(METRICS)
Path(f"full{rank}").touch()
while not Path("go").exists():
    time.sleep(0.05)
step(1, 11 if rank == 1 else 10)
