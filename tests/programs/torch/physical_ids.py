"""nvidia-smi numbers are used both in CUDA_VISIBLE_DEVICES and as device ids."""

import os

import torch

wanted = [1, 2, 3, 4, 5, 6]
os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, wanted))
model = torch.nn.DataParallel(torch.nn.Linear(4, 4), device_ids=wanted)  # fault
