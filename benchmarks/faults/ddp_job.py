"""PyTorch's DistributedDataParallel over Gloo, with a DataLoader and no ranges."""

import os

import torch
import torch.distributed as dist
from workload import Workload

rank, size = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method="file://" + os.path.abspath("rendezvous"), rank=rank, world_size=size)
layers = [torch.nn.Linear(128, 128) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
work = Workload(rank)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return work.steps

    def __getitem__(self, index):
        work.load()
        return torch.ones(32, 128)


dist.barrier()
for batch in torch.utils.data.DataLoader(Batches(), batch_size=None):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    work.compute()
    work.misbehave()
    loss.backward()
    optimizer.step()
work.finish()
dist.destroy_process_group()
