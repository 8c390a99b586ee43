"""Jobs for torchrun, one function each. A comment `# at: NAME` marks where the finding must point."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

rank = int(os.environ["RANK"])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, rows, dropped=None):
        for index, layer in enumerate(self.layers):
            if index != dropped:
                rows = layer(rows)  # at: layer
        return rows.sum()


def batch():
    return torch.ones(4, 8, device="cuda")


def train(model, steps, forward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        loss = forward(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()


def dropped_layer():
    mesh = DeviceMesh.from_group(dist.new_group(group_desc="dp"), "cuda")
    model = Towers().cuda()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    train(model, 5, lambda step: model(batch(), 2 if (rank, step) == (1, 3) else None))


def dropped_layer_in_first_fsdp():
    model = FullyShardedDataParallel(Towers().cuda(), auto_wrap_policy=lambda **_: True)
    train(model, 5, lambda step: model(batch(), 2 if (rank, step) == (1, 3) else None))


def lone_full_tensor():
    model = fully_shard(nn.Linear(8, 8).cuda())
    train(model, 2, lambda step: model(batch()).sum())
    if rank == 0:
        model.weight.full_tensor().cpu()  # at: lone_full_tensor
    dist.barrier()


def bypassed():
    model = DistributedDataParallel(Towers().cuda())

    def forward(step):
        loss = model.module(batch())  # at: bypassed
        dist.all_reduce(loss.detach())
        return loss

    train(model, 20, forward)


def local_sgd():
    model = DistributedDataParallel(Towers().cuda())
    for _ in range(2):
        with model.no_sync():
            train(model, 10, lambda step: model(batch()))
        for parameter in model.parameters():
            dist.all_reduce(parameter.data)
    train(model, 9, lambda step: model.module(batch()))


def unused_layer():
    net = Towers().cuda()
    net.layers[0].requires_grad_(False)
    model = DistributedDataParallel(net, find_unused_parameters=False)
    train(model, 6, lambda step: model(batch(), 2 if (rank, step) == (1, 3) else None))  # at: unused_layer


def members_only():
    dist.barrier()
    if rank > 0:
        dist.new_group([1, 2])  # at: members_only
    values = batch()
    dist.all_reduce(values, group=dist.new_group([0, 1, 2]))
    values.cpu()


def members_only_then_barrier():
    dist.barrier()
    if rank < 2:
        dist.new_group([0, 1])  # at: members_only_then_barrier
    dist.barrier()


def own_group_first():
    for ranks in sorted([[0, 1], [1, 2]], key=lambda ranks: rank not in ranks):
        group = dist.new_group(ranks)  # at: own_group_first
        if rank in ranks:
            dist.all_reduce(batch(), group=group)
    dist.barrier()


def cpu_length():
    weights, length = batch(), torch.tensor([17])
    dist.broadcast(length, 0)  # at: cpu_length
    return weights


def cpu_mask():
    rows, mask = batch(), torch.ones(4, 8)
    return rows * mask  # at: cpu_mask


torch.cuda.set_device(rank)
dist.init_process_group("nccl")
globals()[sys.argv[1]]()
dist.destroy_process_group()
