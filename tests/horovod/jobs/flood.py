"""Submits more than a small journal holds. A tensor's size tells in which round it was submitted."""

import horovod.torch as hvd
import torch

hvd.init()
for number in range(1, 61):
    for handle in [hvd.allreduce_async(torch.ones(number), name=f"t{index}") for index in range(200)]:
        hvd.synchronize(handle)
