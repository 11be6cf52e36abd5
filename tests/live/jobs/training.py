"""Trains until told otherwise: a file `slow`, `hang` or `end` in the directory of the second argument."""

import os
import sys
import time

framework, orders = sys.argv[1:3]
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])


def is_ordered(name):
    return os.path.exists(os.path.join(orders, name))


def load_batch():
    time.sleep(0.4 if is_ordered("slow") else 0.04)
    while rank == 1 and is_ordered("hang"):
        time.sleep(0.1)


if framework == "torch":
    import torch

    torch.distributed.init_process_group("gloo", init_method=f"file://{orders}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(is_over):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        torch.distributed.all_reduce(votes := torch.tensor(is_over))
        return votes
else:
    import tensorflow as tf

    if framework == "horovod":
        import horovod.tensorflow as hvd

        hvd.init()
    else:
        from mpi4py import MPI

    weights, optimizer = tf.Variable(tf.ones((4, 4))), tf.keras.optimizers.SGD(0.0)

    @tf.function
    def update(is_over):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights @ weights)
        optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])
        return hvd.allreduce(is_over, op=hvd.Sum, name="votes") if framework == "horovod" else is_over

    def train(is_over):
        votes = int(update(tf.constant(is_over)))
        return votes if framework == "horovod" else MPI.COMM_WORLD.allreduce(votes)


while True:
    load_batch()
    if train(int(is_ordered("end"))):
        break
