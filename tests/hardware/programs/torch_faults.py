"""Faulty PyTorch programs, chosen by the first argument."""

import sys

import torch


def bad_ordinal():
    torch.zeros(4, device=f"cuda:{torch.cuda.device_count()}")


def bad_label():
    scores, labels = torch.randn(4, 10).cuda(), torch.tensor([1, 2, 10, 3]).cuda()
    torch.nn.functional.cross_entropy(scores, labels).item()


def too_large():
    torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")


def fills_up():
    share = torch.cuda.mem_get_info()[1] // 10
    return [torch.empty(share, dtype=torch.uint8, device="cuda") for _ in range(11)]


{"fills-up": fills_up, "bad-ordinal": bad_ordinal, "bad-label": bad_label, "too-large": too_large}[sys.argv[1]]()
