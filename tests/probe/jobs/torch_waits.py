"""Each way to wait for Gloo, in a step of its own. Rank 1 is late, so rank 0 blocks for as long as a case says."""

import json
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import mpiprof

WORK_S, LATE_S = 0.15, 0.4

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, world, mesh = dist.get_rank(), dist.group.WORLD, init_device_mesh("cpu", (2,))
aside = dist.new_group()


def layers():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))


def work(*_):
    time.sleep(0 if rank else WORK_S)


class Slow(torch.nn.Module):
    """Its backward pass goes on working after the first bucket has left."""

    def __init__(self):
        super().__init__()
        self.first, self.second = layers()

    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(work)
        return self.second(hidden)


buckets = DistributedDataParallel(Slow(), bucket_cap_mb=1e-5)
buffers = DistributedDataParallel(torch.nn.BatchNorm1d(8))
sharded = fully_shard(layers(), mesh=mesh)
split = parallelize_module(layers(), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
x = torch.ones(4, 8)
for model in (buckets, buckets, buffers, buffers, sharded, split):
    model(x).sum().backward()


def blocking():
    dist.all_reduce(torch.ones(2))


def monitored_barrier():
    dist.monitored_barrier()


def work_wait():
    handle = dist.all_reduce(torch.ones(2), async_op=True)
    work()
    handle.wait()


def future_wait():
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(lambda done: done.value()[0] + 1)
    work()
    assert torch.futures.wait_all([future])[0].tolist() == [3, 3]


def without_future():
    handle = dist.reduce_scatter_tensor(part := torch.zeros(1), torch.ones(2), async_op=True)
    work()
    handle.wait()
    assert part.item() == 2


def wait_tensor():
    total = functional.all_reduce(torch.ones(2), "sum", world)
    work()
    assert total.sum().item() == 4


def wait_tensor_without_future():
    part = functional.reduce_scatter_tensor(torch.ones(2), "sum", 0, world)
    work()
    assert part.sum().item() == 2


def end_of_backward():
    buckets(x).sum().backward()


def buffer_broadcast():
    """Only a broadcast's receiver has to wait, so the ranks swap parts."""
    time.sleep(0 if rank else 2 * LATE_S)
    buffers(x)


def fully_sharded():
    sharded(x).sum().backward()


def tensor_parallel():
    split(x).sum().item()


def overlapped():
    handle = dist.all_reduce(torch.ones(2), async_op=True)
    time.sleep(LATE_S if rank else 2 * LATE_S)
    handle.wait()


def other_thread():
    thread = threading.Thread(target=lambda: dist.all_reduce(torch.ones(2), group=aside))
    thread.start()
    thread.join()


def accumulated():
    model = Slow()
    torch.optim.SGD(model.parameters()).step()
    checkpoint(model.second, model(x), use_reentrant=True).sum().backward()
    model(x=x[:2]).sum().backward()


cases = [
    *(blocking, work_wait, future_wait, without_future, wait_tensor, wait_tensor_without_future),
    *(end_of_backward, buffer_broadcast, fully_sharded, tensor_parallel, overlapped, other_thread, accumulated),
    monitored_barrier,
]
store = dist.distributed_c10d._get_default_store()
for case in cases:
    with mpiprof.step():
        store.set(f"{case.__name__} {rank}", "here")  # A barrier that is no collective.
        store.wait([f"{case.__name__} {1 - rank}"])
        time.sleep(LATE_S * rank)
        case()
if not rank:
    json.dump([case.__name__ for case in cases], sys.stdout)
dist.destroy_process_group()
