"""A CPU scalar accumulates GPU losses in place."""

import torch


def epoch_total(step_losses):
    total = torch.tensor(0.0)
    for step_loss in step_losses:
        total += step_loss  # fault
    return total


epoch_total([torch.tensor(0.5, device="cuda") for _ in range(3)])
