"""DeepSpeed's ZeRO-3, for torchrun. With 'faulty', rank 1 is stuck loading a batch while rank 0 gathers parameters."""

import os
import sys
import time

import deepspeed
import torch

rank = int(os.environ["RANK"])
net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000},
}
# PyTorch's optimizer, because DeepSpeed would compile its own first.
engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)

for step in range(5):
    batch = torch.randn(8, 32, device=engine.device)  # last call
    if sys.argv[1] == "faulty" and (rank, step) == (1, 3):
        time.sleep(1000)  # fault
    loss = engine(batch).square().mean()
    engine.backward(loss)
    engine.step()
    loss.item()
torch.distributed.destroy_process_group()
