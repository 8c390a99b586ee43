"""Two GPUs are visible, one is used, and it runs out of memory."""

import torch

activations = []
while True:
    activations.append(torch.empty(1 << 28, device="cuda").relu_())  # fault
