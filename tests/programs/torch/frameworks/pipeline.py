"""A 1F1B pipeline of two stages, for torchrun. With 'faulty', the first stage is stuck loading a batch."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

rank = int(os.environ["RANK"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
layer = torch.nn.Linear(32, 32).to(device)
# With shapes given, the stages need not work them out by sending pickles, whose sizes a kernel would compute.
example = torch.empty(2, 32, device=device, requires_grad=True)
stage = PipelineStage(layer, rank, 2, device, input_args=example if rank else example.detach(), output_args=example)
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

for step in range(5):
    batch = torch.randn(8, 32, device=device)  # last call
    if sys.argv[1] == "faulty" and (rank, step) == (0, 3):
        time.sleep(1000)  # fault
    if rank == 0:
        schedule.step(batch)
    else:
        losses = []
        schedule.step(target=batch, losses=losses)
        sum(losses).item()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
