"""More jobs for torchrun. The first argument names the fault, and the second chooses DDP or FSDP."""

import datetime
import os
import sys
import time

fault, wrapper = sys.argv[1:3]
rank = int(os.environ["RANK"])
if fault == "import" and rank == 1:
    import a_package_that_this_node_lacks  # noqa: F401  # at: import


def main():
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    net = torch.nn.Linear(32, 4).cuda()
    model = FullyShardedDataParallel(net) if wrapper == "fsdp" else torch.nn.parallel.DistributedDataParallel(net)

    for step in range(4 if fault == "uneven" and rank == 1 else 3):
        loss = model(torch.ones(8, 32, device="cuda")).sum()  # at: forward
        if fault == "skipped-step" and (rank, step) == (1, 2):
            try:
                torch.empty(1 << 40, device="cuda")  # at: caught
            except torch.OutOfMemoryError:
                continue
        loss.backward()  # at: backward
        if fault == "lone-barrier" and (rank, step) == (0, 1):
            dist.barrier()  # at: lone-barrier

    if fault == "opposite-orders":
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            dist.barrier(group)
        for group in reversed(groups) if rank == 2 else groups:
            dist.all_reduce(loss.detach(), group=group)  # at: opposite-orders
    if fault == "gloo":
        group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=4))
        torch.ones(1, device="cuda")  # at: gloo
        if rank == 1:
            time.sleep(1000)
        dist.barrier(group)
    total = torch.zeros(7, device="cuda")
    dist.all_reduce(total)  # at: total
    total.cpu()
    dist.destroy_process_group()


main()
