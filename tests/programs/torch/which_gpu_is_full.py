"""'GPU 0' runs out of memory. With --late the mask is set after CUDA has read it."""

import os
import sys

import torch

if "--late" in sys.argv:
    torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = "1,2,3,4,5,6"
held = [torch.empty(1 << 30, dtype=torch.uint8, device="cuda:0") for _ in range(40)]  # fault
