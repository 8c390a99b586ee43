"""A job for torchrun with three ranks, of which rank 1 has the fault that the argument names."""

import datetime
import logging
import os
import signal
import sys
import time

fault = sys.argv[1]
rank = int(os.environ["RANK"])
TIMEOUT = datetime.timedelta(seconds=12)
if (fault, rank) == ("import", 1):
    import a_package_that_this_node_lacks  # noqa: F401

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if (fault, rank, index) == ("loader", 1, 3):
            raise OSError("image 3 is cut off")
        return torch.ones(8, 32)


def strikes(name, step):
    return (fault, rank, step) == (name, 1, 3)


def upload():
    try:
        raise ConnectionResetError("the metrics server hung up")
    except OSError:
        logging.exception("upload failed")


def on_the_host(step):
    if strikes("stuck", step):
        time.sleep(1000)
    if strikes("leaves", step):
        os._exit(0)
    if strikes("raises", step):
        raise ValueError("the batch has no labels")
    if strikes("killed", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if strikes("crashes", step):
        os.kill(os.getpid(), signal.SIGSEGV)
    if strikes("healthy-caught", step):
        upload()
    if strikes("extra-barrier", step):
        dist.barrier()


def on_the_gpu(step, batch):
    if strikes("memory", step):
        torch.empty(1 << 40, device="cuda")
    if strikes("wrong-device", step):
        batch + torch.ones(8, 32)
    # The simulator makes this kernel misbehave.
    if strikes("kernel", step):
        batch.exp()


def use_groups(total):
    pair, everyone = dist.new_group([1, 2], timeout=TIMEOUT), dist.new_group(timeout=TIMEOUT)
    on_cpu = dist.new_group(backend="gloo", timeout=TIMEOUT)
    for step in range(4):
        dist.all_reduce(total, group=everyone)
        if strikes("stuck-in-pair", step):
            time.sleep(1000)
        if rank != 0:
            dist.all_reduce(total, group=pair)
        for group in (everyone, None) if strikes("opposite-orders", step) else (None, everyone):
            dist.all_reduce(total, group=group)
        if strikes("no-send", step):
            time.sleep(1000)
        if rank != 2:
            (dist.send if rank == 1 else dist.recv)(total, 1 - rank)
        total.cpu()
        if strikes("stuck-in-gloo", step):
            time.sleep(1000)
        dist.barrier(on_cpu)


def main():
    torch.cuda.set_device(0 if fault == "same-gpu" else rank)
    dist.init_process_group("nccl", timeout=TIMEOUT)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 4).cuda())
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), None, num_workers=int(fault == "loader"))):
        on_the_host(step)
        on_the_gpu(step, batch.cuda())
        model(batch.cuda()).sum().backward()
        kind = torch.float16 if strikes("type", step) else torch.float32
        total = torch.zeros(11 if strikes("count", step) else 10, dtype=kind, device="cuda")
        dist.all_reduce(total)
        total.cpu()
        if rank == 0:
            print(f"step {step}: loss 0.5", flush=True)
    use_groups(total)
    if fault.startswith("healthy"):
        recorder = torch._C._distributed_c10d
        dump = recorder._dump_fr_trace if torch.__version__ >= "2.16" else recorder._dump_nccl_trace
        with open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + str(rank), "wb") as file:
            file.write(dump())
    dist.destroy_process_group()
    print(f"rank {rank} finished", flush=True)


main()
