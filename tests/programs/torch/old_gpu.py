"""The installed PyTorch holds no code for the machine's GPUs."""

import torch

weights = torch.ones(256).to("cuda:0")
scaled = weights * 2  # fault
torch.cuda.synchronize()
