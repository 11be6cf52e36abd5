"""DDP on Gloo for two epochs of five steps, with validation. Options in the arguments vary the loop."""

import os
import sys
import time

import torch
import torch.distributed as dist

import mpiprof

directory, options = sys.argv[1], sys.argv[2:]
rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        time.sleep(0.03 * rank)
        return torch.full((4,), float(index))


torch.manual_seed(0)
network = torch.nn.Linear(4, 3)
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train(x):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()


if "compile" in options:
    train = torch.compile(train, backend="eager")
own = torch.profiler.profile() if "profile" in options else None
step = 0
for _ in range(2):
    model.train()
    with torch.profiler.record_function("epoch"):
        for x in torch.utils.data.DataLoader(Slow()):
            step += 1
            if own and step == 7:
                own.start()
            train(x)
            if own and step == 7:
                own.stop()
                own.export_chrome_trace(f"{directory}/own{rank}.json")
    model.eval()
    with torch.no_grad():
        for x in torch.utils.data.DataLoader(torch.ones(2, 4)):
            network(x)
            with mpiprof.range("validation"):
                time.sleep(0.01)
dist.broadcast(torch.zeros(5, dtype=torch.int64), src=1)
if rank == 0:
    print(f"{sum(parameter.sum().item() for parameter in model.parameters()):.4f}")
dist.destroy_process_group()
