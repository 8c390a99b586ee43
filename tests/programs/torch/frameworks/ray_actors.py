"""Two Ray actors that reduce through NCCL, and that Ray ends. With 'faulty', the second is stuck loading a batch.

Ray listens on every interface and looks for cloud services, so this runs only where there is no network.
"""

import os
import socket
import sys
import time

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("run this in a network namespace that has only loopback")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["HOME"] = os.getcwd()  # Ray writes a token there.


class Trainer:
    def __init__(self, rank):
        import torch.distributed as dist

        self.rank = rank
        dist.init_process_group("nccl", init_method="tcp://127.0.0.1:29500", rank=rank, world_size=2)

    def step(self, stuck_rank):
        import torch

        batch = torch.ones(10, device="cuda")  # last call
        if self.rank == stuck_rank:
            time.sleep(1000)  # fault
        torch.distributed.all_reduce(batch)
        batch.cpu()


def main():
    import ray

    folder = f"/proc/{os.getpid()}/cwd/ray"  # Ray's sockets need a short path.
    ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=folder)
    trainers = [ray.remote(num_gpus=1)(Trainer).remote(rank) for rank in range(2)]
    for step in range(5):
        stuck_rank = 1 if sys.argv[1] == "faulty" and step == 3 else None
        ray.get([trainer.step.remote(stuck_rank) for trainer in trainers])


main()
