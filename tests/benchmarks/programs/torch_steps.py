"""Prints the CPU seconds that PyTorch took to start, then times a batch of the work named by each input line."""

import sys
import time


def cpu_time(work, calls):
    work()  # The other process has just had the caches.
    start = time.process_time()
    for _ in range(calls):
        work()
    return (time.process_time() - start) / calls


def training_step(torch):
    layer = torch.nn.TransformerEncoderLayer(d_model=64, nhead=4, dim_feedforward=128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, num_layers=2).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    batch = torch.zeros(4, 16, 64, device="cuda")

    def step():
        optimiser.zero_grad()
        model(batch).sum().backward()
        optimiser.step()

    return step


def main():
    import torch

    x = torch.ones(1, device="cuda")
    # Counted from exec, so that the shim's own start is included.
    print(time.process_time(), flush=True)
    torch.backends.cudnn.enabled = False
    batches = {"operation": (lambda: x.add_(x), 5000), "step": (training_step(torch), 4)}
    for line in sys.stdin:
        print(cpu_time(*batches[line.strip()]), flush=True)


main()
