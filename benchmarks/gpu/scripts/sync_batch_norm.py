"""BatchNorm on a whole batch, then SyncBatchNorm on its halves in two ranks that share one GPU."""

import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


def rank_main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(2).cuda(), device_ids=[0])
    torch.save(
        model(torch.load(f"{folder}/batch.pt")[rank : rank + 1].cuda()).detach(), f"{folder}/{rank}.pt"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, levels = tempfile.mkdtemp(), torch.arange(1.0, 5.0).view(2, 2, 1)
    batch = levels + levels * torch.randn(2, 2, 4)
    whole = nn.BatchNorm1d(2).cuda()(batch.cuda())
    torch.save(batch, f"{folder}/batch.pt")
    mp.spawn(rank_main, args=(folder,), nprocs=2)
    print((whole - torch.cat([torch.load(f"{folder}/{rank}.pt") for rank in range(2)])).abs().max().item())
